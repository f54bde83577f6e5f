"""FISH_KVCACHE beside FlashAttention: decode kernel time, and the engine in each graph mode.

    python benchmarks/fish_kvcache.py [kernels] [sharing] [engine] [chart]

The first three need a Hopper GPU and update the data file; chart draws from it.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from harness import results
from harness.decoding import tokens_per_s
from harness.engine import Engine
from vllm_overlay.cli.node import DEVICE
from vllm_overlay.common.trials.attention import (
    GEMMA3,
    GPT_OSS,
    WIDE,
    Shape,
    grouped,
    ragged,
    skewed,
    uniform,
)
from vllm_overlay.common.trials.timing import copy_rate_tb_s
from vllm_overlay.fish_kvcache.checks import Decode

# A step plans once for all its layers, of which Qwen3-4B and Fish Speech have so many.
LAYERS = 36


def _layers(window: int, heads: dict[str, Any]) -> list[Shape]:
    """A model's two kinds of layer, at short and mid contexts."""
    sizes = ((1, 1024), (4, 512), (8, 1024), (32, 512), (64, 2048), (128, 512), (256, 256))
    kinds = ((f", window {window}", window), ("", 0))
    return [uniform(*size, name, window=w, **heads) for name, w in kinds for size in sizes]


SHAPES = {
    "short": [
        *(uniform(1, 256), uniform(1, 1024), uniform(4, 512), uniform(8, 1024), uniform(16, 512)),
        *(uniform(32, 256), uniform(32, 1024), uniform(64, 512), uniform(64, 2048)),
        *(uniform(128, 512), uniform(256, 256), ragged(16), ragged(64)),
        *(uniform(4, 2048, ", wide", **WIDE), uniform(32, 2048, ", wide", **WIDE)),
    ],
    "long": [uniform(1, 8192), uniform(1, 32768), uniform(8, 16384), uniform(32, 8192)],
    # The tiles were not tuned on these.
    "unseen": [
        *(uniform(3, 700), uniform(12, 3000), uniform(20, 5000), uniform(40, 300)),
        *(uniform(72, 4000), uniform(200, 900), ragged(6, seed=1), ragged(110, seed=2)),
        uniform(12, 9000, ", wide", **WIDE),
        uniform(80, 1500, ", wide", **WIDE),
        uniform(24, 1500, ", 28:4 heads", heads=28, kv_heads=4),
        uniform(48, 800, ", head size 64", head_size=64),
        uniform(8, 1000, ", 32:32 heads", kv_heads=32),
        uniform(4, 2000, ", 4 queries", queries=4),
        uniform(48, 1000, ", 8 queries", queries=8),
        uniform(32, 2000, ", wide, 4 queries", queries=4, **WIDE),
    ],
    "skewed": [
        *(skewed(30000, 63, 200), skewed(30000, 15, 200), skewed(16000, 127, 300)),
        *(skewed(20000, 40, 500), skewed(9000, 23, 100), skewed(32000, 220, 150)),
    ],
    "gpt-oss": _layers(128, GPT_OSS),
    "Gemma 3": _layers(1024, GEMMA3),
}
SHARING = {
    "tuned": [
        *(grouped(64, 64, 4096, 256), grouped(16, 16, 16384, 256), grouped(128, 8, 2048, 512)),
        grouped(64, 64, 1024, 256),
    ],
    "unseen": [
        *(grouped(6, 6, 7040, 90), grouped(40, 20, 3008, 700), grouped(90, 3, 1536, 100)),
        *(grouped(200, 200, 1280, 333), grouped(24, 4, 320, 1000)),
    ],
}
MODES = ("NONE", "PIECEWISE", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE", "FULL")
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def measure_shape(shape: Shape, dtype: torch.dtype) -> dict[str, float]:
    trial = Decode(shape, dtype, DEVICE)
    if any(gap.error > gap.limit for gap in trial.compare()):
        raise RuntimeError(f"{shape.name}, {dtype}: the kernel differs from its reference")
    megabytes = round(shape.cache_bytes(dtype.itemsize) / 1e6, 1)
    planning = trial.planning_us()
    ours = round(trial.ours_us() + planning / LAYERS, 2)
    return {"mb": megabytes, "stock_us": trial.stock_us(), "ours_us": ours, "planning_us": planning}


def measure_shapes(kinds: dict[str, list[Shape]]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, dtype in DTYPES.items():
        for kind, shapes in kinds.items():
            for shape in shapes:
                row = measure_shape(shape, dtype)
                rows.append({"shape": shape.name, "kind": kind, "dtype": name, **row})
                print(*rows[-1].values(), f"{row['stock_us'] / row['ours_us']:.2f}x", flush=True)
    return rows


def measure_kernels() -> dict[str, Any]:
    rows, ratios = measure_shapes(SHAPES), defaultdict(list)
    for row in rows:
        ratios[f"{row['dtype']} {row['kind']}"].append(row["stock_us"] / row["ours_us"])
    means = {name: round(statistics.geometric_mean(each), 3) for name, each in ratios.items()}
    print(means)
    return {"copy_tb_s": round(copy_rate_tb_s(), 2), "geometric_means": means, "rows": rows}


def measure_engine(
    modes: Sequence[str] = MODES, started: Callable[[], object] = lambda: None
) -> list[dict[str, Any]]:
    """Each graph mode, on a model so narrow that the host's work on attention counts the most."""
    options: dict[str, Any] = {"hf_overrides": {"hidden_size": 256, "intermediate_size": 256}}
    options |= {"max_num_batched_tokens": 256, "kv_cache_memory_bytes": 5 * 2**28}
    sizes = {"prefill_cudagraph_capture_token_sizes": [1, 32, 128, 256]}
    sizes["decode_cudagraph_capture_request_sizes"] = [1, 32]
    with ExitStack() as stack:
        engines = {
            (mode, side): stack.enter_context(
                Engine(
                    "qwen3_deep", attention_backend=backend, **options,
                    compilation_config=sizes | {"cudagraph_mode": mode},
                )
            )
            for mode in modes
            for side, backend in (("stock", "FLASH_ATTN"), ("ours", "FISH_KVCACHE"))
        }  # fmt: skip
        for engine in engines.values():
            engine.call(tokens_per_s, 40, 4)
        started()
        rows = []
        for mode, (requests, tokens) in product(modes, ((1, 24), (64, 12))):
            rates: dict[str, list[float]] = {"stock": [], "ours": []}
            for side in [*rates] * 3:  # In turns, so that a slow spell of the host hits both.
                rates[side].append(engines[mode, side].call(tokens_per_s, requests, tokens))
            best = {side: round(max(each)) for side, each in rates.items()}
            rows.append({"mode": mode, "requests": requests, **best})
            print(rows[-1], flush=True)
    return rows


def draw(card: str, sections: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 3.8), layout="constrained")
    rows = [row for row in sections["kernels"]["data"]["rows"] if row["kind"] in ("short", "long")]
    for shift, dtype in ((-0.2, "bf16"), (0.2, "fp8")):
        bars = [row for row in rows if row["dtype"] == dtype]
        speed_ups = [row["stock_us"] / row["ours_us"] for row in bars]
        axes.bar([i + shift for i in range(len(bars))], speed_ups, 0.4, label=f"{dtype} cache")
    axes.set_xticks(range(len(bars)), [row["shape"] for row in bars], rotation=45, ha="right")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(
        title=f"Decode attention, {card}",
        xlabel="batch x length",
        ylabel="speed-up over FlashAttention",
    )
    axes.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parts: dict[str, Callable[[], Any]] = {
        "kernels": measure_kernels,
        "sharing": partial(measure_shapes, SHARING),
        "engine": measure_engine,
    }
    results.main("fish_kvcache", __doc__, parts, draw, drawn=["kernels"])
