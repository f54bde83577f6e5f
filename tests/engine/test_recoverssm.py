"""RecoverSSM in the real engine, with FULL graphs, beside stock speculation."""

from contextlib import ExitStack

import pytest

from harness.decoding import counter, distance, generate, random_prompts, rescore
from harness.engine import Engine
from harness.server import Server
from support.configs import model_folder

pytestmark = pytest.mark.gpu

# With so few tokens, drafts from untrained weights are sometimes right.
FEW_TOKENS = 16
OURS = {"use_replayssm": True}
OTHER_KERNEL = {"environment": {"VLLM_GDN_DECODE_KERNEL": "triton"}}
DS_LAYOUT = {"environment": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}}
NO_PREFIX_CACHE = {"enable_prefix_caching": False}
COMMON = {
    "disable_log_stats": False,
    "max_num_seqs": 12,
    "max_num_batched_tokens": 256,  # Prompts are chunked, and share steps with drafts.
    "kv_cache_memory_bytes": 2**30,
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
}


def drafts(method, count=3, accept=None):
    config = {"method": method, "num_speculative_tokens": count}
    if method == "ngram":
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 3}
    if accept:
        config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": accept}
    return {"speculative_config": config}


# Each of these runs three times: stock, stock with its other GDN kernel, and ours.
COMPARED = {
    "qwen3_5-mtp": ("qwen3_5", drafts("mtp")),
    "qwen4_exp-mtp": ("qwen4_exp", drafts("mtp")),
    "qwen3_5-ngram": ("qwen3_5", drafts("ngram") | NO_PREFIX_CACHE),
}
# These are held against their own prefill, so their drafts may be accepted at random.
RESCORED = {
    "qwen3_5": (
        "qwen3_5",
        drafts("mtp", 8, accept=4)
        | DS_LAYOUT
        | {"num_gpu_blocks_override": 40, "compilation_config": {}},
    ),
    "qwen4_exp": ("qwen4_exp", drafts("mtp", accept=2.5)),
    "qwen4_exp-ngram": ("qwen4_exp", drafts("ngram", accept=2.5) | DS_LAYOUT | NO_PREFIX_CACHE),
    "qwen3_next": ("qwen3_next", drafts("mtp", 1, accept=1.6) | {"async_scheduling": False}),
}
SERVED = ("qwen3_5", "qwen4_exp")
# Mean logprob gap between a right decode and a prefill, with room for bf16 and expert routing.
PREFILL_GAP = 0.02


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with ExitStack() as stack:
        started = {}

        def start(key, kind, model, arguments):
            path = model_folder(folder, model, vocab_size=FEW_TOKENS)
            started[key] = stack.enter_context(kind(path, **COMMON | arguments))

        for name, (model, arguments) in COMPARED.items():
            for variant, extra in (("stock", {}), ("other", OTHER_KERNEL), ("ours", OURS)):
                start((name, variant), Engine, model, arguments | extra)
        for name, (model, arguments) in RESCORED.items():
            start(name, Engine, model, arguments | OURS)
        for model in SERVED:
            start((model, "server"), Server, model, drafts("mtp") | OURS)
        yield started


def prompts_of(lengths, seed=0):
    return random_prompts(lengths, seed, FEW_TOKENS)


def block_size(llm):
    return llm.llm_engine.vllm_config.cache_config.mamba_block_size


