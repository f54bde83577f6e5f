"""What upstream's loaders and worker call. The engine's hooks are in `common.weights`."""

from vllm_overlay.scale_refresh.loaders import after_load
from vllm_overlay.scale_refresh.parameters import apply_scale_parameters
from vllm_overlay.scale_refresh.worker import (
    check_ready,
    finish_outside_write,
    overwrites_weights,
    refresh,
    watch,
)

__all__ = [
    "after_load",
    "apply_scale_parameters",
    "check_ready",
    "finish_outside_write",
    "overwrites_weights",
    "refresh",
    "watch",
]
