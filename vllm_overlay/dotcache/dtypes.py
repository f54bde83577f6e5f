"""DotCache's values of --kv-cache-dtype. vLLM's cache config imports this while it loads."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from vllm.v1.kv_cache_interface import KVQuantMode

from vllm_overlay.dotcache.ops.format import FORMATS

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class _Handler:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return FORMATS[self.name].storage

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def register_dtypes(register: Callable[[str], Callable[[type], type]]) -> None:
    for name in FORMATS:
        register(name)(type("DotCacheHandler", (_Handler,), {"name": name}))


def is_on(vllm_config: "VllmConfig") -> bool:
    # Upstream's tests pass stand-ins that lack fields.
    return getattr(getattr(vllm_config, "cache_config", None), "cache_dtype", None) in FORMATS
