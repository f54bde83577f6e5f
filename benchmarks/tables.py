"""The docs' figures as Markdown, from the data files. `BLOCKS` names them for figures.py."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from harness.results import RESULTS, load, newest
from vllm_overlay.recoverssm.slots import BUDGET


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def _measured(name: str, section: str) -> tuple[Any, str]:
    """A section's data, and a sentence on what it was measured on."""
    return described(*newest(name, section))


def described(card: str, result: dict[str, Any]) -> tuple[Any, str]:
    versions = result["versions"]
    torch, triton = (versions[package].split("+")[0] for package in ("torch", "triton"))
    return result["data"], f"{card}, {versions['vllm']}, torch {torch}, Triton {triton}."


def requests_a_gib(engines: dict[str, dict[str, float]]) -> tuple[float, float]:
    """Ours pays for the most records that its cache may have."""
    stock, ours = (engines[n]["requests"] / engines[n]["cache_gib"] for n in ("stock", "ours"))
    return stock, ours / (1 + BUDGET)


def recoverssm_kernels() -> str:
    data, where = _measured("recoverssm", "kernels")
    heading = ["Drafts", "Batch", "Tokens a step", "Stock, µs", "Ours, µs", "Speed-up"]
    rows = [
        [
            *(row["drafts"], row["batch"], f"{row['accepted']:.2f}"),
            *(f"{row['stock_us']:.1f}", f"{row['ours_us']:.1f}"),
            f"{row['stock_us'] / row['ours_us']:.2f}x",
        ]
        for row in data["rows"]
    ]
    return f"{table(heading, rows)}\n\n{where}"


def recoverssm_engine() -> str:
    data, where = _measured("recoverssm", "engine")
    rows = []
    for key, label in (("prefix_cache", "On"), ("no_prefix_cache", "Off")):
        stock, ours = requests_a_gib(data[key])
        rows.append([label, f"{stock:.2f}", f"{ours:.2f}", f"{ours / stock:.2f}x"])
    return f"{table(['Prefix caching', 'Stock', 'Ours', 'Ratio'], rows)}\n\n{where}"


def recoverssm_accuracy() -> str:
    data, where = _measured("recoverssm", "accuracy")
    rows = [[row["model"], *(f"{row[by]['mean']:.4f}" for by in ("stock", "ours"))] for row in data]
    return f"{table(['Mean logprob gap from float32', 'Stock', 'Ours'], rows)}\n\n{where}"


def fish_sharing() -> str:
    rows, where = _measured("fish_kvcache", "sharing")
    shapes: dict[str, list[str]] = {}
    for row in rows:
        cells = shapes.setdefault(row["shape"] + " †" * (row["kind"] == "unseen"), [])
        cells += [f"{row['ours_us']:.0f}", f"{row['stock_us'] / row['ours_us']:.2f}x"]
    heading = ["Rows, shared + own tokens", "bf16, µs", "Against FA3", "FP8, µs", "Against FA4"]
    return f"{table(heading, ([shape, *cells] for shape, cells in shapes.items()))}\n\n{where}"


def fish_kernels() -> str:
    data, where = _measured("fish_kvcache", "kernels")
    by_dtype = {d: [row for row in data["rows"] if row["dtype"] == d] for d in ("bf16", "fp8")}
    rows = []
    labels = {"short": "short and mid", "unseen": "further"}
    for kind in dict.fromkeys(row["kind"] for row in data["rows"]):
        label = labels.get(kind, kind)
        count = sum(row["kind"] == kind for row in by_dtype["bf16"])
        means = (f"{data['geometric_means'][f'{dtype} {kind}']:.2f}x" for dtype in by_dtype)
        rows.append([f"{count} {label} shapes, geometric mean", *means])
    worst, rates = [], []
    for group in by_dtype.values():
        ratio, shape = min((row["stock_us"] / row["ours_us"], row["shape"]) for row in group)
        worst.append(f"{ratio:.2f}x ({shape})")
        rate, shape = min((r["mb"] / r["ours_us"], r["shape"]) for r in group if r["mb"] > 250)
        rates.append(f"{rate / data['copy_tb_s']:.0%} ({shape})")
    rows.append([f"The worst of all {len(by_dtype['bf16'])}", *worst])
    rows.append([f"Least share of the {data['copy_tb_s']} TB/s copy rate, over 250 MB", *rates])
    return f"{table(['', 'bf16, against FA3', 'FP8, against FA4'], rows)}\n\n{where}"


def fish_engine() -> str:
    rows, where = _measured("fish_kvcache", "engine")
    modes: dict[str, list[str]] = {}
    for row in rows:
        cells = modes.setdefault(row["mode"], [f"`{row['mode']}`"])
        cells += [f"{row['ours']:,}", f"{row['ours'] / row['stock']:.2f}x"]
    heading = ["`cudagraph_mode`"]
    for count in dict.fromkeys(row["requests"] for row in rows):
        heading += [f"Tokens a second, batch {count}", "Against FA3"]
    return f"{table(heading, modes.values())}\n\n{where}"


def fish_mla_kernels() -> str:
    data, where = _measured("fish_mla", "kernels")
    shapes: dict[tuple[object, ...], dict[str, list[str]]] = {}
    for row in data:
        best, us = min(row["stock_us"].items(), key=lambda each: each[1])
        cells = [f"{row['ours_us']:.1f}", f"{us / row['ours_us']:.2f}x `{best}`"]
        shapes.setdefault((row["shape"], row["heads"], row["queries"]), {})[row["dtype"]] = cells
    blank = ["", ""]
    rows = ([*key, *by.get("bf16", blank), *by.get("fp8", blank)] for key, by in shapes.items())
    heading = ["Rows, tokens", "Heads", "Queries", "bf16, µs", "Against", "FP8, µs", "Against"]
    return f"{table(heading, rows)}\n\n{where}"


