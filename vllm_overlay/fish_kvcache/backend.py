"""FlashAttention's backend, builder and layer code, with decode rows taken by our kernel."""

from dataclasses import dataclass, replace

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionLayer,
    AttentionType,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

from vllm_overlay.common.split_kv.plan import Plan
from vllm_overlay.fish_kvcache.fallbacks import Reason
from vllm_overlay.fish_kvcache.images import graph_support
from vllm_overlay.fish_kvcache.layer import FastPath, attend_decodes
from vllm_overlay.fish_kvcache.routing import Router, Step

logger = init_logger(f"vllm.{__name__}")

# A wider step fills the GPU without splits, whose buffers take 32 times its output in float32.
_MOST_SPLIT_TOKENS = 512


@dataclass
class FishKVCacheMetadata(FlashAttentionMetadata):
    route: Plan | Reason = Reason.PREFILL
    step: Step | None = None
    prefills: FlashAttentionMetadata | None = None  # The rows that the plans leave.


class FishKVCacheMetadataBuilder(FlashAttentionMetadataBuilder):
    supports_update_block_table = False  # A plan depends on its table.

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        stock = super().get_cudagraph_support(vllm_config, kv_cache_spec)
        return graph_support(stock, vllm_config, kv_cache_spec)

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int | None:
        support = cls.get_cudagraph_support(vllm_config, kv_cache_spec)
        bounded = support == AttentionCGSupport.UNIFORM_BATCH
        return max_decode_query_len(vllm_config) if bounded else None

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.router = Router(kv_cache_spec, self.num_heads_q, layer_names, vllm_config, device)
        self._most_splits: int = self.max_num_splits
        # FlashAttention then schedules its rows in each layer, and the host need not know them.
        self.aot_schedule: bool = self.aot_schedule and self.router.reason is not None

    @property
    def captures_any_batch(self) -> bool:
        return self.router.reason is None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FishKVCacheMetadata:
        batch = common_attn_metadata
        splits = (
            batch.num_actual_tokens <= _MOST_SPLIT_TOKENS or self.router.reason is Reason.DISABLED
        )
        self.max_num_splits = self._most_splits if splits else min(self._most_splits, 1)
        stock = super().build(common_prefix_len, batch, fast_build)
        step, prefills = self.router.route(batch), None
        if step.plans and step.has_prefill:
            starts = self.router.prefill_rows.query_start_loc[: batch.num_reqs + 1]
            prefills = replace(stock, query_start_loc=starts)
        return FishKVCacheMetadata(**vars(stock), route=step.route, step=step, prefills=prefills)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> FlashAttentionMetadata:
        with self.router.capturing():
            return super().build_for_cudagraph_capture(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: FishKVCacheMetadata) -> None:
        assert metadata.step is not None
        super().update_draft_decode_metadata(metadata)
        metadata.step.repeat()


class FishKVCacheImpl(FlashAttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: AttentionType = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        super().__init__(
            num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, kv_cache_dtype,
            logits_soft_cap, attn_type, kv_sharing_target_layer_name, sinks,
        )  # fmt: skip
        self.fast_path = FastPath(self)
        self.reason = self.fast_path.reason

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: FishKVCacheMetadata,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        plan = self.fast_path.plan_in(attn_metadata) if output_scale is None else None
        rest = attn_metadata if plan is None else attn_metadata.prefills
        if plan is None or rest is not None:
            super().forward(
                layer, query, key, value, kv_cache, rest, output, output_scale, output_block_scale
            )
        if plan is not None:
            attend_decodes(self, layer, query, kv_cache, attn_metadata.block_table, plan, output)
        return output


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
