"""The results as a table and as a chart. The chart is SVG, and so needs no package."""

import html
import textwrap
from typing import Any, NamedTuple


class Row(NamedTuple):
    key: str
    label: str
    form: str
    ratio: bool = True
    charted: bool = False


_ROWS = (
    Row("tokens_per_s", "Output tokens a second", ",.0f", charted=True),
    Row("request_throughput", "Requests a second", ",.2f"),
    Row("request_goodput", "Goodput, requests a second", ",.2f", charted=True),
    Row("slo_attainment", "Requests that meet the SLOs", ".1%", ratio=False),
    Row("first_token_ms", "TTFT, median ms", ",.0f", charted=True),
    Row("p99_ttft_ms", "TTFT, p99 ms", ",.0f"),
    Row("token_ms", "TPOT, mean ms", ",.1f", charted=True),
    Row("p99_tpot_ms", "TPOT, p99 ms", ",.1f"),
    Row("p99_gap_ms", "ITL, p99 ms", ",.1f"),
    Row("decoding", "Requests decoding at once", ",.1f", ratio=False),
    Row("prefix_hit_rate", "Prefix-cache hit rate", ".1%", ratio=False),
    Row("preemptions", "Preemptions", ",.0f", ratio=False),
    Row("cache_tokens", "Tokens that fit in the cache", ",.0f", charted=True),
    Row("kl", "KL from stock", ".4f", ratio=False, charted=True),
    Row("top1_agreement", "Top-1 agreement with stock", ".1%", ratio=False, charted=True),
    Row("perplexity", "Perplexity", ",.5g", charted=True),
    Row("same_greedy_tokens", "Greedy tokens until one differs", ".1f", ratio=False),
    Row("recall_kl", "Recall: KL from stock", ".4f", ratio=False),
    Row("recalled", "Recall: items recalled", ".0%", ratio=False),
)
_COLOURS = {"stock": "#9aa0a6", "ours": "#1f77b4"}
_FEW_REQUESTS = 30


def table(results: dict[str, Any]) -> str:
    servers = [results["servers"][name] for name in _COLOURS]
    width = 8 * any(len(server.get("runs", ())) > 1 for server in servers)
    lines = [f"{'':32}{'stock':>13}{'':{width}}{'ours':>13}{'':{width}}{'ours/stock':>12}"]
    for row, values in _measured(results):
        cells = "".join(
            f"{'-' if value is None else format(value, row.form):>13}{_spread(row, server):{width}}"
            for value, server in zip(values, servers, strict=True)
        )
        lines.append(f"{row.label:32}{cells}{_ratio(row, *values):>12}".rstrip())
    notes = [*_notes(results), *map(_judgement, results.get("limits", ()))]
    return "\n".join(
        [*lines, "", *(textwrap.fill(note, 100, break_on_hyphens=False) for note in notes)]
    )


def _spread(row: Row, server: dict[str, Any]) -> str:
    """Half the range of the runs, as a share of their median."""
    values = [run[row.key] for run in server.get("runs", ()) if row.key in run]
    if len(values) < 2 or not server[row.key]:
        return ""
    share = (max(values) - min(values)) / 2 / server[row.key]
    return f" +-{share:.{int(share < 0.1)}%}"


def _judgement(each: dict[str, Any]) -> str:
    value = "undefined: stock's is 0" if each["value"] is None else f"{each['value']:.4g}"
    doubt = " That is within the spread, so measure more." * each["is_close"]
    outcome = "PASSED" if each["passed"] else "FAILED"
    return f"{outcome} {each['option']} {each['limit']:g}: {each['figure']} is {value}.{doubt}"


def _notes(results: dict[str, Any]) -> list[str]:
    servers, notes = results["servers"].values(), []
    if counts := [server["requests"] for server in servers if "requests" in server]:
        notes.append(f"Traffic: {results['traffic']}.")
        if (runs := max(len(server.get("runs", ())) for server in servers)) > 1:
            notes[-1] += f" Each figure is the median of {runs} runs, +- half their range."
        if slos := ", ".join(f"{k.upper()} {ms:g} ms" for k, ms in results.get("slos", {}).items()):
            notes[-1] += f" SLOs: {slos}."
        if (fewest := min(counts)) < _FEW_REQUESTS:
            notes[-1] += f" A steady state held only {fewest:.0f} requests: raise --num-prompts."
    if quality := results.get("quality"):
        notes.append(
            "Quality: {positions:,} positions of {text}, each a decode step on "
            "{shortest_context:,} to {longest_context:,} cached tokens. The KL is over stock's "
            "{likeliest} likeliest tokens ({covered:.0%} of the probability) and all others as "
            "one. A greedy answer has {answer_tokens} tokens. Stock's column is a second run of "
            "stock.".format(**quality)
        )
    if recall := results.get("recall"):
        notes.append(
            "Recall: {items} random names, numbers and codes, listed at the start of {context:,} "
            "tokens and again at their end. An item is recalled if each of its tokens is the "
            "likeliest.".format(**recall)
        )
    return notes


def chart(results: dict[str, Any]) -> str:
    """A pair of bars for each figure, on a scale of its own."""
    parts, y = [], 0

    def text(x: float, y: float, words: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y}" {style}>{html.escape(words)}</text>')

    for title in filter(None, (results["model"], results.get("traffic"))):
        text(12, y := y + 22, title, 'font-weight="bold"')
    for row, values in _measured(results):
        if not row.charted or None in values:
            continue
        y += 14
        text(12, y + 23, row.label)
        text(708, y + 23, _ratio(row, *values), 'font-weight="bold" text-anchor="end"')
        for (name, colour), value in zip(_COLOURS.items(), values, strict=True):
            width = 280 * value / (max(values) or 1)
            parts.append(f'<rect x="230" y="{y}" width="{width:.1f}" height="17" fill="{colour}"/>')
            text(236 + width, y + 13, f"{value:{row.form}} {name}")
            y += 19
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y + 12}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _measured(results: dict[str, Any]) -> list[tuple[Row, list[Any]]]:
    rows = [(row, [results["servers"][name].get(row.key) for name in _COLOURS]) for row in _ROWS]
    return [(row, values) for row, values in rows if values != [None, None]]


def _ratio(row: Row, stock: float | None, ours: float | None) -> str:
    return f"{ours / stock:.2f}x" if row.ratio and stock and ours is not None else ""
