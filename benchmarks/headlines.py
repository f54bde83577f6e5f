"""The README's figures: each a ratio to stock vLLM, where more is better."""

from pathlib import Path

from harness.results import RESULTS, newest
from tables import requests_a_gib, table

CHART = RESULTS / "headlines.png"
_TIMED = ("recoverssm", "fish_kvcache", "dotcache")


def ratios() -> dict[str, dict[str, float]]:
    recover, fish, dot = (newest(name, "engine")[1]["data"] for name in _TIMED)
    means = newest("fish_kvcache", "kernels")[1]["data"]["geometric_means"]
    stock, ours = requests_a_gib(recover["prefix_cache"])
    steps = {step["batch"]: step["stock_ms"] / step["ours_ms"] for step in recover["steps"]}
    dense, packed = dot["auto"], dot["dotcache_k4v4"]
    return {
        "RecoverSSM, 3 drafts": {
            "requests that fit": ours / stock,
            "step speed at batch 128": steps[128],
            "step speed at batch 1": steps[1],
        },
        "Fish kvcache": {
            "kernel speed in bf16": means["bf16 short"],
            "kernel speed in FP8": means["fp8 short"],
            f"step speed at batch {fish[-1]['batch']}": fish[-1]["fa3_ms"] / fish[-1]["ours_ms"],
        },
        "DotCache k4v4": {
            "tokens that fit": packed["tokens_a_gib"] / dense["tokens_a_gib"],
            "step speed at 32 x 8192": dense["step_ms"] / packed["step_ms"],
        },
    }


def _cards() -> str:
    return " or ".join(sorted({newest(name, "engine")[0] for name in _TIMED}))


def headlines() -> str:
    rows = [
        [feature, "; ".join(f"{ratio:.2f}x the {what}" for what, ratio in group.items())]
        for feature, group in ratios().items()
    ]
    refresh = newest("scale_refresh", "refresh")[1]["data"]
    cost = f"{refresh['ours_ms']:.1f} ms for {refresh['layers']} layers, plus a graph capture"
    rows.append(["Scale refresh", f"Right answers where stock's are wrong, in {cost}"])
    return table(["Feature", f"Against stock, on an {_cards()}"], rows)


def draw(path: Path = CHART) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 3.2), layout="constrained")
    for feature, group in ratios().items():
        bars = axes.barh(list(group), list(group.values()), label=feature)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(title=_cards(), xlabel="times stock vLLM")
    axes.legend()
    figure.savefig(path, dpi=100)
