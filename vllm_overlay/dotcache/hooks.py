"""What DotCache's patches call. With DotCache off, no kernel of ours is imported.

vLLM's cache config imports this while it loads, so each hook imports what it needs when it runs.
"""

from typing import TYPE_CHECKING

from vllm_overlay.dotcache.dtypes import is_on, register_dtypes
from vllm_overlay.dotcache.ops.format import FORMATS

if TYPE_CHECKING:
    from vllm.config import CacheConfig, VllmConfig
    from vllm.v1.attention.backend import AttentionBackend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig
    from vllm.v1.worker.gpu_worker import Worker


__all__ = ["register_dtypes"]


def keep_exact(vllm_config: "VllmConfig", cache_dtype: str) -> None:
    if cache_dtype in FORMATS:
        from vllm_overlay.dotcache.unquantized import layers

        layers.keep_exact(vllm_config)


def drafter_is_exact(vllm_config: "VllmConfig") -> bool:
    if not is_on(vllm_config):
        return False
    from vllm_overlay.dotcache.unquantized import layers

    return layers.drafter_is_exact(vllm_config)


def fit_exact_pages(vllm_config: "VllmConfig", layers: "dict[str, KVCacheLayerConfig]") -> None:
    if is_on(vllm_config):
        from vllm_overlay.dotcache.unquantized import pages

        layers.update(pages.fitted(vllm_config, layers))


def chunks_cache_config(cache_config: "CacheConfig | None", name: str) -> "CacheConfig | None":
    """What a layer with chunked attention is to take for the engine's cache config."""
    if cache_config is None or layer_cache_dtype(cache_config, name) not in FORMATS:
        return cache_config
    from vllm_overlay.dotcache.unquantized import layers

    return layers.for_chunks(cache_config)


def layer_cache_dtype(cache_config: "CacheConfig", layer_name: str) -> str:
    """The cache type of a layer that chooses its backend itself."""
    if cache_config.cache_dtype in FORMATS and cache_config.kv_cache_dtype_skip_layers:
        from vllm.model_executor.models.utils import extract_layer_index

        if str(extract_layer_index(layer_name)) in cache_config.kv_cache_dtype_skip_layers:
            return "auto"
    return cache_config.cache_dtype


def choose_backend(
    named: "AttentionBackendEnum | None",
    vllm_config: "VllmConfig",
    layer: "AttentionSelectorConfig",
) -> "AttentionBackendEnum | None":
    from vllm_overlay.dotcache import config

    return config.choose_backend(named, vllm_config, layer)


def ours_first(backends: "list[type[AttentionBackend]]") -> "list[type[AttentionBackend]]":
    """Put DotCache first: vLLM asks the first backend for a token's size in the cache type."""
    return sorted(backends, key=lambda backend: "DOTCACHE" not in backend.get_name())


def exact_cache_dtype(cache_dtype: str, spec: "AttentionSpec") -> str:
    """The type of the layers that another backend serves, given the engine's."""
    if cache_dtype not in FORMATS:
        return cache_dtype
    return "fp8" if spec.dtype.itemsize == 1 else "auto"


def make_room_for_tails(worker: "Worker") -> None:
    """Take the exact tails' memory from what profiling has left for the cache."""
    if is_on(worker.vllm_config):
        from vllm_overlay.dotcache import tails

        size = tails.bytes_within(worker, worker.available_kv_cache_memory_bytes)
        worker.available_kv_cache_memory_bytes -= size
        worker.total_consumed += size


def calibrate_keys(worker: "Worker") -> None:
    """Set the key statistics before any request's page is written. They then follow the weights."""
    if is_on(worker.vllm_config):
        from vllm_overlay.dotcache.calibration.start_up import set_up

        set_up(worker)


def handshake_factors(vllm_config: "VllmConfig") -> dict[str, str]:
    """What NIXL peers compare, so that those with other statistics or layouts refuse each other."""
    from vllm_overlay.dotcache.config import page_format

    if not is_on(vllm_config):
        return {}
    return {"dotcache": page_format(vllm_config)}  # NIXL without a file was refused.


def overrides_backend(backend: "type[AttentionBackend]", cache_dtype: str) -> bool:
    """Whether a model has picked it for a coded layer, only as values and keys differ in size."""
    picks = ("FlashAttentionDiffKVBackend", "TritonAttentionDiffKVBackend", "FishDiffKVBackend")
    return cache_dtype in FORMATS and backend.__name__ in picks
