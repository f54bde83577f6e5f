"""Decode on sequences whose lengths vary by half, as a server's do: equal splits and stream-K.

    python benchmarks/varied_lengths.py

It needs a Hopper GPU, and updates the data file.
"""

from dataclasses import replace
from typing import Any

from harness import results
from many_rows import PAIRS, Decode, as_planned, measure_shape
from tables import _measured, table
from vllm_overlay.common.trials.attention import WIDE, varied

SHAPES = [
    *(varied(16, 8000), varied(32, 4000), varied(64, 800)),
    *(varied(32, 8000, queries=8), varied(48, 8000, queries=4, **WIDE)),
]


def _both_ways(trial: Decode, name: str) -> dict[str, float]:
    times = as_planned(trial, name)
    batch, planner, tuning = trial.batch, trial.plan.planner, trial.plan.tuning
    planner.tunings[trial.plan.num_reqs] = replace(tuning, rule=replace(tuning.rule, stream_k=None))
    trial.plan = planner.plan(batch.query_start_loc, batch.seq_lens, batch.tables[0])
    return times | as_planned(trial, f"{name}_equal_splits")


def measure() -> list[dict[str, Any]]:
    return [measure_shape(shape, _both_ways) for shape in SHAPES]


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
    results.main("varied_lengths", __doc__, {"kernels": measure})
