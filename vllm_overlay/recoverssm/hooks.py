"""What upstream's code calls. With RecoverSSM off, no kernel of ours is imported.

vLLM's config imports this module, so it imports vLLM's layers only when they are asked for.
"""

from typing import TYPE_CHECKING

from vllm_overlay.common import graph_sizes
from vllm_overlay.recoverssm.config import is_on, select_recoverssm

if TYPE_CHECKING:
    from vllm.config import CacheConfig, VllmConfig
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.models.qwen4_exp.nvidia.ple_layer import Qwen4ExpPLELayer
    from vllm.v1.attention.backends.short_conv_attn import PleShortConvAttentionBackend
    from vllm.v1.worker.gpu.model_states.interface import ModelState

__all__ = ["select_recoverssm"]


def cover_mixed_steps(vllm_config: "VllmConfig") -> None:
    if is_on(vllm_config):
        graph_sizes.cover_mixed_steps(vllm_config)


def stays_out_of_full_graphs(vllm_config: "VllmConfig", max_query_len: int) -> bool:
    """Such a batch needs no fixed count of FlashAttention's splits, whose buffers grow with it."""
    if not is_on(vllm_config):
        return False
    from vllm.v1.attention.backend import max_decode_query_len

    return max_query_len > max_decode_query_len(vllm_config)


def page_has_rings(vllm_config: "VllmConfig") -> bool:
    """Stock's ring decode keeps its rings in the page. RecoverSSM keeps the plain page."""
    return vllm_config.cache_config.use_replayssm and not is_on(vllm_config)


def model_state_class(stock: "type[ModelState]", vllm_config: "VllmConfig") -> "type[ModelState]":
    if not is_on(vllm_config):
        return stock
    from vllm_overlay.recoverssm.model_state import with_slots

    return with_slots(stock)


def gdn_layer_class(vllm_config: "VllmConfig") -> "type[QwenGatedDeltaNetAttention]":
    if vllm_config.cache_config.use_kda_recoverssm:
        from vllm_overlay.recoverssm.gdn_layer import RecoverSSMGatedDeltaNet

        return RecoverSSMGatedDeltaNet
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    return QwenGatedDeltaNetAttention


def ple_layer_class(vllm_config: "VllmConfig") -> "type[Qwen4ExpPLELayer]":
    if vllm_config.cache_config.use_kda_recoverssm:
        from vllm_overlay.recoverssm.ple_layer import RecoverSSMPLELayer

        return RecoverSSMPLELayer
    from vllm.models.qwen4_exp.nvidia.ple_layer import Qwen4ExpPLELayer

    return Qwen4ExpPLELayer


def ple_backend_class(cache_config: "CacheConfig") -> "type[PleShortConvAttentionBackend]":
    """The backend of the layer that `ple_layer_class` picks."""
    if cache_config.use_kda_recoverssm:
        from vllm_overlay.recoverssm.ple_backend import PleRecoverSSMBackend

        return PleRecoverSSMBackend
    from vllm.v1.attention.backends.short_conv_attn import PleShortConvAttentionBackend

    return PleShortConvAttentionBackend
