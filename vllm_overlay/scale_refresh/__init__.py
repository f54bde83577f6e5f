"""Keeps the host copies of scales, and all that is built on them, true to the device."""

from vllm_overlay.scale_refresh.receive import finish_receive, prepare_receive, runtime_tensors
from vllm_overlay.scale_refresh.refresh import (
    RefreshReport,
    ScaleChange,
    ScaleError,
    refresh_host_scales,
)

__all__ = [
    "RefreshReport",
    "ScaleChange",
    "ScaleError",
    "finish_receive",
    "prepare_receive",
    "refresh_host_scales",
    "runtime_tensors",
]
