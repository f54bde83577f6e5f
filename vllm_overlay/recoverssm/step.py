"""What GDN and PLE share in a step: which rows verify, the launches, and the commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.recoverssm_metadata import (
    RecoverSSMMetadata,
    RecoverSSMPostprocessMetadata,
)
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.common import metrics
from vllm_overlay.recoverssm.config import widest_mixed_graph
from vllm_overlay.recoverssm.ops.batch import BatchPlan
from vllm_overlay.recoverssm.ops.commit import commit_states, commit_windows
from vllm_overlay.recoverssm.ops.plan import Paging, Plan
from vllm_overlay.recoverssm.ops.tensors import LayerStack, Prefills, Rows

# Verify's grid in a mixed graph. Programs loop over further rows.
_MIXED_GRAPH_ROWS = 128
_COMMITS = metrics.Counter(
    "vllm:recoverssm_commits", "Commits of accepted tokens: one a step and cache group."
)


def conv_windows(layer: MambaBase) -> torch.Tensor:
    """The layer's conv cache as [blocks, channels, columns], in either layout."""
    return layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].transpose(1, 2)


def verified_drafts(
    batch: CommonAttentionMetadata, drafts: torch.Tensor | None, window: int
) -> torch.Tensor:
    """vLLM's draft counts on the CPU, with -1 for each row that does not verify.

    Dummy batches can mark a row wider than the records as speculative: it goes to prefill. With
    prefill_skip_draft_verification vLLM gives no counts, but its decode graphs still verify.
    """
    lengths = np.diff(batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1])
    if drafts is None:
        counts = np.where(batch.is_prefilling.numpy()[: batch.num_reqs], -1, lengths - 1)
    else:
        counts = drafts.numpy()[: batch.num_reqs]
    return torch.from_numpy(np.where(lengths > window, -1, counts))


class Committer:
    """Commits for the layers of one cache group, with one launch for each kind of state."""

    def __init__(
        self,
        spec: MambaSpec,
        layer_names: Sequence[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        self.window = vllm_config.num_speculative_tokens + 1
        # The spec's size, not the cache config's: another group may have shrunk that.
        self._block_size = spec.block_size
        self._prefix_caching = vllm_config.cache_config.enable_prefix_caching
        if self._prefix_caching and self._block_size < self.window:
            raise ValueError(
                f"RecoverSSM with prefix caching needs blocks of at least {self.window} tokens, "
                f"so that a step crosses one boundary at most, not {self._block_size}. "
                "Raise --block-size, or lower num_speculative_tokens."
            )
        layers = vllm_config.compilation_config.static_forward_context
        self._layers = [layers[name] for name in layer_names]
        self._plan = Plan.allocate(vllm_config.scheduler_config.max_num_seqs, device)
        self._addresses: list[int] = []

    def paging(self, block_table: torch.Tensor, seq_lens: torch.Tensor) -> Paging | None:
        return Paging(block_table, seq_lens, self._block_size) if self._prefix_caching else None

    def commit(
        self,
        num_sampled: torch.Tensor,
        rows: Rows,
        paging: Paging | None,
        folded: torch.Tensor | None = None,
        others: Sequence["Step"] = (),
    ) -> Plan:
        """Like groups can join in, since at small batches the host's time for a launch counts."""
        self._follow_cache([Step(self, rows, paging), *others])
        first, count = self._layers[0], num_sampled.shape[0]
        windows = conv_windows(first)
        history = windows.shape[2] - (self.window - 1)
        commit_windows(windows, history, self._windows, num_sampled, rows, paging, self._plan)
        if self._states:
            states, records = first.kv_cache[1], first.records
            commit_states(states, records, self._states, self._plan, count, rows.rings, folded)
        _COMMITS.add(1 + len(others))
        return self._plan

    def _follow_cache(self, steps: Sequence["Step"]) -> None:
        """vLLM binds a new cache after profiling, so we keep offsets and never the tensors."""
        tables = [
            (step.rows.blocks, step.paging.block_table) if step.paging else (step.rows.blocks,)
            for step in steps
        ]
        first = self._layers[0]
        recurrent = len(first.kv_cache) > 1  # PLE has a window only.
        watched = [first.kv_cache[0], *chain(*tables), *([first.records.keys] if recurrent else ())]
        if (addresses := [tensor.data_ptr() for tensor in watched]) == self._addresses:
            return
        windows, states = [], []
        for step, own in zip(steps, tables, strict=True):
            moves = step.committer._plan.moves
            for layer in step.committer._layers:
                windows.append((layer.kv_cache[0], moves, *own))
                if recurrent:
                    states.append((layer.kv_cache[1], *vars(layer.records).values(), moves))
        self._windows, self._states = LayerStack(windows), LayerStack(states) if states else None
        self._addresses = addresses


@dataclass(frozen=True)
class Step:
    """One group's verifying rows, from the forward pass until the commit."""

    committer: Committer
    rows: Rows
    paging: Paging | None
    # A request has one running column for all groups, so not every group need report it.
    reports_column: bool = True
    folded: torch.Tensor | None = None  # For `commit_states`.
    followers: list["Step"] = field(default_factory=list)  # Groups that this one commits too.


@dataclass
class StepMetadata(RecoverSSMMetadata):
    """The part of a backend's metadata that vLLM calls after sampling."""

    step: Step | None = None  # None if no row verifies.
    follows: bool = False  # Another group's step commits this one.
    plan: BatchPlan | None = None
    own_prefills: bool = False  # The batch has prefills, and our kernels run them.
    stock_prefills: bool = False

    def commit_recoverssm_state(
        self, num_accepted_tokens: torch.Tensor
    ) -> RecoverSSMPostprocessMetadata | None:
        if (step := self.step) is None or self.follows:
            return None
        plan = step.committer.commit(
            num_accepted_tokens, step.rows, step.paging, step.folded, step.followers
        )
        if step.paging is None or not step.reports_column:
            return None
        return RecoverSSMPostprocessMetadata(
            num_spec_decodes=len(num_accepted_tokens),
            request_indices=None,
            block_table=step.paging.block_table,
            num_computed_tokens=plan.origins,
            block_size=step.paging.block_size,
        )


class Launches:
    """Which of a layer's kernels a forward pass launches, and on what grids."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._has_mixed_graphs = widest_mixed_graph(vllm_config) > 0
        self._first = True

    def choose(self, metadata: StepMetadata, tokens: int) -> tuple[list[Rows], Prefills | None]:
        plan = metadata.plan
        assert plan is not None
        if get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            # The graph will serve any batch of so many tokens.
            return [plan.first_rows(min(tokens, _MIXED_GRAPH_ROWS), counted=True)], plan.prefills
        rows = [metadata.step.rows] if metadata.step else []
        prefilling = metadata.own_prefills
        if self._first and not metadata.stock_prefills:
            # vLLM runs a dummy batch before it captures any, so every kernel compiles now.
            self._first, prefilling = False, prefilling or self._has_mixed_graphs
            rows += [
                plan.first_rows(0, counted=counted) for counted in {False, self._has_mixed_graphs}
            ]
        return rows, plan.prefills if prefilling else None
