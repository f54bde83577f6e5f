"""Each feature's serving tables, from the data file of serving.py."""

import re

from harness.results import NotMeasuredError, beside_best, newest_served
from tables import described, table

_COLUMNS = {
    "tokens_per_s": ("Tokens a second", ",.0f"),
    "gpu_busy": ("GPU busy", ".0%"),
    "first_token_ms": ("TTFT, ms", ",.0f"),
    "p99_gap_ms": ("p99 ITL, ms", ".0f"),
}


def short(load: str) -> str:
    """The docs say what agents and chats are."""
    return re.sub(r"clients, \d+ conversations.*", "agents" if "shared" in load else "chats", load)


def _served(part: str, server: str) -> str:
    data, where = described(*newest_served(part, server))
    rows = [
        [
            *(short(pair.ours["load"]), f"{pair.gain:.2f}x", f"{pair.gain_in_gpu_time:.2f}x"),
            *(
                f"{pair.stock[key]:{form}} → {pair.ours[key]:{form}}"
                for key, (_, form) in _COLUMNS.items()
            ),
        ]
        for pair in beside_best(data["rows"])
        if pair.ours["server"] == server
    ]
    heading = [f"`{part}`, on `{data['model']}`", "Gain", "In GPU time"]
    heading += [label for label, _ in _COLUMNS.values()]
    return f"{table(heading, rows)}\n\n{where} Host: {data['processor']}."


def _parts(server: str, *parts: str) -> str:
    texts, missing = [], []
    for part in parts:
        try:
            texts.append(_served(part, server))
        except NotMeasuredError:
            missing.append(f"`{part}`")
    return "\n\n".join(texts + [f"Not measured: {', '.join(missing)}."] * bool(missing))


def recoverssm_serving() -> str:
    others = ("wide", "experts", "no_drafts", "nemotron", "nemotron_drafts", "granite", "lfm2")
    return _parts("RecoverSSM", "recoverssm", *others)


def fish_serving() -> str:
    return _parts("Fish", "attention")


def dotcache_serving() -> str:
    return _parts("k4v4", "attention", "windows", "many_drafts")


BLOCKS = (recoverssm_serving, fish_serving, dotcache_serving)
