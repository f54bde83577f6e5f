"""FlashAttention's backend, builder and layer code, with decode batches taken by our kernel."""

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.platforms import current_platform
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

from vllm_overlay.common.split_kv.plan import Plan, shared_scratch
from vllm_overlay.common.split_kv.schedule import Geometry
from vllm_overlay.fish_kvcache.counters import process_tally
from vllm_overlay.fish_kvcache.fallbacks import Reason, layer_reason
from vllm_overlay.fish_kvcache.ops.decode import Fp8Scales, attend
from vllm_overlay.fish_kvcache.ops.tuning import make_planner
from vllm_overlay.fish_kvcache.selection import refuse_if_required

logger = init_logger(f"vllm.{__name__}")


@dataclass
class FishKVCacheMetadata(FlashAttentionMetadata):
    route: Plan | Reason = Reason.PREFILL


class FishKVCacheMetadataBuilder(FlashAttentionMetadataBuilder):
    # A graph holds one kernel, so a decode graph must never replay a batch with a prefill.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int | None:
        return max_decode_query_len(vllm_config)

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # The group shares its metadata, so one layer that falls back takes the others along.
        layers = vllm_config.compilation_config.static_forward_context
        reasons = [layers[name].impl.reason for name in layer_names if name in layers]
        self._reason = next(filter(None, reasons), None)
        self._tally = process_tally()
        # Settings follow the widest decode and not each batch, so capture and replay agree.
        self._queries = max_decode_query_len(vllm_config)
        if self._reason is None:
            geometry = Geometry(self.num_heads_q, self.num_heads_kv, self.headdim, self._queries)
            rows = vllm_config.scheduler_config.max_num_seqs
            self._planner = make_planner(geometry, kv_cache_spec.dtype.itemsize, rows, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FishKVCacheMetadata:
        batch = common_attn_metadata
        reason = self._reason_for(batch)
        # A fast build skips FlashAttention's own scheduler.
        stock = super().build(common_prefix_len, batch, fast_build or reason is None)
        if reason is None:
            logger.info_once("FISH_KVCACHE: the first batch takes the fast path.")
            lengths = batch.seq_lens[: batch.num_reqs]
            plan = self._planner.plan(batch.query_start_loc, lengths, self._tally.totals)
            return FishKVCacheMetadata(**vars(stock), route=plan)
        if reason.concerns_decode:
            refuse_if_required(reason.value)
        logger.info_once(
            "FISH_KVCACHE: the first batch goes to FlashAttention as %s.", reason.value
        )
        self._tally.count(reason)
        return FishKVCacheMetadata(**vars(stock), route=reason)

    def update_draft_decode_metadata(self, metadata: FishKVCacheMetadata) -> None:
        if isinstance(route := metadata.route, Plan):
            lengths = metadata.seq_lens[: route.rows]
            route.refresh(metadata.query_start_loc, lengths, self._tally.totals)
        else:
            self._tally.count(route)
            super().update_draft_decode_metadata(metadata)

    def _reason_for(self, batch: CommonAttentionMetadata) -> Reason | None:
        if batch.max_query_len > self._queries:
            return Reason.PREFILL
        if self._reason is not None:
            return self._reason
        if batch.causal is not True:
            return Reason.NON_CAUSAL
        return Reason.BATCH_SIZE if batch.num_reqs > self._planner.most_rows else None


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
        vllm_config = get_current_vllm_config_or_none()
        self.reason = layer_reason(self, vllm_config)
        if self.reason is not None and self.reason.concerns_decode:
            refuse_if_required(self.reason.value)
        if self.reason is None and vllm_config is not None:
            # Made with the weights, so that memory profiling counts it.
            queries = max_decode_query_len(vllm_config)
            geometry = Geometry(self.num_heads, self.num_kv_heads, self.head_size, queries)
            shared_scratch(geometry, torch.get_default_device())

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: FlashAttentionMetadata,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        plan = getattr(attn_metadata, "route", None)
        if self.reason or not isinstance(plan, Plan) or output_scale is not None:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output,
                output_scale, output_block_scale,
            )  # fmt: skip
        scales = None
        if kv_cache.itemsize == 1:
            kv_cache = kv_cache.view(current_platform.fp8_dtype())
            scales = Fp8Scales(layer._q_scale, layer._k_scale, layer._v_scale)
        attend(query, kv_cache, attn_metadata.block_table, plan, self.scale, output, scales)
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
