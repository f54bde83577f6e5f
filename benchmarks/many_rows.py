"""Decode with many query rows a KV head: Fish kvcache and DotCache beside FlashAttention.

    python benchmarks/many_rows.py

It needs a Hopper GPU, and updates the data file.
"""

from collections.abc import Callable
from typing import Any

import torch

from harness import results
from tables import _measured, by_kind
from vllm_overlay.cli.node import DEVICE
from vllm_overlay.common.trials.attention import Shape, grouped, uniform
from vllm_overlay.dotcache import checks as dotcache
from vllm_overlay.fish_kvcache import checks as fish


def _layer(heads: int, kv_heads: int, head_size: int, queries: int) -> dict[str, Any]:
    return {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "queries": queries}


SHAPES = [
    uniform(32, 8192, **_layer(32, 8, 128, 4)),
    uniform(32, 8192, **_layer(32, 8, 128, 16)),
    uniform(128, 600, **_layer(32, 8, 128, 16)),
    uniform(4, 2000, **_layer(32, 8, 128, 16)),
    uniform(32, 8000, **_layer(32, 8, 128, 8)),
    uniform(40, 8000, **_layer(16, 1, 128, 4)),
    grouped(48, 16, 4096, 500, **_layer(16, 1, 128, 4)),
    uniform(16, 8000, **_layer(64, 8, 128, 16)),
    uniform(64, 700, **_layer(64, 8, 128, 16)),
    uniform(32, 4000, **_layer(16, 2, 256, 8)),
    uniform(10, 12000, **_layer(32, 2, 256, 16)),
]
# The settings were chosen without these.
OTHER_SHAPES = [
    uniform(28, 6200, **_layer(96, 8, 128, 4)),
    uniform(7, 11000, **_layer(96, 8, 128, 4)),
    uniform(90, 2500, **_layer(16, 1, 128, 4)),
    uniform(11, 3300, **_layer(64, 8, 128, 16)),
    uniform(24, 5000, **_layer(16, 2, 256, 16)),
    uniform(50, 3000, **_layer(64, 8, 64, 8)),
    uniform(32, 16000, **_layer(16, 2, 256, 4)),
    uniform(64, 3000, **_layer(16, 2, 256, 4)),
    uniform(20, 5000, **_layer(64, 8, 128, 3)),
    uniform(12, 7000, **_layer(40, 8, 128, 5)),
    uniform(45, 4500, **_layer(32, 8, 128, 4)),
    grouped(32, 16, 4096, 300, **_layer(64, 8, 128, 4)),
]
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
# Each column's kernel and its baseline.
PAIRS = {
    "Fish, bf16": ("fish_bf16", "flash_bf16"),
    "Fish, FP8": ("fish_fp8", "flash_fp8"),
    "`k4v4`": ("k4v4", "flash_fp8"),
}
_SHARED, _SHORT = "with shared prefixes", "of up to 2,000 tokens"
_LONGER = {rows: f"longer, of up to {rows} rows" for rows in (16, 32, 64, 256)}
Decode = fish.Decode | dotcache.Decode


def as_planned(trial: Decode, name: str) -> dict[str, float]:
    return {name: trial.ours_us()}


def measure_shape(
    shape: Shape, time_ours: Callable[[Decode, str], dict[str, float]] = as_planned
) -> dict[str, Any]:
    """Microseconds a layer. Fish's kernel is timed even where a server hands the layer over."""
    times: dict[str, float] = {}
    for name, dtype in DTYPES.items():
        trial = fish.Decode(shape, dtype, DEVICE)
        times |= {f"flash_{name}": trial.stock_us()} | time_ours(trial, f"fish_{name}")
    times |= time_ours(dotcache.Decode(shape, 4, DEVICE), "k4v4")
    layer = [shape.heads, shape.kv_heads, shape.head_size, shape.queries]
    print(row := {"shape": shape.name, "layer": layer, "us": times}, flush=True)
    return row


def measure() -> list[dict[str, Any]]:
    return [measure_shape(shape) | {"tuned": shape in SHAPES} for shape in SHAPES + OTHER_SHAPES]


def _kind(row: dict[str, Any]) -> str:
    heads, kv_heads, _, queries = row["layer"]
    if "groups" in row["shape"]:
        return _SHARED
    if int(row["shape"].split()[-1]) <= 2000:
        return _SHORT
    return next(kind for rows, kind in _LONGER.items() if rows >= heads // kv_heads * queries)


def many_rows() -> str:
    """For the docs."""
    data, where = _measured("many_rows", "kernels")
    ratios = (
        (kind, [row["us"][b] / row["us"][a] for a, b in PAIRS.values()])
        for kind in (*_LONGER.values(), _SHARED, _SHORT)
        for row in data
        if _kind(row) == kind
    )
    return f"{by_kind(ratios, [*PAIRS])}\n\n{where}"


BLOCKS = (many_rows,)

if __name__ == "__main__":
    results.main("many_rows", __doc__, {"kernels": measure})
