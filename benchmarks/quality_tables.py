"""The figures of docs/dotcache-quality.md, from the data files of its two benchmarks."""

from typing import Any

from harness.results import RESULTS, load
from tables import table


def dotcache_quality() -> str:
    heading = ["Cache", "Bytes"]
    rows: dict[str, list[Any]] = {}
    for model, result in load(RESULTS / "dotcache_quality.json").items():
        heading += [f"{model.rpartition('/')[2]}: KL", "Top-1", "Perplexity"]
        for name, row in result["formats"].items():
            rows.setdefault(name, [name, row["bytes_a_token"]]).extend(
                [f"{row['kl']:.4f}", f"{row['top_1']:.1%}", f"{row['perplexity']:.3f}"]
            )
    return table(heading, sorted(rows.values(), key=lambda row: -row[1]))


def dotcache_quality_by_text() -> str:
    heading = ["Text", "Positions"]
    rows: dict[str, list[str]] = {}
    for model, result in load(RESULTS / "dotcache_quality.json").items():
        heading += [f"{model.rpartition('/')[2]}: FP8", "`k4v4`", "Ratio"]
        fp8, ours = (result["formats"][name]["kl_by_text"] for name in ("fp8", "dotcache_k4v4"))
        for kind, (first, last) in result["positions"].items():
            rows.setdefault(kind, [kind, f"{first:,} to {last:,}"]).extend(
                [f"{fp8[kind]:.4f}", f"{ours[kind]:.4f}", f"{ours[kind] / fp8[kind]:.2f}"]
            )
    return table(heading, rows.values())


def dotcache_recall() -> str:
    rows = []
    for model, result in load(RESULTS / "dotcache_recall.json").items():
        for index, (name, row) in enumerate(result["formats"].items()):
            shares = (f"{count / result['entries']:.0%}" for count in row["recalled"].values())
            rows.append(
                [model.rpartition("/")[2] * (index == 0), name, f"{row['kl']:.4f}", *shares]
            )
    return table(["Model", "Cache", "KL", "Names recalled", "Numbers", "Codes"], rows)


BLOCKS = (dotcache_quality, dotcache_quality_by_text, dotcache_recall)
