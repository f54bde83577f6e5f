"""DotCache's values of --kv-cache-dtype. vLLM's cache config imports this while it loads."""

from collections.abc import Callable

import torch
from vllm.v1.kv_cache_interface import KVQuantMode

from vllm_overlay.dotcache.ops.format import KEY_BITS

# A cache spec does not carry its type's name, so the type of its bytes tells the key's bits.
STORAGE = {4: torch.uint8, 8: torch.int8}


class _Handler:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return STORAGE[KEY_BITS[self.name]]

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def register_dtypes(register: Callable[[str], Callable[[type], type]]) -> None:
    for name in KEY_BITS:
        register(name)(type("DotCacheHandler", (_Handler,), {"name": name}))


def is_ours(cache_config: object) -> bool:
    return getattr(cache_config, "cache_dtype", None) in KEY_BITS
