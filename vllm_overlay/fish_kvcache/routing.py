"""Once a step, for a group of layers: which rows of the batch our kernel takes, and their plans."""

from dataclasses import dataclass, field, replace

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
from vllm_overlay.fish_kvcache.ops.tuning import make_planner
from vllm_overlay.fish_kvcache.selection import refuse_if_required

logger = init_logger(f"vllm.{__name__}")

# Outside a full graph the host sets the pace, and one more launch in each layer takes it about as
# long as the GPU takes to read so many cache elements.
EAGER_LEAST_ELEMENTS = 2**27


@dataclass(frozen=True)
class Routing:
    route: Plan | Reason  # The first of the plans, or why there is none.
    plans: dict[int, Plan] = field(default_factory=dict)  # By window.
    # If set, the other kernel must be ready to run the batch without so many leading rows.
    decode_rows: int | None = None
    has_prefill: bool = False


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
        self._images = ImageRouting(names, vllm_config)
        self._tally = process_tally()
        self._uncounted = torch.empty_like(self._tally.totals, device=device)
        self._graph_tokens = 0  # Of the largest graph that was captured with a prefill.
        # Settings follow the widest decode and not each batch, so capture and replay agree.
        queries = max_decode_query_len(vllm_config)
        self._geometry = Geometry(heads, spec.num_kv_heads, spec.head_size, queries)
        self.most_rows = vllm_config.scheduler_config.max_num_seqs
        block_size = spec.block_size if vllm_config.cache_config.enable_prefix_caching else 0
        # Without the hybrid cache manager, layers with and without a window are in one group.
        windows = [] if self.reason else sorted({path.window for path in paths} or {0})
        self._planners = {
            window: make_planner(
                replace(self._geometry, window=window), spec.dtype.itemsize, self.most_rows,
                device, block_size=block_size,
            )
            for window in windows
        }  # fmt: skip

    def will_capture(self, batch: CommonAttentionMetadata) -> None:
        if batch.max_query_len > self._geometry.queries:
            self._graph_tokens = max(self._graph_tokens, batch.num_actual_tokens)

    def route(self, batch: CommonAttentionMetadata) -> Routing:
        has_prefill, decode_rows = batch.max_query_len > self._geometry.queries, batch.num_reqs
        if has_prefill:
            # vLLM puts decode rows first. One that comes later is run by both kernels.
            wide = (batch.query_start_loc_cpu.diff() > self._geometry.queries).tolist()
            decode_rows = [*wide[: batch.num_reqs], True].index(True)
        # A graph with a prefill holds both kernels, and may replay any batch that fits.
        may_replay = batch.num_actual_tokens <= self._graph_tokens
        reason = self._reason_for(batch)
        if has_prefill and (reason or not (may_replay or self._pays(batch, decode_rows))):
            reason = Reason.PREFILL
        if reason is not None:
            self._count_miss(reason)
            return Routing(reason)

        counts = self._tally.totals
        if decode_rows:
            logger.info_once("FISH_KVCACHE: the first batch takes the fast path.")
        else:
            self._count_miss(Reason.PREFILL)
            counts = self._uncounted
        plans = {w: planner.plan_of(batch.num_reqs) for w, planner in self._planners.items()}
        self._refresh(
            plans, batch.query_start_loc, batch.seq_lens, batch.block_table_tensor, counts
        )
        first = next(iter(plans.values()))
        return Routing(
            first, plans, decode_rows if has_prefill or may_replay else None, has_prefill
        )

    def follow_draft(
        self,
        route: Plan | Reason,
        plans: dict[int, Plan],
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        block_table: torch.Tensor,
    ) -> None:
        """The same rows, a token longer. A graph may capture this."""
        if isinstance(route, Reason):
            self._tally.count(route)
        self._refresh(plans, query_start_loc, seq_lens, block_table, self._tally.totals)

    def _refresh(
        self,
        plans: dict[int, Plan],
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        block_table: torch.Tensor,
        counts: torch.Tensor,
    ) -> None:
        for plan in plans.values():
            lengths, saved = seq_lens[: plan.rows], self._tally.shared_tokens
            plan.refresh(query_start_loc, lengths, counts, block_table=block_table, saved=saved)
            counts = self._uncounted

    def _reason_for(self, batch: CommonAttentionMetadata) -> Reason | None:
        if self.reason is not None:
            return self.reason
        if batch.causal is not True:
            return Reason.NON_CAUSAL
        if batch.num_reqs > self.most_rows:
            return Reason.BATCH_SIZE
        if self._images.masks_a_narrow_row(batch, self._geometry.queries):
            return Reason.PREFILL
        return None

    def _pays(self, batch: CommonAttentionMetadata, decode_rows: int) -> bool:
        if (lengths := batch.seq_lens_cpu_upper_bound) is None:
            return decode_rows > 0
        lengths = lengths[:decode_rows]
        if 0 not in self._planners:
            lengths = lengths.clamp(max=max(self._planners))
        per_token = 2 * self._geometry.kv_heads * self._geometry.head_size
        return decode_rows > 0 and int(lengths.sum()) * per_token >= EAGER_LEAST_ELEMENTS

    def _count_miss(self, reason: Reason) -> None:
        if reason.concerns_decode:
            refuse_if_required(reason.value)
        logger.info_once("FISH_KVCACHE: the first batch falls back as %s.", reason.value)
        self._tally.count(reason)
