"""What upstream's loaders and worker call. The engine's hooks are in `common.weights`."""

from vllm_overlay.scale_refresh.parameters import apply_scale_parameters
from vllm_overlay.scale_refresh.refresh import refresh_host_scales
from vllm_overlay.scale_refresh.worker import (
    check_ready,
    finish_outside_write,
    overwrites_weights,
    refresh,
    watch,
)

__all__ = [
    "apply_scale_parameters",
    "check_ready",
    "finish_outside_write",
    "overwrites_weights",
    "refresh",
    "refresh_host_scales",
    "watch",
]
