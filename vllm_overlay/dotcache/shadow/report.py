"""Shadow mode's report, from the text of /metrics."""

import re
import statistics
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from vllm_overlay.dotcache.shadow.figures import FIGURES, PREFIX

# A layer is worth keeping exact if its RMS error is this many times the median layer's.
OUTLIER = 2.0


def shadow_report(metrics_text: str) -> str:
    """With several engines behind one server, each figure is the largest among them."""
    layers: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(FIGURES, 0.0))
    cache: dict[str, str] = {}
    for family in text_string_to_metric_families(metrics_text):
        if family.name == "vllm:cache_config_info" and family.samples:
            cache = family.samples[0].labels
        for sample in family.samples if family.name.startswith(PREFIX) else ():
            figures, name = layers[sample.labels["layer"]], sample.name.removeprefix(PREFIX)
            figures[name] = max(sample.value, figures[name])
    measured = {name: figures for name, figures in layers.items() if figures["rms_relative_error"]}
    if not measured:
        raise ValueError(
            "The metrics hold no shadow measurements. Start the server with --additional-config "
            """'{"dotcache": {"shadow": true}}', and send it requests first."""
        )

    width = max(map(len, measured))
    lines = [
        f"{'layer':{width}}  max abs  max rel  rms rel  MiB now  MiB peak  encode µs  decode µs"
    ]
    for name in sorted(measured, key=_index):
        f = measured[name]
        errors = (f[f"{kind}_error"] for kind in ("max_absolute", "max_relative", "rms_relative"))
        times = (f[f"{part}_seconds"] * 1e6 for part in ("encode", "decode"))
        cells = [f"{name:{width}}", *(f"{error:9.4f}" for error in errors)]
        cells += [f"{f['resident_bytes'] / 2**20:9.1f}{f['peak_resident_bytes'] / 2**20:10.1f}"]
        lines.append("".join([*cells, *(f"{time:11.1f}" for time in times)]))
    return "\n".join([*lines, "", *_advice(measured, cache)])


def _advice(measured: dict[str, dict[str, float]], cache: dict[str, str]) -> list[str]:
    """A flag, if there is one, is the last line. It also names the layers that are exact now."""
    kept = re.findall(r"\w+", cache.get("kv_cache_dtype_skip_layers", ""))
    lines = [f"Already exact, and so not measured: {', '.join(_in_order(kept))}."] if kept else []
    compare = (
        f"vllm-graft compare MODEL --kv-cache-dtype {cache.get('cache_dtype', 'dotcache_k4v4')}"
    )
    if kept:
        compare += f" {_skipping(kept)}"
    lines += [
        "A layer's error does not say how far the answers move. To decide, measure that and the "
        "speed:",
        f"  {compare}",
    ]
    limit = OUTLIER * statistics.median(f["rms_relative_error"] for f in measured.values())
    worst = [str(_index(name)) for name, f in measured.items() if f["rms_relative_error"] > limit]
    if not worst:
        verdict = f"keep {'no more' if kept else 'none'} exact"
        return [*lines, f"No layer's RMS error is above {OUTLIER:g}x the median: {verdict}."]
    advice = f"Keep exact the layers whose RMS error is above {OUTLIER:g}x the median:"
    return [*lines, advice, _skipping([*kept, *worst])]


def _skipping(layers: list[str]) -> str:
    return f"--kv-cache-dtype-skip-layers {' '.join(_in_order(layers))}"


def _in_order(layers: list[str]) -> list[str]:
    """Numbers, then words such as sliding_window."""
    return sorted(set(layers), key=lambda layer: (len(layer), layer))


def _index(layer_name: str) -> int:
    numbers = re.findall(r"(?:^|\.)(\d+)(?=\.|$)", layer_name)
    return int(numbers[0]) if numbers else -1
