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
    card, result = newest(name, section)
    versions = result["versions"]
    torch, triton = (versions[package].split("+")[0] for package in ("torch", "triton"))
    return result["data"], f"{card.split()[1]}, {versions['vllm']}, torch {torch}, Triton {triton}."


def requests_a_gib(engines: dict[str, dict[str, float]]) -> tuple[float, float]:
    """Ours pays for the most records that its cache may have."""
    stock, ours = (engines[n]["requests"] / engines[n]["cache_gib"] for n in ("stock", "ours"))
    return stock, ours / (1 + BUDGET)


def times(ratios: Iterable[float]) -> str:
    """One ratio, or the range of several."""
    least, *others = sorted(ratios)
    return " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (least, *others[-1:])))


def by_kind(ratios: Iterable[tuple[str, Sequence[float]]], columns: Sequence[str]) -> str:
    """A table of each kind of shape's ranges."""
    kinds: dict[str, list[Sequence[float]]] = {}
    for kind, row in ratios:
        kinds.setdefault(kind, []).append(row)
    lines = (
        [f"{len(rows)} {kind}", *map(times, zip(*rows, strict=True))]
        for kind, rows in kinds.items()
    )
    return table(["Shapes", *columns], lines)


def _by_dtype(ratios: Iterable[tuple[tuple[object, ...], str, float]], *heading: str) -> str:
    """A table of ranges, from each ratio's first cells and its dtype."""
    lines: dict[tuple[object, ...], dict[str, list[float]]] = {}
    for cells, dtype, ratio in ratios:
        lines.setdefault(cells, {"bf16": [], "fp8": []})[dtype].append(ratio)
    rows = ([*cells, *map(times, columns.values())] for cells, columns in lines.items())
    return table([*heading, "bf16", "FP8"], rows)


def recoverssm_kernels() -> str:
    data, where = _measured("recoverssm", "kernels")
    return f"Ours is {times(r['stock_us'] / r['ours_us'] for r in data['rows'])} as fast. {where}"


def recoverssm_engine() -> str:
    data, where = _measured("recoverssm", "engine")
    on, off = (requests_a_gib(data[key]) for key in ("prefix_cache", "no_prefix_cache"))
    counts = "{:.2f} → {:.2f} with prefix caching, and {:.2f} → {:.2f} without.".format(*on, *off)
    return f"{counts} {where}"


def recoverssm_accuracy() -> str:
    data, where = _measured("recoverssm", "accuracy")
    gaps = (f"{r['stock']['mean']:.4f} → {r['ours']['mean']:.4f} on {r['model']}" for r in data)
    return f"{', and '.join(gaps)}. {where}"


def fish_sharing() -> str:
    rows, where = _measured("fish_kvcache", "sharing")
    ratios = []
    for row in rows:
        name = "Others †" if row["kind"] == "unseen" else row["shape"]
        ratios.append(((name,), row["dtype"], row["stock_us"] / row["ours_us"]))
    return f"{_by_dtype(ratios, 'Requests, shared + own tokens')}\n\n{where}"


def fish_kernels() -> str:
    data, where = _measured("fish_kvcache", "kernels")
    by_dtype = {d: [row for row in data["rows"] if row["dtype"] == d] for d in ("bf16", "fp8")}
    rows = []
    labels = {"short": "short and mid", "unseen": "further"}
    for kind in dict.fromkeys(row["kind"] for row in data["rows"]):
        label = labels.get(kind, kind)
        count = sum(row["kind"] == kind for row in by_dtype["bf16"])
        means = (f"{data['geometric_means'][f'{dtype} {kind}']:.2f}x" for dtype in by_dtype)
        rows.append([f"{count} {label} shapes", *means])
    worst, rates = [], []
    for group in by_dtype.values():
        ratio, shape = min((row["stock_us"] / row["ours_us"], row["shape"]) for row in group)
        worst.append(f"{ratio:.2f}x ({shape})")
        rate, shape = min((r["mb"] / r["ours_us"], r["shape"]) for r in group if r["mb"] > 250)
        rates.append(f"{rate / data['copy_tb_s']:.0%} ({shape})")
    rows.append([f"The worst of all {len(by_dtype['bf16'])}", *worst])
    rows.append([f"Least share of the {data['copy_tb_s']} TB/s copy rate, over 250 MB", *rates])
    return f"{table(['Geometric mean of', 'bf16', 'FP8'], rows)}\n\n{where}"


