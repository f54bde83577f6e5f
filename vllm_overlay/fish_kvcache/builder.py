"""Fish's part of a metadata builder: whether a batch takes the fast path, and its plans."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

from vllm_overlay.common.attention.builder import DeferredPlan, SplitKVBuilder
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import DecodePlan
from vllm_overlay.fish_kvcache.counters import counters
from vllm_overlay.fish_kvcache.fallbacks import Reason
from vllm_overlay.fish_kvcache.images import ImageRouting, graph_support
from vllm_overlay.fish_kvcache.ops.tuning import choose, for_pages
from vllm_overlay.fish_kvcache.selection import refuse_if_required

logger = init_logger(f"vllm.{__name__}")

# Outside a full graph the host sets the pace, and one more launch in each layer takes it about as
# long as the GPU takes to read so many cache elements.
EAGER_MIN_ELEMENTS = 2**27


@dataclass(kw_only=True)
class FishMetadata:
    """What Fish adds to the metadata of the backend that runs its prefills."""

    fallback: Reason | None
    plan: DeferredPlan[dict[int, DecodePlan]]  # By sliding window; none after a fallback.
    prefills: Any  # That backend's metadata for what the plans leave, if anything.


class FishBuilder(SplitKVBuilder):
    """A mixin in front of that backend's builder."""

    metadata_class: type[FishMetadata]

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        stock = super().get_cudagraph_support(vllm_config, kv_cache_spec)
        return graph_support(stock, vllm_config, kv_cache_spec)

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:  # fmt: skip
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        names = [name for name in layer_names if name in layers]
        impls = [impl for name in names for impl in layers[name].impl.get_impl_variants()]
        # The group shares its metadata, so one layer that falls back takes the others along.
        self.reason = next((impl.reason for impl in impls if impl.reason), None)
        if any(getattr(layers[name], "doc_range_segments", False) for name in names):
            self.reason = Reason.NON_CAUSAL  # Stock's builder cuts the requests into other rows.
        self.captures_any_batch = self.reason is None
        self._images, self._counters = ImageRouting(names, vllm_config), counters()
        # Settings follow the widest decode and not each batch, so capture and replay agree.
        geometry = Geometry(
            self.num_heads_q, kv_cache_spec.num_kv_heads, kv_cache_spec.head_size,
            max_decode_query_len(vllm_config), head_size_v=kv_cache_spec.head_size_v,
            element_size=kv_cache_spec.dtype.itemsize,
        )  # fmt: skip
        # Without the hybrid cache manager, layers with and without a window are in one group.
        windows = set() if self.reason else {impl.window_tokens for impl in impls} or {0}
        self.make_planners(geometry, choose, windows, self._counters.for_scheduler, for_pages)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FishMetadata:  # fmt: skip
        batch = common_attn_metadata
        stock, reason = super().build(common_prefix_len, batch, fast_build), self._reason_for(batch)
        mixed = batch.max_query_len > self.geometry.max_query_len
        if mixed and (reason or not (self.capturing or self._is_worth_a_launch(batch))):
            reason = Reason.PREFILL
        if reason is not None and reason.concerns_decode:
            refuse_if_required(reason.value)
        prefills = self.without_decodes(stock, batch.num_reqs) if mixed and not reason else None
        plan = DeferredPlan(partial(self._plan, batch, reason, mixed))
        return self.metadata_class(**vars(stock), fallback=reason, plan=plan, prefills=prefills)

    def without_decodes(self, stock: Any, num_reqs: int) -> Any:
        """The backend's metadata with one of `prefill_view`'s tensors."""
        raise NotImplementedError

    def _plan(
        self, batch: CommonAttentionMetadata, reason: Reason | None, mixed: bool
    ) -> dict[int, DecodePlan]:
        if reason is not None:
            logger.info_once("FISH_KVCACHE: the first batch falls back as %s.", reason.value)
            self._counters.fallbacks.increment(reason.name.lower())
            return {}
        logger.info_once("FISH_KVCACHE: the first batch takes the fast path.")
        self.warm_up_prefill_view(batch)
        if mixed:
            self.prefill_view.refresh(batch.query_start_loc, batch.seq_lens[: batch.num_reqs])
        return self.plan_decodes(batch)

    def _reason_for(self, batch: CommonAttentionMetadata) -> Reason | None:
        if self.reason is not None:
            return self.reason
        if batch.causal is not True:
            return Reason.NON_CAUSAL
        if batch.num_reqs > self.max_num_seqs:
            return Reason.BATCH_SIZE
        if self._images.masks_a_short_query(batch, self.geometry.max_query_len):
            return Reason.PREFILL
        return None

    def _is_worth_a_launch(self, batch: CommonAttentionMetadata) -> bool:
        if batch.seq_lens_cpu_upper_bound is None:
            return False
        query_lens = np.diff(batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1])
        seq_lens = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        seq_lens = seq_lens[query_lens <= self.geometry.max_query_len]
        if 0 not in self.planners:
            seq_lens = seq_lens.clip(max=max(self.planners))
        per_token = self.geometry.kv_heads * (self.geometry.head_size + self.geometry.value_size)
        return int(seq_lens.sum()) * per_token >= EAGER_MIN_ELEMENTS
