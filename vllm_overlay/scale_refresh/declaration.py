"""The layers that scale refresh takes. It has no flag."""

from vllm_overlay.common.feature import Feature
from vllm_overlay.scale_refresh.survey import has_static_scales

FEATURE = Feature(
    "Scale refresh",
    "attention",
    takes=lambda layer, _: has_static_scales(str(getattr(layer, "kv_cache_dtype", ""))),
)
