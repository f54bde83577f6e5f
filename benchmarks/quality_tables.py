"""The figures of docs/dotcache-quality.md, from the data files of its two benchmarks."""

import statistics
from typing import Any

from harness.results import RESULTS, load
from tables import table


def _by_text() -> list[tuple[float, str]]:
    """`k4v4`'s KL over FP8's, on each model and kind of text."""
    ratios = []
    for result in load(RESULTS / "dotcache_quality.json").values():
        fp8, ours = (result["formats"][name]["kl_by_text"] for name in ("fp8", "dotcache_k4v4"))
        ratios += [(kl / fp8[text], text) for text, kl in ours.items()]
    return ratios


def dotcache_quality() -> str:
    heading = ["Cache", "Bytes"]
    rows: dict[str, list[Any]] = {}
    for model, result in load(RESULTS / "dotcache_quality.json").items():
        heading += [f"{model.rpartition('/')[2]}: KL", "Top-1"]
        for name, row in result["formats"].items():
            rows.setdefault(name, [name, row["bytes_a_token"]]).extend(
                [f"{row['kl']:.4f}", f"{row['top_1']:.1%}"]
            )
    (least, best), *_, (most, worst) = sorted(_by_text())
    return (
        f"{table(heading, sorted(rows.values(), key=lambda row: -row[1]))}\n\n"
        f"By text, `k4v4`'s KL is from {least:.2f}x FP8's ({best}) to {most:.2f}x ({worst})."
    )


def _recall_table(model: str, texts: dict[str, Any]) -> str:
    heading = [model.rpartition("/")[2]]
    rows: dict[str, list[str]] = {}
    for text, result in texts.items():
        heading += [f"{text.capitalize()}: KL", "Recalled"]
        for name, row in result["formats"].items():
            recalled = statistics.mean(row["recalled"].values())
            rows.setdefault(name, [name]).extend([f"{row['kl']:.4f}", f"{recalled:.0%}"])
    return table(heading, rows.values())


def dotcache_recall() -> str:
    models = load(RESULTS / "dotcache_recall.json")
    return "\n\n".join(_recall_table(model, texts) for model, texts in models.items())


def worst_text() -> tuple[float, str]:
    """`k4v4`'s largest KL over FP8's, on any model and kind of text, and that kind."""
    ratios = _by_text()
    for texts in load(RESULTS / "dotcache_recall.json").values():
        for text, result in texts.items():
            caches = result["formats"]
            ratios.append((caches["dotcache_k4v4"]["kl"] / caches["fp8"]["kl"], text))
    return max(ratios)


BLOCKS = (dotcache_quality, dotcache_recall)
