"""The README's figures: served tokens a second beside stock's best server, and capacity."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.results import RESULTS, NotMeasuredError, beside_best, newest
from tables import requests_a_gib, table

CHART = RESULTS / "headlines.png"
# For each feature, parts of serving.py and how many of their first loads the README shows.
_PARTS = {
    "RecoverSSM, 3 drafts": {"recoverssm": 3, "recoverssm_defaults": 1},
    "Fish kvcache": {"fish_kvcache": 2},
    "DotCache k4v4": {"dotcache": 2},
}


@dataclass(frozen=True)
class Served:
    load: str
    server: str  # The fastest of stock's.
    stock: float
    ours: float
    card: str


def _served(part: str) -> list[Served]:
    card, section = newest("serving", part)
    return [
        Served(load, server, stock, ours, card.split()[1])
        for load, (ours, stock, server) in beside_best(section).items()
    ]


def _by_feature() -> dict[str, list[Served]]:
    features: dict[str, list[Served]] = {}
    for feature, parts in _PARTS.items():
        for part, count in parts.items():
            with suppress(NotMeasuredError):
                rows = _served(part)[:count]
                features.setdefault(feature, []).extend(rows)
    return features


def ratios() -> dict[str, dict[str, float]]:
    return {f: {r.load: r.ours / r.stock for r in rows} for f, rows in _by_feature().items()}


def headlines() -> str:
    rows = [
        [
            *(feature * (index == 0), row.load, f"{row.stock:,.0f} ({row.server})"),
            *(f"{row.ours:,.0f}", f"**{row.ours / row.stock:.2f}x**", row.card),
        ]
        for feature, group in _by_feature().items()
        for index, row in enumerate(group)
    ]
    return table(["Feature", "Traffic", "Stock's tokens a second", "Ours", "Gain", "Card"], rows)


def headline_costs() -> str:
    stock, ours = requests_a_gib(newest("recoverssm", "engine")[1]["data"]["prefix_cache"])
    caches = newest("dotcache", "engine")[1]["data"]
    k4, k8 = (
        caches[f"dotcache_{name}"]["tokens_a_gib"] / caches["auto"]["tokens_a_gib"]
        for name in ("k4v4", "k8v4")
    )
    update = newest("scale_refresh", "calls")[1]["data"]["settle_s"]
    return (
        f"- RecoverSSM fits {ours / stock:.2f}x the requests in the same memory, with 3 drafts.\n"
        f"- DotCache fits {k4:.2f}x the tokens of bf16 as `k4v4`, and {k8:.2f}x as `k8v4`.\n"
        f"- A weight update that changes scales costs {update:.1f} s on a 4B model, "
        "with its graph capture."
    )


BLOCKS = (headlines, headline_costs)


def draw(path: Path = CHART) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 2.8), layout="constrained")
    for feature, group in ratios().items():
        bars = axes.barh(list(group), list(group.values()), label=feature)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="tokens a second, times stock vLLM's")
    figure.legend(loc="outside upper right", ncols=len(_PARTS))
    figure.savefig(path, dpi=100)
