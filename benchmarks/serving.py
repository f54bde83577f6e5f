"""Each feature beside stock under steady traffic, through `vllm serve` and `vllm bench serve`.

    python benchmarks/serving.py [PART ...]

A part's servers start side by side and take turns, so the card must hold them all: the largest
takes 110 GiB. harness/serving.py has the method.
"""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import cpuinfo

from harness import results
from harness.server import Server
from harness.serving import Load, measure, with_tokenizer

GIB = 2**30
# What `vllm serve` chooses on a card of 80 GB, in place of the harness's small sizes.
DEFAULTS = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192, "max_model_len": 16384}
# What a careful user of stock sets: a graph for every step.
_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 1024, 64), *range(1024, 2049, 128)]
TUNED = {
    "max_num_batched_tokens": 2048,
    "compilation_config": {"prefill_cudagraph_capture_token_sizes": _SIZES},
}


@dataclass(frozen=True)
class Comparison:
    """Each server's cache holds all its clients, so no request is preempted."""

    model: str
    servers: Mapping[str, dict[str, Any]]  # Arguments beyond DEFAULTS.
    loads: Mapping[Load, tuple[str, ...]]  # The servers that each load is sent to.


def _drafts(count: int, accepted: float, gib: float, **arguments: Any) -> dict[str, Any]:
    speculation = {"method": "mtp", "num_speculative_tokens": count}
    speculation |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": accepted}
    return {"speculative_config": speculation, "kv_cache_memory_bytes": int(gib * GIB), **arguments}


_DENSE: dict[str, Any] = {"kv_cache_memory_bytes": 7 * GIB}
_FULL = {"prefill_cudagraph_capture_token_sizes": _SIZES, "cudagraph_mode": "FULL"}
_RECOVERSSM = _drafts(3, 3, 21, use_replayssm=True)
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
        {"default": _drafts(3, 3, 52), "ours": _RECOVERSSM},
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
}


def compare(comparison: Comparison, started: Callable[[], object] = lambda: None) -> dict[str, Any]:
    """Calls `started` once every server is warm, before anything is timed."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = with_tokenizer(comparison.model, Path(folder))
        common: dict[str, Any] = DEFAULTS | {"skip_tokenizer_init": False}
        servers = {
            name: stack.enter_context(Server(model, **common | arguments))
            for name, arguments in comparison.servers.items()
        }
        # The client counts only prompts' tokens, and a small vocabulary loads sooner.
        tokenizer = with_tokenizer("qwen3", Path(folder) / "client")
        for server in servers.values():
            warm_up(server, tokenizer)
        started()
        return take_turns(comparison, servers, tokenizer)


def warm_up(server: Server, tokenizer: Path) -> None:
    """Stock compiles some kernels for its first requests."""
    measure(server, tokenizer, Load(16, 700, 24, 90))
    measure(server, tokenizer, Load(1, 6000, 1, 2))


def take_turns(
    comparison: Comparison, servers: Mapping[str, Server], tokenizer: Path
) -> dict[str, Any]:
    rows = []
    for load, names in comparison.loads.items():
        for name in names:
            rows.append(
                {"load": load.name, "server": name, **measure(servers[name], tokenizer, load)}
            )
            rows[-1]["preemptions"] = servers[name].metric("vllm:num_preemptions_total")
            print(rows[-1], flush=True)
    return {"model": comparison.model, "processor": _processor(), "rows": rows}


@cache
def _processor() -> str:
    info = cpuinfo.get_cpu_info()
    return f"{info['brand_raw']}, {info['hz_advertised'][0] / 1e9:.1f} GHz, {info['count']} cores"


def draw(card: str, sections: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    rates: dict[str, dict[str, float]] = {}
    for name, section in sections.items():
        for row in section["data"]["rows"]:
            rates.setdefault(f"{name}: {row['load']}", {})[row["server"]] = row["tokens_per_s"]
    ratios = [group.pop("ours") / max(group.values()) for group in rates.values()]
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.3 * len(rates)), layout="constrained")
    axes.bar_label(axes.barh(list(rates), ratios), fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(title=card, xlabel="tokens a second, times stock's")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parts = {name: partial(compare, comparison) for name, comparison in COMPARISONS.items()}
    results.main("serving", __doc__, parts, draw, drawn=["recoverssm"])
