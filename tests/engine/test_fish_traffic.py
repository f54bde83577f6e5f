"""FISH_KVCACHE under mixed steps and shared prompts, against the same engine's prefills."""

from unittest.mock import patch

import pytest

from harness import MODELS, model_folder
from harness.decoding import distance, generate, random_prompts, rescore
from harness.engine import Engine

pytestmark = pytest.mark.gpu

ARGUMENTS = {
    "attention_backend": "FISH_KVCACHE",
    "environment": {"VLLM_OMNI_FISH_KVCACHE_ATTN": "required"},
    "max_num_seqs": 32,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 2**30,
}
DRAFTS = {"method": "draft_model", "model": str(MODELS / "qwen3"), "num_speculative_tokens": 2}
MANY_ROWS = {"speculative_config": DRAFTS | {"num_speculative_tokens": 14}}
MANY_ROWS |= {"max_num_batched_tokens": 1024}
IMAGES = {"hf_overrides": {"is_mm_prefix_lm": True}}
CAPPED = {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "attn_logit_softcapping": 1.0,
}
PIECEWISE = {"cudagraph_mode": "FULL_AND_PIECEWISE"}
# Mixed steps then replay the graphs of few rows.
WIDE = {"max_num_seqs": 320, "max_num_batched_tokens": 320}
FA4 = {"attention_config": {"flash_attn_version": 4}}
FEW_WARM_UPS = ARGUMENTS["environment"] | {"VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME": "1"}
# Model, arguments, the mode that it must end in, and the mean logprob gap that rounding explains.
CASES = {
    "qwen3": ("qwen3", {}, "FULL", 0.015),
    "wide": ("qwen3", WIDE, "FULL", 0.015),
    "fp8": ("qwen3", {"kv_cache_dtype": "fp8", "block_size": 16}, "FULL", 0.03),
    "fa4": ("qwen3", FA4 | {"environment": FEW_WARM_UPS}, "FULL", 0.015),
    "drafts": ("qwen3", {"speculative_config": DRAFTS}, "FULL", 0.015),
    "many_rows": ("qwen3", MANY_ROWS, "FULL", 0.015),
    "piecewise": ("qwen3", {"compilation_config": PIECEWISE}, "FULL_AND_PIECEWISE", 0.015),
    "gpt_oss": ("gpt_oss", {"block_size": 16, "max_model_len": 4096}, "FULL", 0.03),
    "gemma3": ("gemma3", {"disable_hybrid_kv_cache_manager": True}, "FULL", 0.015),
    "gemma2": ("gemma3", {"config": CAPPED}, "FULL", 0.015),
    "gemma3-images": ("gemma3", IMAGES, "FULL_AND_PIECEWISE", 0.015),
    "gemma4": ("gemma4", {}, "FULL", 0.015),
}


def traffic(stretch):
    """Two system prompts, one with several samples of a question, among requests of their own."""
    first, second, question = random_prompts([1400 * stretch, 900 * stretch, 200], seed=1)
    starts = [first, first + question, second, [], first] * 8
    owns = random_prompts([3 + 37 * row % 200 for row in range(len(starts))], seed=2)
    return [start + own for start, own in zip(starts, owns, strict=True)]


def serve(llm, prompts, tokens):
    """The answers, the counters, the graph mode, and how often the host ran our kernel."""
    from vllm_overlay.fish_kvcache import builder, layer
    from vllm_overlay.fish_kvcache.counters import read_counters

    read_counters(reset=True)
    with (
        patch.object(layer, "attend", wraps=layer.attend) as attend,
        patch.object(builder, "EAGER_MIN_ELEMENTS", 1),
    ):
        answers = generate(llm, prompts, tokens)
    mode = llm.collective_rpc(lambda worker: worker.compilation_config.cudagraph_mode.name)[0]
    return answers, read_counters(), mode, attend.call_count


