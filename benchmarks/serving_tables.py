"""Serving figures for loads that outgrow a cache, from the data file of serving.py."""

from tables import _measured, table

_COLUMNS = {
    "first_token_ms": ("First token, ms", ",.0f"),
    "token_ms": ("Later token, ms", ".1f"),
    "decoding": ("Decoding at once", ".0f"),
    "prefix_hit_rate": ("Prefix hits", ".0%"),
    "preemptions": ("Preemptions", ".0f"),
    "steady_s": ("Steady, s", ".0f"),
}


def dotcache_serving() -> str:
    data, where = _measured("serving", "dotcache")
    ours = {row["load"]: row["tokens_per_s"] for row in data["rows"] if row["server"] == "ours"}
    heading = ["Load", "Server", "Tokens a second", "Ours, times that"]
    rows, last = [], None
    for row in data["rows"]:
        load, rate, stock = row["load"], row["tokens_per_s"], row["server"] != "ours"
        cells = [load * (load != last), row["server"] if stock else "`k4v4`", f"{rate:,.0f}"]
        cells += [f"{ours[load] / rate:.2f}x" * stock]
        rows.append(cells + [format(row[key], form) for key, (_, form) in _COLUMNS.items()])
        last = load
    heading += [label for label, _ in _COLUMNS.values()]
    return f"{table(heading, rows)}\n\n`{data['model']}`. {where} Host: {data['processor']}."


BLOCKS = (dotcache_serving,)
