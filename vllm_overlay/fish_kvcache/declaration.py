"""Fish kvcache's flags, and the layers that it takes."""

from typing import Any

from vllm_overlay.common.feature import Feature, Measured


def _takes(layer: Any, builder: Any) -> bool | str:
    from vllm_overlay.fish_kvcache.builder import FishBuilder
    from vllm_overlay.fish_kvcache.layer import FishImpl
    from vllm_overlay.fish_kvcache.mla.backend import FishMLAImpl

    impls = layer.impl.get_impl_variants() if hasattr(layer, "impl") else []
    if any(isinstance(impl, FishMLAImpl) for impl in impls):
        return True
    ours = [each for each in (*impls, builder) if isinstance(each, FishImpl | FishBuilder)]
    return bool(ours) and next((each.reason.value for each in ours if each.reason), True)


FEATURE = Feature(
    "Fish kvcache",
    "attention",
    {"Fish kvcache": ["--attention-backend", "FISH_KVCACHE"]},
    backends=(
        "FISH_KVCACHE",
        *(f"FISH_KVCACHE_{form}" for form in ("IMAGES", "TRITON", "DIFFKV", "MLA")),
    ),
    measured=(
        Measured(("H100", "H200"), ("FLASH_ATTN",), ("fp8", "fp8_e4m3"), max_query_rows=8),
        Measured(("H200",), ("FLASH_ATTN_MLA",), ("bfloat16",), max_query_rows=16),
    ),
    takes=_takes,
)
