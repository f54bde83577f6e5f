"""The event "the weights were replaced": features listen on each worker, and the engine tells them.

`listen`, `check_with` and `set_page_format` are for features. The others are upstream's hooks.
"""

from vllm_overlay.common.errors import WeightsError
from vllm_overlay.common.weights.contents import check_with, listen
from vllm_overlay.common.weights.engine import (
    before_cache_reset,
    before_resume,
    check_serving,
    guard_steps,
    salt_request,
    sync_dp_ranks,
    watches_rpcs,
)
from vllm_overlay.common.weights.worker import after_wake_up, before_sleep, set_page_format

__all__ = [
    "WeightsError",
    "after_wake_up",
    "before_cache_reset",
    "before_resume",
    "before_sleep",
    "check_serving",
    "check_with",
    "guard_steps",
    "listen",
    "salt_request",
    "set_page_format",
    "sync_dp_ranks",
    "watches_rpcs",
]
