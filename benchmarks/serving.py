"""Each feature beside stock under steady traffic, through `vllm serve` and `vllm bench serve`.

    python benchmarks/serving.py [PART ...]

A part's servers run one after another, and the largest takes 60 GiB of a GPU. The servers and the
traffic are those of `vllm-graft compare`.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import cpuinfo

from harness import results
from harness.server import Server
from harness.serving import Conversations, Load, Traffic, measure, warm_up, with_tokenizer

GIB = 2**30
# What `vllm serve` chooses on a card of 80 GB, in place of the harness's small sizes.
DEFAULTS: dict[str, Any] = {
    "max_num_seqs": 1024,
    "max_num_batched_tokens": 8192,
    "max_model_len": 16384,
}
# What a careful user of stock sets: a graph for every step.
_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 1024, 64), *range(1024, 2049, 128)]
TUNED = {
    "max_num_batched_tokens": 2048,
    "compilation_config": {"prefill_cudagraph_capture_token_sizes": _SIZES},
}


@dataclass(frozen=True)
class Comparison:
    model: str
    servers: Mapping[str, dict[str, Any]]  # Arguments beyond DEFAULTS.
    loads: Mapping[Traffic, tuple[str, ...]]  # The servers that each load is sent to.


def _drafts(count: int, accepted: float, gib: float, **arguments: Any) -> dict[str, Any]:
    speculation = {"method": "mtp", "num_speculative_tokens": count}
    speculation |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": accepted}
    return {"speculative_config": speculation, "kv_cache_memory_bytes": int(gib * GIB), **arguments}


_DENSE: dict[str, Any] = {"kv_cache_memory_bytes": 7 * GIB}
_FULL = {"prefill_cudagraph_capture_token_sizes": _SIZES, "cudagraph_mode": "FULL"}
_RECOVERSSM = _drafts(3, 3, 21, use_replayssm=True)
_LONG: dict[str, Any] = {"kv_cache_memory_bytes": 20 * GIB, "max_num_seqs": 128}
COMPARISONS = {
    "recoverssm": Comparison(
        "qwen3_5_4b",
        {"tuned": _drafts(3, 3, 33, **TUNED), "ours": _RECOVERSSM},
        {
            Load(96, 512, 1024, 650): ("tuned", "ours"),
            Load(32, 1000, 256, 450): ("tuned", "ours"),
            Load(16, 512, 1024, 1000): ("tuned", "ours"),
            Load(48, 200, 400, 360, shared=1500): ("tuned", "ours"),
        },
    ),
    "recoverssm_defaults": Comparison(
        "qwen3_5_4b",
        {"default": _drafts(3, 3, 45), "ours": _RECOVERSSM},
        {
            Load(128, 512, 1024, 600): ("default", "ours"),
            Load(1, 512, 300, 900, spread=0): ("default", "ours"),
            Load(1, 8192, 1, 7, spread=0): ("default", "ours"),
        },
    ),
    "recoverssm_ple": Comparison(
        "qwen4_exp",
        {
            "tuned": _drafts(3, 3, 4, max_num_seqs=64, **TUNED),
            "ours": _drafts(3, 3, 2, max_num_seqs=64, use_replayssm=True),
        },
        {Load(32, 512, 256, 450): ("tuned", "ours")},
    ),
    "fish_kvcache": Comparison(
        "qwen3_4b",
        {
            "default": _DENSE,
            "tuned": _DENSE | TUNED | {"max_num_seqs": 128},
            "full": _DENSE | TUNED | {"max_num_seqs": 128, "compilation_config": _FULL},
            "ours": _DENSE | {"attention_backend": "FISH_KVCACHE"},
        },
        {
            Load(64, 512, 256, 800): ("default", "tuned", "full", "ours"),
            Load(64, 128, 256, 600, shared=4096): ("default", "tuned", "full", "ours"),
        },
    ),
    # 20 GiB hold 291,000 tokens in FP8 and 548,000 in k4v4. Each load needs about 400,000.
    "dotcache": Comparison(
        "qwen3_4b",
        {
            "FP8": _LONG | TUNED | {"kv_cache_dtype": "fp8"},
            "ours": _LONG | {"kv_cache_dtype": "dotcache_k4v4", "max_num_batched_tokens": 2048},
        },
        {
            Load(48, 8000, 1024, 900): ("FP8", "ours"),
            Conversations(32, 96, 2500, 100, 200, 10, 700): ("FP8", "ours"),
        },
    ),
}


def compare(comparison: Comparison) -> dict[str, Any]:
    rows: dict[Traffic, list[dict[str, Any]]] = {load: [] for load in comparison.loads}
    common: dict[str, Any] = DEFAULTS | {"skip_tokenizer_init": False}
    with tempfile.TemporaryDirectory() as folder:
        model = with_tokenizer(comparison.model, Path(folder))
        for name, arguments in comparison.servers.items():
            with Server(model, **common | arguments) as server:
                warm_up(server)
                for load in (load for load, names in comparison.loads.items() if name in names):
                    row = {"load": load.name, "server": name, **measure(server, load)}
                    rows[load].append(row | {"cache_tokens": server.cache_tokens()})
                    print(rows[load][-1], flush=True)
    by_load = [row for group in rows.values() for row in group]
    return {"model": comparison.model, "processor": _processor(), "rows": by_load}


@cache
def _processor() -> str:
    info = cpuinfo.get_cpu_info()
    return f"{info['brand_raw']}, {info['hz_advertised'][0] / 1e9:.1f} GHz, {info['count']} cores"


def draw(card: str, sections: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    ratios = {
        f"{name}: {load}": ours / stock
        for name, section in sections.items()
        for load, (ours, stock, _) in results.beside_best(section).items()
    }
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.3 * len(ratios)), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(title=card, xlabel="tokens a second, times stock's")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parts = {name: partial(compare, comparison) for name, comparison in COMPARISONS.items()}
    results.main("serving", __doc__, parts, draw, drawn=["recoverssm"])
