"""What upstream calls. No kernel of ours is imported here."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from vllm_overlay.fish_kvcache.mla import refusals
from vllm_overlay.fish_kvcache.selection import choose_backend, is_on, refuse_if_required

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.models.mimo_v2 import MiMoV2Attention

__all__ = ["choose_backend", "configuring_model", "stock_names"]


def stock_names(backends: str, cache_dtype: str) -> str:
    """Backends' names, sorted and joined by commas, as an engine without FISH_KVCACHE has them."""
    if "FISH_KVCACHE" not in backends:
        return backends
    if cache_dtype.startswith("fp8"):  # FLASH_ATTN_MLA takes no FP8 cache.
        backends = backends.replace("FISH_KVCACHE_MLA", "FLASHMLA")
    return ",".join(sorted(set(backends.replace("FISH_KVCACHE", "FLASH_ATTN").split(","))))


@contextmanager
def configuring_model(vllm_config: "VllmConfig") -> Iterator[None]:
    """Show FISH_KVCACHE as FLASH_ATTN while a model makes its own changes to the config."""
    fish, flash = AttentionBackendEnum.FISH_KVCACHE, AttentionBackendEnum.FLASH_ATTN
    attention = vllm_config.attention_config
    named = attention.backend is fish
    kinds = [kind for kind, backend in attention.backend_per_kind.items() if backend is fish]
    attention.backend_per_kind.update(dict.fromkeys(kinds, flash))
    if named:
        attention.backend = flash
    try:
        yield
    finally:
        attention.backend_per_kind.update(dict.fromkeys(kinds, fish))
        if named and attention.backend is flash:
            attention.backend = fish
    if attention.backend is fish and is_on(vllm_config):
        refusals.check_model(vllm_config)


def for_unequal_sizes(
    named: AttentionBackendEnum | None, attention: "MiMoV2Attention"
) -> AttentionBackendEnum | None:
    """The form of FISH_KVCACHE for a model that picks its own backend for such values."""
    if named is not AttentionBackendEnum.FISH_KVCACHE:
        return named
    stock = AttentionBackendEnum.FLASH_ATTN_DIFFKV.get_class()
    has_sinks = attention.attention_sink_bias is not None
    if not stock.is_supported_on_current_device(
        attention.head_dim, attention.v_head_dim, has_sinks
    ):
        refuse_if_required("values of another size than keys need FlashAttention 3 or 4")
        return named  # The model warns, and picks another.
    if (name := "FISH_KVCACHE_DIFFKV") not in AttentionBackendEnum.__members__:
        register_backend(name, f"{__package__}.unequal_backend.FishDiffKVBackend")
    return AttentionBackendEnum[name]
