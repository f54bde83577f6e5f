"""What upstream's loaders, worker and engine call."""

from vllm_overlay.scale_refresh.engine import (
    before_resume,
    check_serving,
    refuse_requests,
    settles_scales,
)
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
    "before_resume",
    "check_ready",
    "check_serving",
    "finish_outside_write",
    "overwrites_weights",
    "refresh",
    "refresh_host_scales",
    "refuse_requests",
    "settles_scales",
    "watch",
]
