"""The README's figures: each a ratio to stock vLLM, where more is better."""

from pathlib import Path

from harness.results import RESULTS, newest
from tables import requests_a_gib, served_ratio, table

CHART = RESULTS / "headlines.png"


def ratios() -> dict[str, list[tuple[str, float, str]]]:
    """For each feature: what is compared, the ratio, and the card."""

    def served(part: str, load: str) -> tuple[str, float, str]:
        return f"Tokens a second, {load}", served_ratio(part, load), newest("serving", part)[0]

    recover_card, recover = newest("recoverssm", "engine")
    stock, ours = requests_a_gib(recover["data"]["prefix_cache"])
    dot_card, dot = newest("dotcache", "engine")
    dense, packed = dot["data"]["auto"], dot["data"]["dotcache_k4v4"]
    return {
        "RecoverSSM, 3 drafts": [
            served("recoverssm", "96 clients, 512/1024"),
            served("recoverssm", "32 clients, 1000/256"),
            served("recoverssm", "16 clients, 512/1024"),
            ("Requests that fit", ours / stock, recover_card),
        ],
        "Fish kvcache": [
            served("fish_kvcache", "64 clients, 128/256, after 4,096 shared"),
            served("fish_kvcache", "64 clients, 512/256"),
        ],
        "DotCache k4v4": [
            ("Tokens that fit", packed["tokens_a_gib"] / dense["tokens_a_gib"], dot_card),
            ("Step speed at 32 x 8192", dense["step_ms"] / packed["step_ms"], dot_card),
        ],
    }


def headlines() -> str:
    rows = [
        [feature * (index == 0), what, f"{ratio:.2f}x", card.split()[1]]
        for feature, group in ratios().items()
        for index, (what, ratio, card) in enumerate(group)
    ]
    return table(["Feature", "Measure", "Times stock", "Card"], rows)


def draw(path: Path = CHART) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 3.2), layout="constrained")
    for feature, group in ratios().items():
        measures, values, _ = zip(*group, strict=True)
        bars = axes.barh(measures, values, label=feature)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="times stock vLLM")
    axes.legend()
    figure.savefig(path, dpi=100)
