"""FISH_KVCACHE on MLA in the real engine, with graphs, while requests share prefixes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness import model_folder, ranks
from harness.decoding import counter, distance, generate, random_prompts, rescore
from harness.engine import Engine
from harness.float32 import Float32Model
from harness.server import Server

pytestmark = pytest.mark.gpu

SIZES = {"max_num_seqs": 16, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 2**28}
FISH = SIZES | {"attention_backend": "FISH_KVCACHE", "disable_log_stats": False}
SHARED, TOKENS = "vllm:fish_kvcache_shared_tokens", 40
# Accepting at random leaves the logprobs those of the context.
ACCEPTING = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
MTP = {"method": "mtp", "num_speculative_tokens": 3} | ACCEPTING
# Every token takes every expert, so that rounding changes no route.
MOE = {"first_k_dense_replace": 1, "n_routed_experts": 2, "n_group": 1, "topk_group": 1}
MOE |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}
MOE |= {"routed_scaling_factor": 1.0}
V3 = MOE | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
# The mean logprob gaps that rounding explains.
BF16, FP8 = 0.015, 0.02


def traffic(seed=0):
    """More requests than rows. They start with one of two prefixes, which `seed` draws, or none."""
    prefixes = [*random_prompts([1100, 600], 100 + seed), []]
    ends = random_prompts([1, 2, 3, 63, 64, 700, *range(20, 200, 10)])
    return [prefixes[row % 3] + end for row, end in enumerate(ends)]


def check(gap_given, answers, limit):
    """The answers fit their prompts, and fit far worse after other prefixes."""
    gap, control = (gap_given(traffic(seed), answers).mean for seed in (0, 1))
    print(f"gap {gap:.4f}; after other prefixes {control:.4f}")
    assert gap < limit < control / 2


def answered(engine):
    answers = engine.call(generate, traffic(), TOKENS)
    assert engine.call(counter, SHARED) > 5 * 512 * TOKENS / 4
    return answers


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("mla"), "mla", **V3)
    return folder, Float32Model(folder, torch.device("cuda"))


@pytest.mark.parametrize(
    ("arguments", "tensor", "limit"),
    [
        pytest.param({}, 1, BF16, id="bf16"),
        pytest.param({"kv_cache_dtype": "fp8"}, 1, FP8, id="fp8"),
        pytest.param({"block_size": 128}, 2, BF16, id="tensor_ranks"),
        pytest.param(
            {"environment": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}}, 1, BF16, id="compiled",
            marks=pytest.mark.slow,
        ),
    ],
)  # fmt: skip
def test_agrees_with_float32(checkpoint, arguments, tensor, limit):
    folder, exact = checkpoint
    arguments = FISH | arguments | (ranks.arguments(tensor=tensor) if tensor > 1 else {})
    with Engine(folder, load_format="auto", **arguments) as engine:
        check(exact.gap, answered(engine), limit)


def test_data_parallel_engines_agree_with_float32(checkpoint):
    """With experts the engines step together, so an idle one runs batches of padding."""
    folder, exact = checkpoint
    arguments = ranks.arguments(data=2) | {"enable_expert_parallel": True, "api_server_count": 1}
    request = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0, "logprobs": 8}
    with Server(folder, load_format="auto", **FISH | arguments) as server:
        server.wait_until_ready()
        with ThreadPoolExecutor(len(traffic())) as pool:
            replies = pool.map(lambda p: server.complete(request | {"prompt": p})[0], traffic())
            check(exact.gap, list(replies), BF16)
        assert server.metric(f"{SHARED}_total") > 0


@pytest.mark.parametrize(
    ("model", "changes", "arguments"),
    [
        pytest.param(
            "mla", V3 | {"num_nextn_predict_layers": 1}, {"speculative_config": MTP}, id="mtp"
        ),
        pytest.param("kimi_linear", {}, {"enable_prefix_caching": True}, id="hybrid"),
    ],
)
def test_agrees_with_stocks_prefill(tmp_path, model, changes, arguments):
    folder = model_folder(tmp_path, model, **changes)
    with (
        Engine(folder, enforce_eager=True, **SIZES) as stock,
        Engine(folder, **FISH | arguments) as engine,
    ):
        engine.call(generate, traffic(), 1)  # A hybrid caches its state where prompts part.
        check(lambda p, a: distance(stock.call(rescore, p, a), a), answered(engine), BF16)
        if "speculative_config" in arguments:
            assert engine.call(counter, "vllm:spec_decode_num_accepted_tokens") > 0
