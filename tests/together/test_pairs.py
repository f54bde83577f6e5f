"""Each of our features with each of vLLM's, against the official wheel.

On a GPU the engines work side by side. Choose with `-k`.
"""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import vllm

from harness.decoding import Answer, _greedy, _plain, random_prompts
from harness.engine import EngineError
from harness.server import Server
from support import dotcache_models, pairs
from support import weight_updates as updates
from support.dotcache_models import ON_GPU
from support.pair_models import VOCABULARY
from support.pairs import FEATURES, LORA, TOKENS, Bench, Pair, Settings, ask, score
from support.scraping import free_port, scrape

# On the CPU, a block is of 64 tokens.
LENGTHS, LONG = ([3, 40, 150, 300, 700, 9], 1900) if ON_GPU else ([3, 9], 70)

_GPU_ONLY = {"enable_sleep_mode": True, "kv_offloading_size": 0.25} if ON_GPU else {}
PLAIN = Settings("plain", {"scheduling_policy": "priority"} | _GPU_ONLY)
IMAGES = Settings("images", {"limit_mm_per_prompt": {"image": 1, "video": 0}}, for_images=True)
QUANTIZED = Settings("quantized", {"quantization": "fp8"})
LAYERWISE = Settings("layerwise")
_RUST = {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_SERVER_DEV_MODE": "1"}
RUST = Settings("rust", kind=Server)


def prompts_of(seed, lengths=LENGTHS):
    return random_prompts(lengths, seed, VOCABULARY - 4)


def lora(pair):
    prompts, file = prompts_of(0), pair.bench.adapter
    copy = str(pair.bench.folder / f"copy-{id(pair)}")
    pair.engine.call(pairs.load_pinned_adapter, file, copy)
    answers = pair.run(ask, prompts, adapters=[copy, None] * (len(prompts) // 2))
    pair.check(prompts, answers, adapters=[file, None] * (len(prompts) // 2))
    pair.check_apart(prompts[::2], answers[::2])


def images(pair):
    model, place = pair.bench.for_images(pair.feature.hybrid)
    prompts = [[*prompt, *place, 7, 8] for prompt in prompts_of(1, LENGTHS[: 1 + ON_GPU])]
    answers = pair.run(ask, prompts, picture=model.picture)
    pair.check(prompts, answers, picture=model.picture)
    pair.check_apart(prompts, answers, picture=model.picture.point(lambda value: value // 8))


def structured_output(pair):
    from vllm.sampling_params import StructuredOutputsParams

    prompts, grammar = prompts_of(2), StructuredOutputsParams(regex="[ab]{99}")
    answers = pair.run(ask, prompts, structured_outputs=grammar)
    assert {token for answer in answers for token in answer.tokens} <= {2, 3}
    pair.check(prompts, answers, among=(2, 3))


def prompt_logprobs(pair):
    whole = prompts_of(3)
    prompts, rests = [prompt[:1] for prompt in whole], [Answer(prompt[1:], []) for prompt in whole]
    pair.check(prompts, pair.run(score, prompts, rests, tokens=TOKENS))


def several_choices(pair):
    prompts = prompts_of(4, [LONG])
    answers = pair.run(ask, prompts, n=3, temperature=1, seed=0)
    assert len({tuple(answer.tokens) for answer in answers}) == 3
    pair.check(prompts * 3, answers)


def _last_come_first(llm, prompts):
    """The answers in the order in which they begin."""
    engine, latest = llm.llm_engine, {}
    for index, prompt in enumerate(prompts):
        request = {"prompt_token_ids": prompt}, _greedy(TOKENS, logprobs=8)
        engine.add_request(str(index), *request, priority=-index)
    while engine.has_unfinished_requests():
        latest |= {int(out.request_id): out.outputs[0] for out in engine.step()}
    return {key: Answer(list(out.token_ids), _plain(out.logprobs)) for key, out in latest.items()}


def priority(pair):
    prompts = prompts_of(5, [3] * 5)  # One more than there are rows.
    answers = pair.run(_last_come_first, prompts)
    assert list(answers).index(0) > list(answers).index(4)
    pair.check([prompts[index] for index in answers], list(answers.values()))


def _ask_twice(llm, prompts):
    """The second time, only a connector has the blocks."""
    first = ask(llm, prompts)
    while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
        llm.llm_engine.step()
    assert llm.reset_prefix_cache()
    return first, ask(llm, prompts)


def offloading(pair):
    prompts = prompts_of(6, [LONG])
    first, second = pair.run(_ask_twice, prompts)
    assert first[0].cached_tokens == 0 < second[0].cached_tokens
    pair.check(prompts * 2, first + second)


def layerwise_connector(pair):
    if pair.feature.hybrid:  # vLLM has no hybrid cache for this connector.
        with pytest.raises(EngineError, match="KV cache specs to one unified type"):
            pair.engine.call(ask, [[2]])
        return
    prompts = prompts_of(7, [300 if ON_GPU else LONG])  # It fits a graph.
    first, second = pair.run(_ask_twice, prompts)
    # It finds blocks by their tokens, so an update ends its use.
    assert first[0].cached_tokens == 0 and bool(second[0].cached_tokens) != pair.feature.updated
    pair.check(prompts * 2, first + second)


def quantized_weights(pair):
    """The judge has bf16 weights. Stock's FP8 weights show how far from it rounding leads."""
    prompts, stock = prompts_of(8), pair.bench.stock(pair.feature.hybrid, QUANTIZED)
    answers = pair.run(ask, prompts)
    stocks = pair.gap(prompts, stock.call(score, prompts, answers))
    assert pair.gap(prompts, answers) < stocks + pair.feature.limit


def _two_turns(llm, turns):
    first, second = updates.stream(llm, turns[0], TOKENS), updates.stream(llm, turns[1], TOKENS)
    llm.llm_engine.engine_core.abort_requests([updates.SESSION])
    return first, second


def streaming_input(pair):
    turns = prompts_of(9, [9, 5])
    first, second = pair.run(_two_turns, turns)
    pair.check([turns[0], turns[0] + first.tokens[:-1] + turns[1]], [first, second])


def _ask_after_sleep(llm, prompts):
    updates.rpc(llm, "ignore_other_processes")
    llm.sleep(level=1)
    llm.wake_up()
    return ask(llm, prompts)


def sleep(pair):
    prompts = prompts_of(10)
    pair.check(prompts, pair.run(_ask_after_sleep, prompts))


def _ask_both(llm, prompts, *checkpoints):
    answers = []
    for checkpoint in checkpoints:
        updates.reload(llm, checkpoint)
        answers += ask(llm, prompts)
    return answers


def weight_updates(pair):
    prompts = prompts_of(11, [LONG])
    paths = [pair.bench.for_text(pair.feature.hybrid, seed).path for seed in (1, 0)]
    old, new = pair.run(_ask_both, prompts, *paths)
    assert new.cached_tokens == 0 or pair.feature.updated  # Which has had these weights before.
    pair.check(prompts, [new])
    pair.check_apart(prompts, [old])


def rust_front_end(pair):
    prompts = prompts_of(12)
    request = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 8}

    def rpc(method, *arguments):
        pair.engine.post("/collective_rpc", {"method": method, "args": arguments})

    def complete():
        return [pair.engine.complete(request | {"prompt": prompt})[0] for prompt in prompts]

    if pair.feature.updated:
        rpc("keep_tensors")
        rpc("write_weights", 1, 1 / 8)
        pair.check_apart(prompts, complete())
        rpc("write_kept_tensors")
    pair.check(prompts, complete())
    complete()  # A count rides on a later step.
    (port,) = re.findall(r"metrics are at /metrics on port (\d+)", pair.engine.log.read_text())
    assert scrape(port)[pair.feature.metric][0].value > 0


ROWS = {
    lora: LORA,
    images: IMAGES,
    structured_output: PLAIN,
    prompt_logprobs: PLAIN,
    several_choices: PLAIN,
    priority: PLAIN,
    offloading: PLAIN,
    layerwise_connector: LAYERWISE,
    quantized_weights: QUANTIZED,
    streaming_input: PLAIN,
    sleep: PLAIN,
    weight_updates: PLAIN,
    rust_front_end: RUST,
}


def _cell(name, row):
    # The CPU's stand-in for FlashAttention has no mask for images.
    needs_gpu = row in (offloading, quantized_weights, sleep) or (name, row) == ("Fish", images)
    has_rust = Path(vllm.__file__).with_name("vllm-rs").exists()
    no_rust = pytest.mark.skipif(row is rust_front_end and not has_rust, reason="needs vllm-rs")
    return pytest.param(
        name, row, marks=[pytest.mark.slow, no_rust, *[pytest.mark.gpu] * needs_gpu]
    )


def _connected(bench, name):
    """DotCache needs a file for this connector, and the file's pin."""
    store = {"shared_storage_path": str(bench.folder / f"store-{name}")}
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    arguments = {"kv_transfer_config": transfer | {"kv_connector_extra_config": store}}
    if name == "DotCache":
        file = bench.folder / "model.dotcache"
        with bench.start(False, LAYERWISE, **FEATURES[name].arguments) as engine:
            engine.call(dotcache_models.write_calibration, file, prompts_of(99, [300]))
        pin = hashlib.sha256(file.read_bytes()).hexdigest()
        options = {"calibration": str(file), "calibration_sha256": pin}
        arguments["additional_config"] = {"dotcache": options}
    return arguments


def _run(bench, name, settings, rows):
    """What each row raised."""
    feature, outcomes = FEATURES[name], {}
    extra = _connected(bench, name) if settings is LAYERWISE else {}
    if (name, settings) == ("DotCache", IMAGES) and ON_GPU:
        extra = {"attention_backend": "TRITON_ATTN"}  # For the window, as on cards before Hopper.
    if settings is RUST:
        extra = {"environment": _RUST | {"GRAFT_METRICS_ADDRESS": f"127.0.0.1:{free_port()}"}}
    with bench.start(feature.hybrid, settings, **feature.arguments | extra) as engine:
        judge = bench.stock(feature.hybrid, IMAGES if settings is IMAGES else LORA)
        for row in rows:
            with ThreadPoolExecutor(1) as thread:
                outcomes[row] = thread.submit(row, Pair(bench, feature, engine, judge))
    return outcomes


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    chosen = {}
    for item in request.session.items:
        if item.originalname == "test_pair" and not _is_skipped(item):
            row, name = item.callspec.params["row"], item.callspec.params["name"]
            chosen.setdefault((name, ROWS[row]), []).append(row)
    threads = ThreadPoolExecutor(len(chosen) if ON_GPU else 1)
    with Bench(tmp_path_factory.mktemp("pairs")) as bench, threads:
        yield {key: threads.submit(_run, bench, *key, rows) for key, rows in chosen.items()}


def _is_skipped(item):
    return any(item.iter_markers("skip")) or any(m.args[0] for m in item.iter_markers("skipif"))


@pytest.mark.parametrize(("name", "row"), [_cell(name, row) for name in FEATURES for row in ROWS])
def test_pair(outcomes, name, row):
    outcomes[name, ROWS[row]].result()[row].result()


def test_the_manual_has_these_rows():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    listed = page.partition("## Which features combine")[2]
    assert re.findall(r"`(\w+)`", listed) == [row.__name__ for row in ROWS]
    *others, last = FEATURES
    assert f"runs {', '.join(others)} and {last}" in listed