def past_poisoned_blocks(llm, prompts, tokens):
    """vLLM points a table at block 0 wherever a window has moved on."""
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    caches = [layer.kv_cache for layer in layers if getattr(layer, "sliding_window", None)]
    assert caches
    for cache in caches:
        cache.data[0] = float("nan")
    answers = generate(llm, prompts, tokens)
    for cache in caches:
        cache.data[0] = 0
    return answers


def with_stale_groups(llm, prompts):
    """The links of the batch before, in which all rows shared their start."""
    generate(llm, prompts, 1)  # Then only each prompt's last token is left to compute.
    generate(llm, [prompts[0] + [token] for token in range(2, 2 + len(prompts))], 4)
    (graphs,) = llm.collective_rpc(lambda worker: worker.model_runner.cudagraph_manager)
    with (
        patch("vllm_overlay.common.attention.ops.prefixes.link_requests"),
        patch.object(graphs, "_graphs_captured", False),  # A graph would link the rows itself.
    ):
        return generate(llm, prompts, 48)


@pytest.mark.parametrize("name", CASES)
def test_decodes_as_it_prefills(name, tmp_path):
    model, arguments, wanted_mode, rounding = CASES[name]
    mixed = traffic(2 if name == "gpt_oss" else 1)  # Small heads share only longer prefixes.
    if "config" in arguments:
        model, arguments = model_folder(tmp_path, model, **arguments["config"]), {}
    with Engine(model, **ARGUMENTS | arguments) as engine:

        def gap_of(prompts, answers):
            gap = distance(engine.call(rescore, prompts, answers), answers)
            print(f"{name}: {gap}")
            return gap.mean

        answers, counts, mode, launches = engine.call(serve, mixed, 48)
        print(f"{name}: {counts}, {mode}, {launches} launches")
        assert gap_of(mixed, answers) < rounding
        # A request of 64 query rows fills a program by itself.
        assert counts.shared_tokens == 0 if name == "many_rows" else counts.shared_tokens > 100_000
        # Only the first steps have nothing to decode.
        assert counts.fallbacks.keys() == {"prefill"}
        assert 4 * counts.fallbacks["prefill"] < counts.short_hits + counts.long_hits
        assert mode == wanted_mode and (launches == 0) == (mode == "FULL")
        if name == "gpt_oss":
            prompts = random_prompts([100, 37, 64], seed=3)
            assert gap_of(prompts, engine.call(past_poisoned_blocks, prompts, 200)) < rounding
        if name == "qwen3":
            prompts = random_prompts([1089] * 12, seed=4)
            assert gap_of(prompts, engine.call(with_stale_groups, prompts)) > 3 * rounding


def with_an_image(llm, function, *arguments):
    """The harness has no image processor, so the runner is told that each prompt holds one."""

    class Everywhere(dict):
        def get(self, request, default):
            return [(5, 150)]

    def tell(worker, ranges):
        worker.model_runner.model_state.mm_prefix_ranges = ranges

    llm.collective_rpc(tell, args=(Everywhere(),))
    try:
        return function(llm, *arguments)
    finally:
        llm.collective_rpc(tell, args=(None,))


def test_decodes_beside_images_agree_with_stock():
    prompts = random_prompts(range(155, 700, 45))
    common = ARGUMENTS | IMAGES | {"enable_prefix_caching": False}
    with (
        Engine("gemma3", **common) as ours,
        Engine("gemma3", **common | {"attention_backend": None, "environment": {}}) as stock,
    ):
        answers, counts, *_ = ours.call(with_an_image, serve, prompts, 32)
        gap = distance(stock.call(with_an_image, generate, prompts, 32), answers)
        unmasked = distance(stock.call(generate, prompts, 32), answers)
    print(f"{gap}, without the mask {unmasked}, {counts}")
    assert gap.mean < 0.015 < unmasked.mean / 2
    assert 4 * counts.fallbacks["prefill"] < counts.short_hits + counts.long_hits
