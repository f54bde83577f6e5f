"""Each feature's serving table, from the data file of serving.py."""

from contextlib import suppress

from harness.results import (
    STOCK,
    NotMeasuredError,
    Served,
    beside_best,
    gpu_us_a_token,
    newest_served,
)
from tables import described, table

_HYBRIDS = dict.fromkeys(("no_drafts", "nemotron", "granite", "lfm2"), "no drafts")
_HYBRIDS["nemotron_drafts"] = "3 drafts"
_COLUMNS = {
    "gpu_busy": ("GPU busy", ".0%"),
    "first_token_ms": ("TTFT, ms", ",.0f"),
    "p99_gap_ms": ("p99 ITL, ms", ".0f"),
    "decoding": ("Decoding at once", ".0f"),
}


def _served(part: str, ours: str) -> str:
    data, where = described(*newest_served(part, ours))
    rows = []
    for own in (each.ours for each in beside_best(data["rows"]) if each.ours["server"] == ours):
        stock = [r for r in data["rows"] if r["load"] == own["load"] and r["server"] in STOCK]
        for row in (*stock, own):
            pair, is_stock = Served(own, row), row is not own
            rows.append(
                [
                    *(row["load"] * (row is stock[0]), "stock, " * is_stock + row["server"]),
                    *(f"{row['tokens_per_s']:,.0f}", f"{pair.gain:.2f}x" * is_stock),
                    *(f"{gpu_us_a_token(row):,.0f}", f"{pair.gain_in_gpu_time:.2f}x" * is_stock),
                    *(format(row[key], form) for key, (_, form) in _COLUMNS.items()),
                ]
            )
    heading = ["Load", "Server", "Tokens a second", "Our gain", "GPU time a token, µs", "Our gain"]
    heading += [label for label, _ in _COLUMNS.values()]
    return f"{table(heading, rows)}\n\n`{data['model']}`. {where} Host: {data['processor']}."


def recoverssm_serving() -> str:
    return _served("recoverssm", "RecoverSSM")


def hybrid_serving() -> str:
    rows = []
    for part, drafts in _HYBRIDS.items():
        with suppress(NotMeasuredError):
            card, section = newest_served(part, "RecoverSSM")
            model = f"`{section['data']['model']}`, {drafts}"
            for index, pair in enumerate(beside_best(section["data"]["rows"])):
                sides = pair.stock, pair.ours
                rows.append(
                    [
                        *(model * (index == 0), pair.ours["load"]),
                        *(f"{side['tokens_per_s']:,.0f}" for side in sides),
                        *(f"{pair.gain:.2f}x", f"{pair.gain_in_gpu_time:.2f}x"),
                        " and ".join(f"{side['gpu_busy']:.0%}" for side in sides),
                        card.split()[1],
                    ]
                )
    heading = ["Model", "Load", "Stock's tokens a second", "Ours", "Gain", "Gain in GPU time"]
    return table([*heading, "GPU busy, stock and ours", "Card"], rows)


def fish_serving() -> str:
    return _served("attention", "Fish")


def dotcache_serving() -> str:
    return _served("attention", "k4v4")


BLOCKS = (recoverssm_serving, hybrid_serving, fish_serving, dotcache_serving)
