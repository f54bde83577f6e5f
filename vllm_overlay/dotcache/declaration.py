"""DotCache's flags, and the layers that it takes."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from vllm_overlay.common.feature import Feature, Remedy
from vllm_overlay.dotcache.ops.format import FORMATS

_TYPES = sorted(FORMATS, reverse=True)  # The most exact comes first.
# A dry run reads only the digest of a calibration file, so any file stands in for one.
_SHOWN, _STAND_IN = {"calibration": "model.dotcache"}, {"calibration": __file__}
_REMEDIES = (
    Remedy(
        "a calibration file, the same",
        "Engines that exchange blocks need one calibration file, which its line names.",
        _SHOWN,
        _STAND_IN,
    ),
    Remedy(
        "a pin of its calibration file",
        "Put the file's sha256sum in place of SHA256, and use a store with no older pages.",
        _SHOWN | {"calibration_sha256": "SHA256"},
        _STAND_IN | {"calibration_sha256": sha256(Path(__file__).read_bytes()).hexdigest()},
    ),
)


def _dry_start(worker: Any, device: Any) -> None:
    if worker.cache_config.cache_dtype in _TYPES:
        from vllm_overlay.dotcache.calibration.start_up import check_layers

        for layer in check_layers(worker):
            layer.impl.basis(device)  # The profiling run would make it.


def _tail_bytes(worker: Any, room: int) -> int:
    if worker.cache_config.cache_dtype not in _TYPES:
        return 0
    from vllm_overlay.dotcache import tails

    return tails.bytes_within(worker, room)


FEATURE = Feature(
    "DotCache",
    "attention",
    {name.replace("dotcache_", "DotCache "): ["--kv-cache-dtype", name] for name in _TYPES},
    backends=("DOTCACHE", "DOTCACHE_SHADOW"),
    cache_types=_TYPES,
    options_key="dotcache",
    remedies=_REMEDIES,
    dry_start=_dry_start,
    beside_cache=_tail_bytes,
)
