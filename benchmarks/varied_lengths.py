"""Decode on sequences whose lengths vary by half, as a server's do: equal splits and stream-K.

    python benchmarks/varied_lengths.py

It needs a Hopper GPU, and updates the data file.
"""

from dataclasses import replace
from typing import Any

from harness import results
from many_rows import DTYPES, PAIRS
from tables import _measured, table
from vllm_overlay.cli.node import DEVICE
from vllm_overlay.common.trials.attention import WIDE, Shape, varied
from vllm_overlay.dotcache import checks as dotcache
from vllm_overlay.fish_kvcache import checks as fish

SHAPES = [
    *(varied(16, 8000), varied(32, 4000), varied(64, 800)),
    *(varied(32, 8000, queries=8), varied(48, 8000, queries=4, **WIDE)),
]


def _both_ways(trial: fish.Decode | dotcache.Decode, name: str) -> dict[str, float]:
    times = {name: trial.ours_us()}
    batch, planner, tuning = trial.batch, trial.plan.planner, trial.plan.tuning
    planner.tunings[trial.plan.num_reqs] = replace(tuning, rule=replace(tuning.rule, stream_k=None))
    trial.plan = planner.plan(batch.query_start_loc, batch.seq_lens, batch.tables[0])
    return times | {f"{name}_equal_splits": trial.ours_us()}


def measure_shape(shape: Shape) -> dict[str, Any]:
    """Microseconds a layer."""
    times = _both_ways(dotcache.Decode(shape, 4, DEVICE), "k4v4")
    for name, dtype in DTYPES.items():
        trial = fish.Decode(shape, dtype, DEVICE)
        times |= {f"flash_{name}": trial.stock_us()} | _both_ways(trial, f"fish_{name}")
    layer = [shape.heads, shape.kv_heads, shape.head_size, shape.queries]
    return {"shape": shape.name, "layer": layer, "us": times}


def _line(row: dict[str, Any]) -> list[str]:
    (heads, kv_heads, head_size, queries), us = row["layer"], row["us"]
    pairs = PAIRS.values()
    gains = (f"{us[b] / us[a]:.2f}x ({us[b] / us[f'{a}_equal_splits']:.2f}x)" for a, b in pairs)
    return [row["shape"], f"{queries} x {heads}:{kv_heads} x {head_size}", *gains]


def varied_lengths() -> str:
    """For the docs."""
    data, where = _measured("varied_lengths", "kernels")
    heading = ["Requests x tokens", "Queries x heads x size", *PAIRS]
    return f"{table(heading, map(_line, data))}\n\n{where}"


BLOCKS = (varied_lengths,)

if __name__ == "__main__":
    results.main("varied_lengths", __doc__, {"kernels": lambda: [*map(measure_shape, SHAPES)]})
