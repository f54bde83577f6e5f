"""The features under torch.compile, several ranks, offload, a KV transfer and sleep.

The cases run side by side, and a case's checks in turn on the same engines. Choose with `-k`.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import SkipTest

import pytest

from harness.decoding import counter, generate, random_prompts
from support import deployments as d
from support.deployments import Case, Deployment, rpc
from support.references import Reference

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

CASES = {
    "compiled_fish_dotcache": Case("llama", d.FISH_DOTCACHE, compiled=True),
    "compiled_connected_ssm_fish": Case("qwen3_next", d.SSM_FISH, compiled=True, connected=True),
    "compiled_ssm_dotcache": Case("qwen3_next", d.SSM_DOTCACHE, compiled=True),
    "connected_dotcache": Case("llama", d.DOTCACHE, connected=True),
    "connected_ssm_dotcache": Case("qwen3_5", d.SSM_DOTCACHE, connected=True),
    "tensor_fish_dotcache": Case("llama", d.FISH_DOTCACHE, tensor=2),
    "tensor_ssm_fish": Case("qwen3_5", d.SSM_FISH, tensor=2, offloaded=True),
    "tensor_ssm_dotcache": Case("qwen3_5", d.SSM_DOTCACHE, tensor=2),
    "pipeline_fish_dotcache": Case("llama", d.FISH_DOTCACHE, pipeline=2),
    "pipeline_fish": Case("llama", d.FISH, pipeline=2, offloaded=True),
}
# Several multiples of 16, at which RecoverSSM writes its states, and DotCache ends a group.
TOKENS = 70


def boundary(deployment):
    """The end of a block."""
    return deployment.block_size * max(1, 512 // deployment.block_size)


def mixed_prompts(deployment, seed):
    """More than the batch holds, one of two chunks, and some whose answers cross a boundary."""
    crossing = [boundary(deployment) - short for short in (1, 18, 37)]
    return random_prompts([1700, *crossing, *range(40, 400, 33)], seed)


def follow_ups(deployment, seed):
    """Prompts that end just after a cached block: two from a prefill, and two from decoding."""
    end = boundary(deployment)
    prompts = random_prompts([end + 9, end + 30, end - 21, end - 42], seed)
    # They end within 16 tokens of it. A full cache gives up a state from earlier in an answer.
    answers = deployment.first.call(generate, prompts, [TOKENS, TOKENS, 21 + 12, 42 + 12])
    deployment.first.call(finish_transfers)
    return [(p + answer.tokens)[: end + 3] for p, answer in zip(prompts, answers, strict=True)]


def finish_transfers(llm):
    """The steps that a server takes by itself while it is idle."""
    while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
        llm.llm_engine.step()


def forget(llm, host):
    finish_transfers(llm)
    assert llm.reset_prefix_cache(reset_connector=host)
    finish_transfers(llm)


def hit(deployment, engine, prompts, source):
    def cached():
        return engine.call(counter, "vllm:prompt_tokens_cached_by_source", source=source)

    before = cached()
    answers = deployment.decode(f"{source} hit", prompts, 40, engine)
    found = [answer.cached_tokens for answer in answers]
    assert found == [boundary(deployment)] * len(prompts), found
    assert cached() - before >= sum(found)


def mixed_batches(deployment):
    deployment.decode("mixed batches", mixed_prompts(deployment, 0), TOKENS)
    ranks = deployment.first.call(rpc, "compilations")
    assert len(ranks) == deployment.case.tensor * deployment.case.pipeline
    for counts in ranks:
        assert counts["num_gpu_runner_capture_triggers"] > 0
        assert counts["num_inductor_compiles"] > 0 or not deployment.case.compiled


def prefix_hit(deployment):
    hit(deployment, deployment.first, follow_ups(deployment, 1), "device")


def preemption(deployment):
    before = deployment.first.call(counter, "vllm:num_preemptions")
    lengths = [boundary(deployment) - 20 - row for row in range(d.ROWS)]
    deployment.decode("preemption", random_prompts(lengths, 2), 2 * TOKENS)
    assert deployment.first.call(counter, "vllm:num_preemptions") > before


def host_offload(deployment):
    # --kv-offloading-size offloads only prompts.
    prompts = follow_ups(deployment, 3)[: None if deployment.case.connected else 2]
    deployment.first.call(forget, host=False)
    hit(deployment, deployment.first, prompts, "host")


def new_scales(deployment):
    """Blocks that were written under the old ones, in any tier, must not be found."""
    prompts = follow_ups(deployment, 4)
    deployment.first.call(rpc, "write_scales", 1 / 16)
    deployment.first.call(rpc, "refresh_host_scales")
    answers = deployment.decode("new scales", prompts, 40)
    assert [answer.cached_tokens for answer in answers] == [0] * len(prompts)
    assert deployment.first.call(counter, "vllm:scale_refreshes") > 0


def sleep_and_wake(llm, level):
    finish_transfers(llm)
    rpc(llm, "keep_tensors")
    rpc(llm, "ignore_other_processes")
    llm.sleep(level)
    llm.wake_up(["weights"])
    assert set(rpc(llm, "has_kept_tensors")) == {level == 1}
    if level == 2:
        rpc(llm, "write_kept_tensors")
    llm.wake_up()


def sleep(deployment):
    for level in (1, 2):
        deployment.first.call(sleep_and_wake, level)
        deployment.decode(f"sleep level {level}", mixed_prompts(deployment, 4 + level), TOKENS)


def second_engine(deployment):
    assert deployment.second.result() == deployment.block_size
    deployment.decode("second engine", mixed_prompts(deployment, 7), TOKENS, deployment.second)
    if deployment.case.compiled:
        (counts,) = deployment.second.call(rpc, "compilations")
        # For the Transformers backend vLLM stores nothing, and leaves the cache to Inductor.
        assert counts["num_compiled_artifacts_loaded"] + counts["hit"] > 0 == counts["miss"], str(
            counts
        )


def transfer(deployment):
    prompts = follow_ups(deployment, 8)
    deployment.first.call(forget, host=True)  # This waits until the files are written.
    hit(deployment, deployment.second, prompts, "disk")


def checks_of(case):
    applies = {
        mixed_batches: True,
        prefix_hit: True,
        preemption: True,
        host_offload: case.connected or case.offloaded,
        second_engine: case.connected or case.compiled,
        transfer: case.connected,
        new_scales: case.features.has("fp8"),
        sleep: True,
    }
    return [check for check in applies if applies[check]]


def run(check, deployment, started):
    started.result()
    check(deployment)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """A future for each chosen test."""
    items = (item for item in request.session.items if item.module is request.module)
    chosen = [(item.callspec.params["name"], item.callspec.params["check"]) for item in items]
    futures, models, references = {}, {}, {}
    with ExitStack() as threads, ExitStack() as engines:
        for name in dict(chosen):
            case, folder = CASES[name], tmp_path_factory.mktemp(name)
            if case.model not in models:
                models[case.model] = d.folder_of(folder, case.model)
                references[case.model] = Reference(models[case.model], **d.SIZES)
                engines.enter_context(references[case.model].engine)
            try:
                deployment = Deployment(
                    name, case, models[case.model], references[case.model], folder
                )
            except SkipTest as reason:
                futures |= {key: reason for key in chosen if key[0] == name}
                continue
            engines.enter_context(deployment)
            turns = threads.enter_context(ThreadPoolExecutor(1))
            started = turns.submit(deployment.start)
            for key in (key for key in chosen if key[0] == name):
                futures[key] = turns.submit(run, key[1], deployment, started)
            turns.submit(deployment.close)
        yield futures


@pytest.mark.parametrize(
    ("name", "check"), [(name, check) for name, case in CASES.items() for check in checks_of(case)]
)
def test_deployed(outcomes, name, check):
    if isinstance(outcome := outcomes[name, check], SkipTest):
        raise outcome
    outcome.result()
