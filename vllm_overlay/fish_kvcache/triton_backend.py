"""The same fast path beside TRITON_ATTN, for layers whose prefills FlashAttention cannot run.

Each backend keeps the name of the one of upstream's that it stands for, and so its NIXL peers.
"""

from dataclasses import dataclass, replace

from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.composite import create_composite_attention_backend
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)

from vllm_overlay.fish_kvcache.backend import FishKVCacheBackend
from vllm_overlay.fish_kvcache.builder import FishBuilder, FishMetadata
from vllm_overlay.fish_kvcache.images import ImageRouting
from vllm_overlay.fish_kvcache.layer import FishImpl


@dataclass
class FishTritonMetadata(FishMetadata, TritonAttentionMetadata):
    pass


class FishTritonMetadataBuilder(FishBuilder, TritonAttentionMetadataBuilder):
    metadata_class = FishTritonMetadata

    def without_decodes(
        self, stock: TritonAttentionMetadata, num_reqs: int
    ) -> TritonAttentionMetadata:
        return replace(stock, seq_lens=self.prefill_view.seq_lens[:num_reqs])


class FishTritonImpl(FishImpl, TritonAttentionImpl):
    def fused_output_quant_supported(self, quant_key: QuantKey) -> bool:
        return False


class FishTritonBackend(TritonAttentionBackend):
    supported_dtypes = FishKVCacheBackend.supported_dtypes
    supported_kv_cache_dtypes = FishKVCacheBackend.supported_kv_cache_dtypes

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return FishKVCacheBackend.supports_compute_capability(capability)

    @staticmethod
    def get_impl_cls() -> type[FishTritonImpl]:
        return FishTritonImpl

    @staticmethod
    def get_builder_cls() -> type[FishTritonMetadataBuilder]:
        return FishTritonMetadataBuilder


# TRITON_ATTN runs the prefills of a batch that holds an image, and FlashAttention the others.
FishImageBackend = create_composite_attention_backend(
    FishTritonBackend,
    FishKVCacheBackend,
    name="FishImageBackend",
    backend_name="TRITON_FLASH_ATTN",
    module=__name__,
    routing_policy=ImageRouting,
)
