"""DotCache asks for the cache manager that spares the host, which its short steps wait for."""

from typing import TYPE_CHECKING

from vllm_overlay.common.cache_manager import SkippingCacheManager
from vllm_overlay.dotcache.dtypes import is_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def policy(vllm_config: "VllmConfig") -> type[SkippingCacheManager] | None:
    return SkippingCacheManager if is_on(vllm_config) else None
