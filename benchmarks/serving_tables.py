"""Each feature's serving tables, from the data file of serving.py."""

import re
from collections import defaultdict

from harness.results import NotMeasuredError, beside_best
from tables import _measured, table

_COLUMNS = {
    "tokens_per_s": ("Tokens a second", ",.0f"),
    "first_token_ms": ("TTFT, ms", ",.0f"),
    "p99_gap_ms": ("p99 ITL, ms", ".0f"),
}


def short(load: str) -> str:
    """The docs say what agents and chats are."""
    return re.sub(r"clients, \d+ conversations.*", "agents" if "shared" in load else "chats", load)


def _parts(server: str, *parts: str) -> str:
    """One table, and under it what each part was measured on."""
    rows, places, alone, hosts = [], defaultdict(list), [], dict[str, None]()
    for part in parts:
        try:
            data, where = _measured("serving", part)
        except NotMeasuredError:
            places["Not measured."].append(f"`{part}`")
            continue
        places[where].append(f"`{part}`")
        hosts[data["processor"]] = None
        label = f"`{part}`: `{data['model']}`"
        for pair in (pair for pair in beside_best(data["rows"]) if pair.ours["server"] == server):
            if pair.ours["load"].startswith("1 client, 512/"):
                alone.append(f"{pair.gain:.2f}x in `{part}`")
                continue
            gains = f"{pair.gain:.2f}x", f"{pair.gain_in_gpu_time:.2f}x"
            both = (f"{pair.stock[k]:{f}} → {pair.ours[k]:{f}}" for k, (_, f) in _COLUMNS.items())
            rows.append([label, short(pair.ours["load"]), *gains, *both])
            label = ""
    heading = ["Part", "Traffic", "Gain", "In GPU time", *(name for name, _ in _COLUMNS.values())]
    main, *others = sorted(places, key=lambda where: -len(places[where]))
    notes = [main, *(f"For {', '.join(places[where])}: {where}" for where in others)]
    notes += [f"Host: {' or '.join(hosts)}."] * bool(hosts)
    if alone:
        notes.insert(0, f"One client, with prompts of 512 tokens, gets {', '.join(alone)}.")
    return "\n".join([table(heading, rows), "", *notes])


def recoverssm_serving() -> str:
    others = ("wide", "experts", "no_drafts", "nemotron", "nemotron_drafts", "granite", "lfm2")
    return _parts("RecoverSSM", "recoverssm", *others)


def fish_serving() -> str:
    return _parts("Fish", "attention", "mla")


def dotcache_serving() -> str:
    return _parts("k4v4", "attention", "windows", "many_drafts")


BLOCKS = (recoverssm_serving, fish_serving, dotcache_serving)
