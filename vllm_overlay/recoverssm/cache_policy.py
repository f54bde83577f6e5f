"""RecoverSSM asks for its own cache manager."""

from typing import TYPE_CHECKING

from vllm_overlay.recoverssm.config import is_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_overlay.common.cache_manager import SkippingCacheManager


def policy(vllm_config: "VllmConfig") -> "type[SkippingCacheManager] | None":
    if not is_on(vllm_config):
        return None
    from vllm_overlay.recoverssm.cache_manager import RecurrentCacheManager

    return RecurrentCacheManager
