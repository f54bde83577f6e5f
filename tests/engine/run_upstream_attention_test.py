"""Upstream's backend correctness test on FISH_KVCACHE: SOURCE_FOLDER MODEL_FOLDER.

Its own cases name models on a hub, so this passes it a local one. It needs a process of its own,
because upstream's package is also called `tests`.
"""

import sys
from importlib import import_module

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_overlay.fish_kvcache.counters import read_counters


def causal(batch, head, query, key, *, context_len):
    return key <= query + context_len


def main(source, model):
    sys.path.insert(0, source)
    upstream = import_module("tests.v1.attention.test_attention_backends")
    fast = ["small_decode", "medium_decode", "large_decode", "single_decode"]
    cases = [(name, {"kv_cache_dtype": dtype}) for name in fast for dtype in ("auto", "fp8")]
    cases += [
        ("small_decode", {"layout": layout, "use_cuda_graph": True}) for layout in KVCacheLayout
    ]
    cases += [("mixed_small", {"num_speculative_tokens": 4})]
    slow = [("small_prefill", {}), ("mixed_medium", {"kv_cache_dtype": "fp8"})]
    for name, options in cases + slow:
        with set_current_vllm_config(VllmConfig()):
            upstream._test_backend_correctness(
                upstream.BATCH_SPECS[name],
                model,
                [AttentionBackendEnum.FISH_KVCACHE],
                causal,
                **options,
            )
    counts = read_counters()
    print(f"upstream's test passed {len(cases + slow)} cases: {counts}")
    # A graph holds the schedule, so its replay counts beside the warm-up.
    replays = sum("use_cuda_graph" in options for _, options in cases)
    assert counts.short_hits + counts.long_hits == len(cases) + replays
    assert counts.fallbacks == {"prefill": len(slow)}


if __name__ == "__main__":
    main(*sys.argv[1:])
