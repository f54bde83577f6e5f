"""The README's figures: served tokens a second beside stock's best server, and capacity."""

from pathlib import Path

from harness.results import RESULTS, Served, beside_best, load, newest
from quality_tables import worst_text
from serving_tables import short
from tables import requests_a_gib, table

CHART = RESULTS / "headlines.png"
# For each feature: its server, its part of serving.py, and how many of the first loads are shown.
_PARTS = {
    "RecoverSSM, 3 drafts": ("RecoverSSM", "recoverssm", 4),
    "RecoverSSM, no drafts": ("RecoverSSM", "no_drafts", 1),
    "RecoverSSM on Nemotron, no drafts": ("RecoverSSM", "nemotron", 1),
    "Fish kvcache on FP8": ("Fish", "attention", 4),
    "Fish kvcache on MLA": ("Fish", "mla", 1),
    "DotCache `k4v4`": ("k4v4", "attention", 4),
    "DotCache `k4v4` on Gemma 3": ("k4v4", "windows", 1),
}


def _served(feature: str) -> tuple[str, dict[str, Served]]:
    """The card, and the pair of servers under each load."""
    server, part, count = _PARTS[feature]
    card, section = newest("serving", part)
    pairs = beside_best(section["data"]["rows"])
    pairs = [pair for pair in pairs if pair.ours["server"] == server][:count]
    return card.split()[1], {short(pair.ours["load"]): pair for pair in pairs}


def headlines() -> str:
    rows, cards = [], set()
    for feature in _PARTS:
        card, pairs = _served(feature)
        for index, (traffic, pair) in enumerate(pairs.items()):
            gains = f"**{pair.gain:.2f}x**", f"{pair.gain_in_gpu_time:.2f}x"
            rows.append([feature * (index == 0), traffic, *gains])
        cards.add(card)
    return table(
        [f"On an {' or '.join(sorted(cards))}", "Traffic", "Tokens a second", "In GPU time"], rows
    )


def headline_costs() -> str:
    stock, ours = requests_a_gib(newest("recoverssm", "engine")[1]["data"]["prefix_cache"])
    caches = newest("dotcache", "engine")[1]["data"]
    k4, k8 = (
        caches[f"dotcache_{name}"]["tokens_a_gib"] / caches["auto"]["tokens_a_gib"]
        for name in ("k4v4", "k8v4")
    )
    pooled = []
    for result in load(RESULTS / "dotcache_quality.json").values():
        fp8, codes = (result["formats"][name] for name in ("fp8", "dotcache_k4v4"))
        pooled.append(codes["kl"] / fp8["kl"])
    worst, text = worst_text()
    return (
        f"- RecoverSSM fits {ours / stock:.2f}x as many requests of 2,048 tokens as upstream's "
        "ring, with 3 drafts.\n"
        f"- DotCache fits {k4:.2f}x the tokens of bf16 as `k4v4`, and {k8:.2f}x as `k8v4`, less up "
        "to 2.8% for its tails.\n"
        f"- `k4v4`'s KL from an exact cache is {max(pooled):.2f}x FP8's over all texts, "
        f"and {worst:.2f}x on the worst kind, {text}."
    )


BLOCKS = (headlines, headline_costs)


def draw(path: Path = CHART) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 5), layout="constrained")
    loads: list[str] = []
    for feature in _PARTS:
        pairs = _served(feature)[1]
        places = range(len(loads), len(loads) + len(pairs))
        gains = [pair.gain for pair in pairs.values()]
        bars = axes.barh(places, gains, label=feature.replace("`", ""))
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        loads += pairs
    axes.set_yticks(range(len(loads)), loads)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="tokens a second, times stock vLLM's")
    figure.legend(loc="outside upper right", ncols=3)
    figure.savefig(path, dpi=100)
