"""The commit of a step's accepted tokens, for one cache group and those that follow it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from vllm_overlay.common import metrics
from vllm_overlay.recoverssm.ops import commit as ops
from vllm_overlay.recoverssm.ops.moves import Paging, StateMoves
from vllm_overlay.recoverssm.ops.tensors import VerifyRows
from vllm_overlay.recoverssm.protocol import RecurrentLayer

_COMMITS = metrics.Counter(
    "vllm:recoverssm_commits", "Commits of accepted tokens: one a step and cache group."
)


@dataclass(frozen=True)
class PendingCommit:
    """One group's verifying rows, from the forward pass until the commit."""

    committer: "Committer"
    rows: VerifyRows
    paging: Paging | None
    # A request has one running column for all groups, so not every group need report it.
    reports_column: bool
    # Like groups share its launches, since at small batches the host's time for a launch counts.
    followers: list["PendingCommit"] = field(default_factory=list)


class Committer:
    """Commits for the layers of one cache group, with one launch for each kind of state."""

    def __init__(self, layers: Sequence[RecurrentLayer], moves: StateMoves) -> None:
        self.layers, self.moves = layers, moves
        self._has_ssm_state = layers[0].get_record_spec() is not None
        self._addresses: list[int] = []

    def commit(self, pending: PendingCommit, num_sampled: torch.Tensor) -> None:
        _COMMITS.add(1 + len(pending.followers))
        first, rows = self.layers[0], pending.rows
        if not self._has_ssm_state and first.slots.max_query_len == 1:
            return  # Without drafts the conv has left its state in place.
        self._stack_layers([pending, *pending.followers])
        conv_state, slots = first.conv_state, first.slots
        state_len = conv_state.shape[2] - (slots.max_query_len - 1)
        ops.commit_conv_states(
            conv_state, state_len, self._conv_stack, num_sampled, rows, pending.paging, self.moves
        )
        if self._has_ssm_state:
            ops.commit_ssm_states(
                first.ssm_state, first.records, self._ssm_stack, self.moves, num_sampled.shape[0],
                rows, slots.folded,
            )  # fmt: skip

    def _stack_layers(self, groups: Sequence[PendingCommit]) -> None:
        """Renew the offsets if a tensor has moved: vLLM binds a new cache after profiling."""
        first = self.layers[0]
        watched = [first.kv_cache[0], *(group.rows.blocks for group in groups)]
        watched += [group.paging.block_table for group in groups if group.paging]
        watched += [first.records.keys] if self._has_ssm_state else []
        if (addresses := [tensor.data_ptr() for tensor in watched]) == self._addresses:
            return
        conv, ssm = [], []
        for group in groups:
            moves = group.committer.moves
            for layer in group.committer.layers:
                conv.append(ops.conv_tensors(layer.conv_state, moves, group.rows, group.paging))
                if self._has_ssm_state:
                    ssm.append(ops.ssm_tensors(layer.ssm_state, layer.records, moves))
        self._conv_stack = ops.LayerStack(conv)
        if self._has_ssm_state:
            self._ssm_stack = ops.LayerStack(ssm)
        self._addresses = addresses
