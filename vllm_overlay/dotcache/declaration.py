"""DotCache's flags, and the layers that it takes."""

from typing import Any

from vllm_overlay.common.feature import Feature
from vllm_overlay.dotcache.ops.format import FORMATS

_TYPES = sorted(FORMATS, reverse=True)  # The most exact comes first.


def _dry_start(worker: Any, device: Any) -> None:
    if worker.cache_config.cache_dtype in _TYPES:
        from vllm_overlay.dotcache.calibration.start_up import check_layers

        for layer in check_layers(worker):
            layer.impl.basis(device)  # The profiling run would make it.


FEATURE = Feature(
    "DotCache",
    "attention",
    {name.replace("dotcache_", "DotCache "): ["--kv-cache-dtype", name] for name in _TYPES},
    backends=("DOTCACHE", "DOTCACHE_SHADOW"),
    cache_types=_TYPES,
    options_key="dotcache",
    dry_start=_dry_start,
)
