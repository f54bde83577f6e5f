"""Decode with many query rows a KV head: Fish kvcache and DotCache beside FlashAttention.

    python benchmarks/many_rows.py

It needs a Hopper GPU, and updates the data file.
"""

from typing import Any

import torch

from harness import results
from tables import _measured, by_layer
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


def measure_shape(shape: Shape) -> dict[str, Any]:
    """Microseconds a layer. Fish's kernel is timed even where a server hands the layer over."""
    times: dict[str, float] = {}
    for name, dtype in DTYPES.items():
        trial = fish.Decode(shape, dtype, DEVICE)
        times |= {f"flash_{name}": trial.stock_us(), f"fish_{name}": trial.ours_us()}
    times["k4v4"] = dotcache.Decode(shape, 4, DEVICE).ours_us()
    layer = [shape.heads, shape.kv_heads, shape.head_size, shape.queries]
    return {"shape": shape.name, "layer": layer, "tuned": shape in SHAPES, "us": times}


def measure() -> list[dict[str, Any]]:
    rows = []
    for shape in SHAPES + OTHER_SHAPES:
        rows.append(measure_shape(shape))
        print(rows[-1], flush=True)
    return rows


def _speed_ups(us: dict[str, float]) -> list[str]:
    fp8 = us["flash_fp8"]
    ratios = us["flash_bf16"] / us["fish_bf16"], fp8 / us["fish_fp8"], fp8 / us["k4v4"]
    return [f"{ratio:.2f}x" for ratio in ratios]


def many_rows() -> str:
    """For the docs."""
    data, where = _measured("many_rows", "kernels")
    return f"{by_layer(data, ['Fish, bf16', 'Fish, FP8', '`k4v4`'], _speed_ups)}\n\n{where}"


BLOCKS = (many_rows,)

if __name__ == "__main__":
    results.main("many_rows", __doc__, {"kernels": measure})