def layer_backends(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {layer.get_attn_backend().get_name() for layer in layers if hasattr(layer, "mamba_type")}


def replays_full_graphs(llm):
    return llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()


def gap_to_prefill(llm, prompts, tokens):
    answers = generate(llm, prompts, tokens)
    return distance(rescore(llm, prompts, answers), answers)


def gap_without(llm, name, prompts):
    """The same, while one of the commit's launches does next to nothing."""
    from vllm_overlay.recoverssm import step

    real = step.commit_windows
    idle = {
        "commit_states": lambda *_: None,
        # This one also makes the plan, so it still runs, on one channel.
        "commit_windows": lambda windows, *rest: real(windows[:, :1], *rest),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, name, idle[name])
        gap = gap_to_prefill(llm, prompts, 48)
    llm.reset_prefix_cache()
    return gap


@pytest.mark.parametrize("name", COMPARED)
def test_as_close_to_stock_as_its_two_kernels_are(engines, name):
    # More requests than rows, so that prefills join running batches.
    prompts = prompts_of([1, 2, 65, 257, 300, 513, 540, 570, *range(20, 180, 10)])
    stock, _, ours = trio = [engines[name, kind] for kind in ("stock", "other", "ours")]
    for engine in trio:
        engine.submit(generate, prompts, 96)
    expected, by_other, by_ours = (engine.result() for engine in trio)
    floor, gap = distance(expected, by_other), distance(expected, by_ours)
    print(f"{name}: stock to stock {floor}; stock to ours {gap}")
    # Qwen4Exp routes to experts, and its floor moves by a sixth from one card to another.
    assert gap.mean <= (1.5 if name.startswith("qwen4_exp") else 1.25) * floor.mean
    assert gap.widest_tie <= max(2 * floor.widest_tie, floor.largest)
    assert gap.positions > floor.positions / 2
    assert ours.call(counter, "vllm:spec_decode_num_accepted_tokens") > 20
    assert ours.call(replays_full_graphs)
    assert all(backend.endswith("RECOVERSSM") for backend in ours.call(layer_backends))
    assert not any("RECOVERSSM" in backend for backend in stock.call(layer_backends))


@pytest.mark.parametrize("name", RESCORED)
def test_decoding_agrees_with_a_prefill(engines, name):
    gap = engines[name].call(gap_to_prefill, prompts_of([1, 3, 257, *range(30, 570, 40)]), 128)
    print(f"{name}: {gap}")
    assert gap.mean < PREFILL_GAP


@pytest.mark.parametrize(
    ("name", "launch"), [("qwen3_5", "commit_states"), ("qwen4_exp", "commit_windows")]
)
def test_that_agreement_needs_the_commit(engines, name, launch):
    gap = engines[name].call(gap_without, launch, prompts_of([40] * 8, seed=1))
    print(f"{name} without {launch}: {gap}")
    assert gap.mean > 2 * PREFILL_GAP


def test_a_thousand_steps(engines):
    gap = engines["qwen3_next"].call(gap_to_prefill, prompts_of([9, 30], seed=2), 1900)
    print(gap)
    assert gap.mean < PREFILL_GAP


def test_preemption(engines):
    engine = engines["qwen3_5"]
    before = engine.call(counter, "vllm:num_preemptions")
    gap = engine.call(gap_to_prefill, prompts_of([engine.call(block_size) - 90] * 12, seed=3), 200)
    print(gap)
    assert engine.call(counter, "vllm:num_preemptions") > before
    assert gap.mean < PREFILL_GAP


@pytest.mark.parametrize("name", ["qwen3_5", "qwen4_exp"])
def test_a_prefix_hit_on_a_boundary_that_drafts_crossed(engines, name):
    engine = engines[name]
    boundary = engine.call(block_size)
    prompts = prompts_of([boundary - 20 - i for i in range(3)], seed=4)
    first = engine.call(generate, prompts, 60)
    prompts = [
        (p + answer.tokens)[: boundary + 3] for p, answer in zip(prompts, first, strict=True)
    ]
    answers = engine.call(generate, prompts, 8)
    gap = distance(engine.call(rescore, prompts, answers), answers)
    print(f"{name}: {gap}")
    assert [answer.cached_tokens for answer in answers] == [boundary] * 3
    assert gap.mean < PREFILL_GAP


def gap_with_one_token_chunks(llm, prompts):
    with pytest.MonkeyPatch.context() as patch:
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        patch.setattr(scheduler, "max_num_scheduled_tokens", 1)
        answers = generate(llm, prompts, 1)
    return distance(rescore(llm, prompts, answers), answers)


def test_prompt_chunks_of_one_token_reach_the_state(engines):
    # They verify, and sample nothing.
    gap = engines["qwen4_exp-ngram"].call(
        gap_with_one_token_chunks, prompts_of([6, 13, 20], seed=6)
    )
    print(gap)
    assert gap.mean < PREFILL_GAP


@pytest.mark.parametrize("model", SERVED)
def test_vllm_serve(engines, model):
    server, prompts = engines[model, "server"], prompts_of([5, 100, 300], seed=5)
    request = {"prompt": prompts, "max_tokens": 64, "temperature": 0, "ignore_eos": True}
    answers = server.complete(request)
    gap = distance(engines[f"{model}-mtp", "stock"].call(rescore, prompts, answers), answers)
    print(f"{model}: {gap}")
    assert gap.mean < PREFILL_GAP
    assert "verify with RecoverSSM" in server.log.read_text()
