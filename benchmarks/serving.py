"""Each feature beside stock under steady traffic, through `vllm serve` and `vllm bench serve`.

    python benchmarks/serving.py [PART ...]

A part's servers start side by side, which takes up to 90 GiB of a GPU, and are timed one at a time.
The servers and the traffic are those of `vllm-graft compare`.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import cpuinfo

from harness import MODELS, results
from harness.engine import UPSTREAMS_RING
from harness.server import Server
from harness.serving import gpu_gauges, with_tokenizer
from vllm_overlay.cli.serving.measuring import measure, warm_up
from vllm_overlay.cli.serving.traffic import Conversations, Load, Traffic

GIB = 2**30
# What `vllm serve` chooses on a card of 80 GB, in place of the harness's small sizes.
DEFAULTS: dict[str, Any] = {
    "max_num_seqs": 1024,
    "max_num_batched_tokens": 8192,
    "max_model_len": 16384,
    "gdn_prefill_backend": "flashinfer",
    "kernel_config": {"enable_jit_warmup": True},
    "jit_monitor_verbose": True,
}
# What a careful user of stock sets: a graph for every step.
_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 1024, 64), *range(1024, 2049, 128)]
TUNED = {
    "max_num_seqs": 128,
    "max_num_batched_tokens": 2048,
    "compilation_config": {"prefill_cudagraph_capture_token_sizes": _SIZES},
}


@dataclass(frozen=True)
class Contest:
    model: str
    servers: Mapping[str, dict[str, Any]]  # Arguments beyond DEFAULTS.
    loads: tuple[Traffic, ...]


def _drafts(count: int, accepted: float, **drafter: str) -> dict[str, Any]:
    """Seeded weights accept nothing, so the mean acceptance length is set."""
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": accepted}
    return {"speculative_config": drafter | {"num_speculative_tokens": count, **synthetic}}


def _hybrid(
    model: str, gib: int, *loads: Traffic, drafts: bool = False, ring: bool = True
) -> Contest:
    """RecoverSSM beside tuned stock, which has its ring if it takes the model."""
    common: dict[str, Any] = {"kv_cache_memory_bytes": gib * GIB}
    if drafts:
        common |= _drafts(3, 3, method="mtp")
    stock = common | TUNED | (UPSTREAMS_RING if ring else {})
    return Contest(model, {"tuned": stock, "RecoverSSM": common | {"use_replayssm": True}}, loads)


def _agents(count: int, tokens_per_client: int) -> Conversations:
    return Conversations(count, count, 1500, 300, 150, 10, tokens_per_client, shared=6000)


_FP8: dict[str, Any] = {"kv_cache_memory_bytes": 6 * GIB, "kv_cache_dtype": "fp8"}
_SMALL_FP8 = _FP8 | {"kv_cache_memory_bytes": 3 * GIB}
_SEVEN_DRAFTS = _FP8 | {"kv_cache_memory_bytes": 21 * GIB}
_SEVEN_DRAFTS |= _drafts(7, 4.2, method="draft_model", model=str(MODELS / "qwen3_4b_draft"))
_FULL = {"prefill_cudagraph_capture_token_sizes": _SIZES, "cudagraph_mode": "FULL"}
_ON_FP8 = {
    "tuned": _FP8 | TUNED,
    "full": _FP8 | TUNED | {"compilation_config": _FULL},
    "Fish": _FP8 | {"attention_backend": "FISH_KVCACHE"},
    "k4v4": _FP8 | {"kv_cache_dtype": "dotcache_k4v4"},
}
_MLA_SIZES = [1, 2, 4, 8, 16, 32, 64, *range(128, 1024, 64), 1024, 1280, 1536, 2048]
_MLA = TUNED | {"max_model_len": 18432, "kv_cache_memory_bytes": 3 * GIB, "block_size": 64}
_MLA["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": _MLA_SIZES}
_SHORT_ANSWERS = Load(64, 512, 256, 600)
_ONE_CLIENT = Load(1, 512, 150, 450, spread=0)

# A server of ours is named after its feature, and stock's are those in `results.STOCK`.
COMPARISONS = {
    "recoverssm": _hybrid(
        "qwen3_5_4b",
        21,
        Load(64, 512, 1024, 1200),
        Load(32, 1000, 256, 1000),
        _agents(24, 900),
        Conversations(64, 64, 300, 100, 200, 10, 700),
        Load(1, 512, 300, 900, spread=0),
        Load(1, 8192, 8, 48, spread=0),
        # Nothing was tuned on this one.
        Load(20, 2500, 400, 900, shared=1000, temperature=0.7),
        drafts=True,
    ),
    "wide": _hybrid("qwen3_5_27b_quarter", 17, Load(32, 1000, 256, 800), drafts=True),
    "experts": _hybrid("qwen3_5_35b_fifth", 7, Load(32, 1000, 256, 1000), drafts=True),
    "no_drafts": _hybrid("qwen3_5_4b", 19, Load(64, 512, 1024, 700), _ONE_CLIENT),
    "nemotron": _hybrid("nemotron_h_4b", 18, _SHORT_ANSWERS, _ONE_CLIENT),
    "nemotron_drafts": _hybrid("nemotron_h_4b", 20, Load(64, 512, 256, 900), drafts=True),
    "granite": _hybrid("granite_h_3b", 8, _SHORT_ANSWERS, _ONE_CLIENT, ring=False),
    "lfm2": _hybrid("lfm2_4b", 3, _SHORT_ANSWERS, _ONE_CLIENT, ring=False),
    # 3 GiB hold about 37 such requests in FP8, and 70 in k4v4.
    "windows": Contest(
        "gemma3_4b",
        {
            "tuned": _SMALL_FP8 | TUNED,
            "full": _SMALL_FP8 | TUNED | {"compilation_config": _FULL},
            "k4v4": _SMALL_FP8 | {"kv_cache_dtype": "dotcache_k4v4"},
        },
        (Load(64, 1000, 800, 3200),),
    ),
    # Either cache holds all the requests.
    "many_drafts": Contest(
        "qwen3_4b",
        {
            "tuned": _SEVEN_DRAFTS | TUNED,
            "k4v4": _SEVEN_DRAFTS | {"kv_cache_dtype": "dotcache_k4v4"},
        },
        (Load(32, 8000, 512, 4000),),
    ),
    # FLASHMLA's kernel is the slower one on every shape of fish_mla.py in bf16.
    "mla": Contest(
        "mla_16b",
        {
            "tuned": _MLA | {"attention_backend": "FLASH_ATTN_MLA"},
            "Fish": _MLA | {"attention_backend": "FISH_KVCACHE"},
        },
        (Load(64, 128, 256, 600, shared=16384), Load(64, 512, 256, 600)),
    ),
    "attention": Contest(
        "qwen3_4b",
        _ON_FP8,
        (
            Load(64, 512, 256, 800),
            _agents(16, 500),
            Load(64, 128, 256, 500, shared=4096),
            # It needs 132,000 tokens. 6 GiB hold 87,000 in FP8 and 164,000 in k4v4.
            Load(16, 8000, 512, 2000),
        ),
    ),
}


@contextmanager
def started(comparison: Contest) -> Iterator[dict[str, Server]]:
    common: dict[str, Any] = DEFAULTS | {"skip_tokenizer_init": False}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = with_tokenizer(comparison.model, Path(folder))
        yield {
            name: stack.enter_context(Server(model, **common | arguments))
            for name, arguments in comparison.servers.items()
        }


def _without_compiling(server: Server, load: Traffic) -> dict[str, float]:
    """Measures a load, and again if a kernel was compiled meanwhile, as FlashAttention 4's are."""

    def compiled() -> int:
        return server.log.read_text(errors="replace").count("compilation during inference")

    for seed in range(3):
        before, figures = compiled(), measure(server, load, seed, gpu_gauges())
        if compiled() == before:
            return figures
    raise server.failure(f"compiled kernels in each of three runs of {load.name}")


def timed(comparison: Contest, servers: Mapping[str, Server]) -> dict[str, Any]:
    for server in servers.values():
        warm_up(server)
    rows = []
    for load in comparison.loads:
        for name, server in servers.items():
            row = {"load": load.name, "server": name, **_without_compiling(server, load)}
            rows.append(row | {"cache_tokens": server.cache_tokens()})
            print(rows[-1], flush=True)
    return {"model": comparison.model, "processor": _processor(), "rows": rows}


def compare(comparison: Contest) -> dict[str, Any]:
    with started(comparison) as servers:
        return timed(comparison, servers)


@cache
def _processor() -> str:
    info = cpuinfo.get_cpu_info()
    return f"{info['brand_raw']}, {info['hz_advertised'][0] / 1e9:.1f} GHz, {info['count']} cores"


if __name__ == "__main__":
    parts = {name: partial(compare, comparison) for name, comparison in COMPARISONS.items()}
    results.main("serving", __doc__, parts)
