"""What DotCache's patches call. With DotCache off, no kernel of ours is imported.

vLLM's cache config imports this while it loads, so each hook imports what it needs when it runs.
"""

import hashlib
from typing import TYPE_CHECKING

from vllm_overlay.dotcache.dtypes import register_dtypes
from vllm_overlay.dotcache.ops.format import KEY_BITS

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import AttentionBackend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig
    from vllm.v1.worker.gpu_worker import Worker

__all__ = [
    "choose_backend",
    "exact_cache_dtype",
    "fix_statistics",
    "handshake_factors",
    "ours_first",
    "register_dtypes",
]


def choose_backend(
    named: "AttentionBackendEnum | None",
    vllm_config: "VllmConfig",
    layer: "AttentionSelectorConfig",
) -> "AttentionBackendEnum | None":
    from vllm_overlay.dotcache import config

    return config.choose_backend(named, vllm_config, layer)


def ours_first(backends: "list[type[AttentionBackend]]") -> "list[type[AttentionBackend]]":
    """vLLM asks the first backend how large a token is in the cache type, and only ours knows."""
    return sorted(backends, key=lambda backend: "DOTCACHE" not in backend.get_name())


def exact_cache_dtype(cache_dtype: str) -> str:
    """The type of the layers that another backend serves, given the engine's."""
    return "auto" if cache_dtype in KEY_BITS else cache_dtype


def fix_statistics(worker: "Worker") -> None:
    """Before any request's page is written. From then on they follow the weights."""
    from vllm_overlay.dotcache.config import is_on

    # Upstream's tests warm up workers that have no cache config.
    if hasattr(worker.vllm_config, "cache_config") and is_on(worker.vllm_config):
        from vllm_overlay.dotcache.start_up import set_up

        set_up(worker)


def handshake_factors(vllm_config: "VllmConfig") -> dict[str, str]:
    """Peers whose pages differ in statistics or in layout must refuse each other."""
    from vllm_overlay.dotcache.config import Options, is_on

    if not is_on(vllm_config):
        return {}
    options = Options.of(vllm_config)
    assert options.calibration is not None  # A connector without one was refused.
    digest = hashlib.sha256(options.calibration.read_bytes()).hexdigest()
    return {"dotcache": f"{digest} shadow={options.shadow}"}