def dotcache_speed() -> str:
    kernels, where_kernels = _measured("dotcache", "kernels")
    engines, where = _measured("dotcache", "engine")
    # Each cache's heading, and its names among the kernels and the engines.
    caches = {"bf16": ("bf16", "auto"), "FP8": ("FP8", "fp8")}
    others = ("int4_per_token_head", "turboquant_4bit_nc", "dotcache_k4v4", "dotcache_k8v4")
    caches |= {f"`{name.removeprefix('dotcache_')}`": (name, name) for name in others}

    def of_engines(label: str, cell: Callable[[dict[str, float]], str]) -> list[str]:
        return [label, *(cell(engines[n]) if n in engines else "" for _, n in caches.values())]

    def of_kernels(row: dict[str, Any]) -> list[str]:
        times = (f"{row['us'][name]:.0f}" for name, _ in caches.values())
        return [f"Decode kernel, {row['shape']}, µs", *times]

    dense = engines["auto"]["tokens_a_gib"]
    rows = [
        of_engines("Tokens that fit, against bf16", lambda e: f"{e['tokens_a_gib'] / dense:.2f}x"),
        *map(of_kernels, kernels["rows"][:2]),
        of_engines("Engine step, 32 x 8192, ms", lambda e: f"{e['step_ms']:.2f}"),
        of_engines("First token of 8192, one chunk, ms", lambda e: f"{e['first_token_ms']:.1f}"),
    ]
    return f"{table(['', *caches], rows)}\n\nKernels: {where_kernels}\nEngines: {where}"


def dotcache_kernels() -> str:
    data, where = _measured("dotcache", "kernels")
    rows = []
    for row in data["rows"]:
        us, (heads, kv_heads, head_size, queries) = row["us"], row["layer"]
        cells = [row["shape"] + " †" * (not row["tuned"]), f"{heads}:{kv_heads} x {head_size}"]
        cells += [queries, f"{us['dotcache_k4v4']:.0f}"]
        for ours, stock in (("k4v4", "bf16"), ("k4v4", "FP8"), ("k8v4", "FP8")):
            time = us.get(stock)  # FlashAttention 3 has no head size 512.
            cells.append(f"{time / us[f'dotcache_{ours}']:.2f}x" if time else "")
        rows.append(cells)
    heading = ["Rows x tokens", "Heads", "Queries a row", "`k4v4`, µs", "Against bf16"]
    return f"{table([*heading, 'Against FP8', '`k8v4` against FP8'], rows)}\n\n{where}"


def scale_refresh() -> str:
    data, where = _measured("scale_refresh", "refresh")
    baseline, ours = data["baseline_ms"], data["ours_ms"]
    row = [f"{data['layers']} layers", f"{baseline:.1f}", f"{ours:.1f}", f"{baseline / ours:.1f}x"]
    heading = ["Median of 31 refreshes", "Three syncs a scale, ms", "Ours, ms", "Speed-up"]
    updates = _measured("scale_refresh", "updates")[0][1:]
    seconds = statistics.median(update["seconds"] for update in updates)
    note = (
        f"With a graph capture, an update of the small `mla` model takes {seconds:.1f} s.\n"
        f"The card has {updates[0]['used_mib']:,} MiB in use after the first, "
        f"and {updates[-1]['used_mib']:,} MiB after {len(updates)}."
    )
    return f"{table(heading, [row])}\n\n{where}\n\n{note}"


def scale_refresh_calls() -> str:
    data, where = _measured("scale_refresh", "calls")
    rows = [
        [f"One of {data['calls']:,} calls, stock", f"{data['stock_us']:.1f} µs"],
        ["The same, ours", f"{data['ours_us']:.1f} µs"],
        [
            f"Applying them all, with {data['captures']} captures",
            f"{data['settle_s'] * 1e3:.0f} ms",
        ],
        ["The first time, as the scales leave 1", f"{data['first_s']:.1f} s"],
        ["A check that finds no change", f"{data['look_ms']:.0f} ms"],
        [f"Of that, summing {data['weights_gib']} GiB of weights", f"{data['checksum_ms']:.0f} ms"],
    ]
    return f"{table(['What', 'Time'], rows)}\n\n{where}"


def build_time() -> str:
    data = load(RESULTS / "tooling.json")
    ours, theirs = data["build"]["ours_s"], data["build"]["repack_s"]
    heading = ["On", "A warm build, s", "`wheel unpack` and `wheel pack`, s", "Speed-up"]
    return table(heading, [[data["machine"], ours, theirs, f"{theirs / ours:.1f}x"]])


def dry_runs() -> str:
    data, states = load(RESULTS / "tooling.json"), ("clean", "merged", "conflicting")
    rows = [
        [
            *(release, *(run["patches"].get(state, 0) for state in states)),
            *(run["breaks"], run["to_review"], run["seconds"]),
        ]
        for release, run in data["dry_runs"].items()
    ]
    heading = ["Release", *map(str.title, states), "Breaks", "To review", "Seconds"]
    return f"{table(heading, rows)}\n\nOn {data['machine']}."


BLOCKS = (
    *(recoverssm_kernels, recoverssm_engine, recoverssm_accuracy),
    *(fish_sharing, fish_kernels, fish_engine, fish_mla_kernels),
    *(dotcache_speed, dotcache_kernels, scale_refresh, scale_refresh_calls, build_time, dry_runs),
)
