"""Fish kvcache's flags, and the layers that it takes."""

from typing import Any

from vllm_overlay.common.feature import Feature, Measured


def _takes(layer: Any, builder: Any) -> bool | str:
    impls = layer.impl.get_impl_variants() if hasattr(layer, "impl") else []
    paths = [impl.fast_path for impl in impls if hasattr(impl, "fast_path")]
    parts = filter(None, [*paths, getattr(builder, "router", None)])
    return bool(paths) and next((part.reason.value for part in parts if part.reason), True)


FEATURE = Feature(
    "Fish kvcache",
    "attention",
    {"Fish kvcache": ["--attention-backend", "FISH_KVCACHE"]},
    backends=("FISH_KVCACHE", "FISH_KVCACHE_IMAGES", "FISH_KVCACHE_TRITON"),
    measured=Measured(("H100", "H200"), ("FLASH_ATTN",), cache_types=("fp8", "fp8_e4m3")),
    takes=_takes,
)
