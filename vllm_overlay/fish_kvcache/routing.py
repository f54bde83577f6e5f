"""Once a step, for a group of layers: which rows of the batch our kernel takes, and their plans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_overlay.common.split_kv.plan import Plan
from vllm_overlay.common.split_kv.schedule import Geometry
from vllm_overlay.fish_kvcache.counters import process_tally
from vllm_overlay.fish_kvcache.fallbacks import Reason
from vllm_overlay.fish_kvcache.images import ImageRouting
from vllm_overlay.fish_kvcache.layer import FastPath
from vllm_overlay.fish_kvcache.ops.prefill_rows import PrefillRows
from vllm_overlay.fish_kvcache.ops.tuning import make_planner
from vllm_overlay.fish_kvcache.selection import refuse_if_required

logger = init_logger(f"vllm.{__name__}")

# Outside a full graph the host sets the pace, and one more launch in each layer takes it about as
# long as the GPU takes to read so many cache elements.
EAGER_LEAST_ELEMENTS = 2**27


@dataclass
class Step:
    """A batch's way through a group of layers.

    The first layer prepares it, and not the builder. A full graph then holds that work too, and a
    replay costs the host no launch.
    """

    route: Plan | Reason  # The first of the plans, or why there is none.
    plans: dict[int, Plan]  # By window.
    has_prefill: bool
    work: Callable[[], None]
    _done_in_capture: bool | None = None

    def prepare(self) -> None:
        # A warm-up may have used the same metadata, and a graph records none of that.
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self._done_in_capture is not capturing:
            self._done_in_capture = capturing
            self.work()

    def repeat(self) -> None:
        """A drafter has changed the lengths in place."""
        self._done_in_capture = None


class Router:
    def __init__(
        self,
        spec: AttentionSpec,
        heads: int,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        layers = vllm_config.compilation_config.static_forward_context
        names = [name for name in layer_names if name in layers]
        impls = [impl for name in names for impl in layers[name].impl.get_impl_variants()]
        paths: list[FastPath] = [impl.fast_path for impl in impls]
        # The group shares its metadata, so one layer that falls back takes the others along.
        self.reason = next((path.reason for path in paths if path.reason), None)
        if any(getattr(layers[name], "doc_range_segments", False) for name in names):
            self.reason = Reason.NON_CAUSAL  # Stock's builder cuts the requests into other rows.
        self._images = ImageRouting(names, vllm_config)
        self._tally = process_tally()
        self._uncounted = torch.empty_like(self._tally.totals, device=device)
        self._capturing = self._compiled = False
        # Settings follow the widest decode and not each batch, so capture and replay agree.
        queries = max_decode_query_len(vllm_config)
        self._geometry = Geometry(heads, spec.num_kv_heads, spec.head_size, queries)
        self._most_rows = vllm_config.scheduler_config.max_num_seqs
        self.prefill_rows = PrefillRows(self._most_rows, queries, device)
        block_size = spec.block_size if vllm_config.cache_config.enable_prefix_caching else 0
        # Without the hybrid cache manager, layers with and without a window are in one group.
        windows = [] if self.reason else sorted({path.window for path in paths} or {0})
        self._planners = {
            window: make_planner(
                replace(self._geometry, window=window), spec.dtype.itemsize, self._most_rows,
                device, block_size=block_size,
            )
            for window in windows
        }  # fmt: skip

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """A graph with a prefill replays any batch that fits, so it always holds both kernels."""
        self._capturing = True
        try:
            yield
        finally:
            self._capturing = False

    def route(self, batch: CommonAttentionMetadata) -> Step:
        has_prefill, reason = batch.max_query_len > self._geometry.queries, self._reason_for(batch)
        if has_prefill and (reason or not (self._capturing or self._pays(batch))):
            reason = Reason.PREFILL
        if reason is not None:
            if reason.concerns_decode:
                refuse_if_required(reason.value)
            return Step(reason, {}, has_prefill, partial(self._count_miss, reason))
        plans = {w: planner.plan_of(batch.num_reqs) for w, planner in self._planners.items()}
        work = partial(self._plan, batch, plans, has_prefill)
        return Step(next(iter(plans.values())), plans, has_prefill, work)

    def _plan(self, batch: CommonAttentionMetadata, plans: dict[int, Plan], mixed: bool) -> None:
        logger.info_once("FISH_KVCACHE: the first batch takes the fast path.")
        lengths, tally = batch.seq_lens[: batch.num_reqs], self._tally
        if mixed or not self._compiled:  # vLLM's warm-up may hold no mixed step.
            self._compiled = True
            self.prefill_rows.refresh(batch.query_start_loc, lengths)
        for index, plan in enumerate(plans.values()):
            plan.refresh(
                batch.query_start_loc, lengths, self._uncounted if index else tally.totals,
                block_table=batch.block_table_tensor, saved=tally.shared_tokens,
            )  # fmt: skip

    def _reason_for(self, batch: CommonAttentionMetadata) -> Reason | None:
        if self.reason is not None:
            return self.reason
        if batch.causal is not True:
            return Reason.NON_CAUSAL
        if batch.num_reqs > self._most_rows:
            return Reason.BATCH_SIZE
        if self._images.masks_a_narrow_row(batch, self._geometry.queries):
            return Reason.PREFILL
        return None

    def _pays(self, batch: CommonAttentionMetadata) -> bool:
        if batch.seq_lens_cpu_upper_bound is None:
            return False
        widths = np.diff(batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1])
        lengths = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        lengths = lengths[widths <= self._geometry.queries]
        if 0 not in self._planners:
            lengths = lengths.clip(max=max(self._planners))
        per_token = 2 * self._geometry.kv_heads * self._geometry.head_size
        return int(lengths.sum()) * per_token >= EAGER_LEAST_ELEMENTS

    def _count_miss(self, reason: Reason) -> None:
        logger.info_once("FISH_KVCACHE: the first batch falls back as %s.", reason.value)
        self._tally.count(reason)
