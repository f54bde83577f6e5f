"""The classes that upstream's models pick. With RecoverSSM off, no kernel of ours is imported."""

from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.attention.backends.short_conv_attn import PleShortConvAttentionBackend


def gdn_layer_class(vllm_config: VllmConfig) -> type[QwenGatedDeltaNetAttention]:
    if not vllm_config.cache_config.use_kda_recoverssm:
        return QwenGatedDeltaNetAttention
    from vllm_overlay.recoverssm.gdn_layer import RecoverSSMGatedDeltaNet

    return RecoverSSMGatedDeltaNet


def ple_backend_class(cache_config: CacheConfig) -> type[PleShortConvAttentionBackend]:
    if not cache_config.use_kda_recoverssm:
        return PleShortConvAttentionBackend
    from vllm_overlay.recoverssm.ple_backend import PleRecoverSSMBackend

    return PleRecoverSSMBackend