def fish_engine() -> str:
    rows, where = _measured("fish_kvcache", "engine")
    return f"It serves {times(row['ours'] / row['stock'] for row in rows)} FA3's tokens. {where}"


def fish_mla_kernels() -> str:
    data, where = _measured("fish_mla", "kernels")
    ratios = []
    for row in data:
        key = row["shape"], row["heads"] * row["queries"]
        key = key if "groups" in row["shape"] else ("Nothing shared", "any")
        ratios.append((key, row["dtype"], min(row["stock_us"].values()) / row["ours_us"]))
    return f"{_by_dtype(ratios, 'Requests, tokens', 'Query rows')}\n\n{where}"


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
        cells = (f"{row['us'][name]:.0f}" for name, _ in caches.values())
        return [f"Decode kernel, {row['shape']}, µs", *cells]

    dense = engines["auto"]["tokens_a_gib"]
    rows = [
        of_engines("Tokens that fit, against bf16", lambda e: f"{e['tokens_a_gib'] / dense:.2f}x"),
        of_kernels(kernels["rows"][0]),
        of_engines("Engine step, 32 x 8192, ms", lambda e: f"{e['step_ms']:.2f}"),
        of_engines("First token of 8192, one chunk, ms", lambda e: f"{e['first_token_ms']:.1f}"),
    ]
    return f"{table(['', *caches], rows)}\n\nKernels: {where_kernels}\nEngines: {where}"


def dotcache_kernels() -> str:
    def kind(row: dict[str, Any]) -> str:
        if "groups" in row["shape"]:
            return "with shared prefixes"
        if "ragged" in row["shape"] or " and " in row["shape"]:
            return "ragged or skewed"
        return "uniform" + " †" * (not row["tuned"])

    data, where = _measured("dotcache", "kernels")
    ratios = (
        (kind(row), [row["us"]["FP8"] / row["us"][f"dotcache_{name}"] for name in ("k4v4", "k8v4")])
        for row in data["rows"]
        if row["us"].get("FP8")  # FlashAttention has no head size 512 here.
    )
    return f"{by_kind(ratios, ['`k4v4`', '`k8v4`'])}\n\n{where}"


def scale_refresh() -> str:
    data, where = _measured("scale_refresh", "refresh")
    updates = _measured("scale_refresh", "updates")[0][1:]
    seconds = statistics.median(update["seconds"] for update in updates)
    growth = updates[-1]["used_mib"] - updates[0]["used_mib"]
    return (
        f"A refresh of {data['layers']} layers takes {data['baseline_ms']:.1f} → "
        f"{data['ours_ms']:.1f} ms. With a graph capture, an update of the small `mla` model takes "
        f"{seconds:.1f} s, and {len(updates)} add {growth:,} MiB. {where}"
    )


def scale_refresh_calls() -> str:
    data, where = _measured("scale_refresh", "calls")
    return (
        f"A call takes {data['stock_us']:.1f} → {data['ours_us']:.1f} µs. Applying "
        f"{data['calls']:,} takes {data['settle_s'] * 1e3:.0f} ms, of which the checksum of "
        f"{data['weights_gib']} GiB is {data['checksum_ms']:.0f}. When the scales first leave 1, "
        f"FA4 compiles other kernels, and it takes {data['first_s']:.1f} s. {where}"
    )


def tooling() -> str:
    data = load(RESULTS / "tooling.json")
    build, runs = data["build"], data["dry_runs"].values()
    return (
        f"On {data['machine']}, a warm build takes {build['ours_s']} s, against "
        f"{build['repack_s']} for `wheel unpack` and `wheel pack`. A dry run of a rebase takes up "
        f"to {max(run['seconds'] for run in runs)} s."
    )


BLOCKS = (
    *(recoverssm_kernels, recoverssm_engine, recoverssm_accuracy),
    *(fish_sharing, fish_kernels, fish_engine, fish_mla_kernels),
    *(dotcache_speed, dotcache_kernels, scale_refresh, scale_refresh_calls, tooling),
)
