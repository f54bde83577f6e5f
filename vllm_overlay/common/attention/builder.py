"""The part of a metadata builder that every split-KV backend has."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata

from vllm_overlay.common import warm_up
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import Choose, DecodePlan, Planner
from vllm_overlay.common.attention.ops.prefill_view import PrefillView
from vllm_overlay.common.attention.ops.split_kv import ScheduleCounts

T = TypeVar("T")


class DeferredPlan(Generic[T]):
    """Planning that a group's first layer runs, and not the builder.

    A full graph then holds it too, and a replay costs the host no launch.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made_in_capture: bool | None = None

    def get(self) -> T:
        # A warm-up may have used the same metadata, and a graph records none of that.
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self._made_in_capture is not capturing:
            self._plan, self._made_in_capture = self._make(), capturing
        return self._plan

    def invalidate(self) -> None:
        self._made_in_capture = None


class SplitKVBuilder(AttentionMetadataBuilder):
    """A base class, or a mixin in front of one of vLLM's. Its metadata's `plan` is deferred."""

    supports_update_block_table = False  # A plan depends on its table.
    captures_any_batch = True  # See `common.cudagraphs`.
    capturing = False  # A graph with a prefill replays any batch that fits, so it plans for all.

    def make_planners(
        self, geometry: Geometry, choose: Choose, sliding_windows: Iterable[int],
        counts: ScheduleCounts, for_kernel: Callable[[Geometry], Geometry] = lambda same: same,
    ) -> None:  # fmt: skip
        """Give the group a planner for each window. Only the first counts the batches."""
        config, device, self.geometry = self.vllm_config, self.device, geometry
        self.max_num_seqs = max_num_seqs = config.scheduler_config.max_num_seqs
        sharing = config.cache_config.enable_prefix_caching
        self.shared_block_size = block_size = self.kv_cache_spec.block_size if sharing else 0
        self.prefill_view = PrefillView(max_num_seqs, geometry.max_query_len, device)
        self.planners: dict[int, Planner] = {}
        for window in sorted(sliding_windows):  # Only window 0 shares prefixes.
            own = for_kernel(replace(geometry, sliding_window=window))
            self.planners[window] = Planner(own, choose, max_num_seqs, device, block_size, counts)
            counts = ScheduleCounts.allocate(device)

    def plan_decodes(self, batch: CommonAttentionMetadata) -> dict[int, DecodePlan]:
        """Schedule the requests that are as narrow as a decode, for each window."""
        tensors = batch.query_start_loc, batch.seq_lens[: batch.num_reqs], batch.block_table_tensor
        return {window: planner.plan(*tensors) for window, planner in self.planners.items()}

    @warm_up.once
    def warm_up_prefill_view(self, batch: CommonAttentionMetadata) -> None:
        self.prefill_view.refresh(batch.query_start_loc, batch.seq_lens[: batch.num_reqs])

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        self.capturing = True
        try:
            return super().build_for_cudagraph_capture(common_attn_metadata)
        finally:
            self.capturing = False

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        metadata.plan.invalidate()  # A drafter has changed the lengths in place.
