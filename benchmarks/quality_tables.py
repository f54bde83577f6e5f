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
    for model, texts in load(RESULTS / "dotcache_recall.json").items():
        for text, result in texts.items():
            title = f"{model.rpartition('/')[2]}, {text}"
            for index, (name, row) in enumerate(result["formats"].items()):
                ratio = row["kl"] / result["formats"]["fp8"]["kl"]
                shares = (f"{share:.0%}" for share in row["recalled"].values())
                rows.append(
                    [title * (index == 0), name, f"{row['kl']:.4f}", f"{ratio:.2f}", *shares]
                )
    return table(["Text", "Cache", "KL", "Over FP8's", "Names recalled", "Numbers", "Codes"], rows)


def worst_text() -> tuple[float, str]:
    """`k4v4`'s largest KL over FP8's, on any model and kind of text, and that kind."""
    ratios = []
    for result in load(RESULTS / "dotcache_quality.json").values():
        fp8, ours = (result["formats"][name]["kl_by_text"] for name in ("fp8", "dotcache_k4v4"))
        ratios += [(kl / fp8[text], text) for text, kl in ours.items()]
    for texts in load(RESULTS / "dotcache_recall.json").values():
        for text, result in texts.items():
            caches = result["formats"]
            ratios.append((caches["dotcache_k4v4"]["kl"] / caches["fp8"]["kl"], text))
    return max(ratios)


BLOCKS = (dotcache_quality, dotcache_quality_by_text, dotcache_recall)
