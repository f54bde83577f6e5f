"""FlashAttention's backend, builder and layer code, with the decodes taken by our kernel."""

from dataclasses import dataclass, replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from vllm_overlay.fish_kvcache.builder import FishBuilder, FishMetadata
from vllm_overlay.fish_kvcache.layer import FishImpl


@dataclass
class FishKVCacheMetadata(FishMetadata, FlashAttentionMetadata):
    pass


class FishKVCacheMetadataBuilder(FishBuilder, FlashAttentionMetadataBuilder):
    metadata_class = FishKVCacheMetadata

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int | None:
        support = cls.get_cudagraph_support(vllm_config, kv_cache_spec)
        bounded = support == AttentionCGSupport.UNIFORM_BATCH
        return max_decode_query_len(vllm_config) if bounded else None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # FlashAttention then schedules its rows in each layer, and the host need not know them.
        self.aot_schedule: bool = self.aot_schedule and self.reason is not None

    def without_decodes(self, stock: FlashAttentionMetadata, num_reqs: int) -> Any:
        return replace(stock, query_start_loc=self.prefill_view.query_start_loc[: num_reqs + 1])

    def update_draft_decode_metadata(self, metadata: FishKVCacheMetadata) -> None:
        FlashAttentionMetadataBuilder.update_draft_decode_metadata(self, metadata)
        super().update_draft_decode_metadata(metadata)


class FishKVCacheImpl(FishImpl, FlashAttentionImpl):
    pass


class FishKVCacheBackend(FlashAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "FISH_KVCACHE"

    @staticmethod
    def get_impl_cls() -> type[FishKVCacheImpl]:
        return FishKVCacheImpl

    @staticmethod
    def get_builder_cls() -> type[FishKVCacheMetadataBuilder]:
        return FishKVCacheMetadataBuilder
