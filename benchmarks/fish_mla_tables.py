"""The tables of docs/fish-mla.md, from the data file of fish_mla.py."""

from typing import Any

from harness.results import newest
from tables import _measured, table

_OURS = "FISH_KVCACHE"


def _layer(row: dict[str, Any]) -> list[object]:
    return [row["shape"], row["heads"], row["queries"]]


def _where(section: str) -> tuple[Any, str]:
    """A section may have a note on how it was measured, which the next measurement drops."""
    data, where = _measured("fish_mla", section)
    return data, f"{where} {newest('fish_mla', section)[1].get('note', '')}".strip()


def fish_mla_kernels() -> str:
    data, where = _where("kernels")
    shapes: dict[tuple[object, ...], dict[str, list[str]]] = {}
    for row in data:
        best, us = min(row["stock_us"].items(), key=lambda each: each[1])
        cells = [f"{row['ours_us']:.1f}", f"{us / row['ours_us']:.2f}x `{best}`"]
        shapes.setdefault(tuple(_layer(row)), {})[row["dtype"]] = cells
    blank = ["", ""]
    rows = ([*key, *by.get("bf16", blank), *by.get("fp8", blank)] for key, by in shapes.items())
    heading = ["Rows, tokens", "Heads", "Queries", "bf16, µs", "Against", "FP8, µs", "Against"]
    return f"{table(heading, rows)}\n\n{where}"


def fish_mla_designs() -> str:
    data, where = _where("designs")
    heading = ["Heads", "Queries", "Two calls, µs", "Expanded prefix alone, µs", "Its MB a layer"]
    rows = [
        [
            *(row["heads"], row["queries"], f"{row['two_calls_us']:.0f}"),
            *(f"{row['expanded_us']:.0f}", f"{row['expanded_mb']:,}"),
        ]
        for row in data
    ]
    return f"{table(heading, rows)}\n\n{where}"


def fish_mla_serving() -> str:
    data, where = _measured("fish_mla", "serving")
    ours = {row["load"]: row["tokens_per_s"] for row in data["rows"] if row["server"] == _OURS}
    rows = [
        [
            *(load, f"`{row['server']}`", f"{row['tokens_per_s']:,.0f}"),
            f"{rate / row['tokens_per_s']:.2f}x" * (row["server"] != _OURS),
            *(f"{row['gpu_busy']:.0%}", f"{row['first_token_ms']:,.0f}"),
        ]
        for load, rate in ours.items()
        for row in data["rows"]
        if row["load"] == load
    ]
    heading = ["Load", "Backend", "Tokens a second", "Our gain", "GPU busy", "First token, ms"]
    return f"{table(heading, rows)}\n\n`{data['model']}`. {where} Host: {data['processor']}."


BLOCKS = (fish_mla_kernels, fish_mla_designs, fish_mla_serving)
