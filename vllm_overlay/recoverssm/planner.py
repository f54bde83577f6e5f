"""A step's plan for all cache groups: one upload and one launch, and the commit after sampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_overlay.recoverssm.commit import CacheGroup, Committer
from vllm_overlay.recoverssm.ops import layout
from vllm_overlay.recoverssm.ops.moves import Samples
from vllm_overlay.recoverssm.ops.stack import Stack
from vllm_overlay.recoverssm.slots import Slots

Checkpoints = Mapping[int, tuple[int, int]]  # By row: the offset, and the block.


@dataclass(frozen=True)
class StepRequests:
    """A step's rows, which all cache groups share."""

    batch: CommonAttentionMetadata
    lengths: np.ndarray
    drafts: np.ndarray  # For each row, or -1 if it does not verify.
    num_spec_decodes: int
    num_prefills: int


class Planner:
    """Takes the place of upstream's `RecoverSSMState`, whose two methods the model state calls."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._requests: StepRequests | None = None
        self._groups: dict[CacheGroup, tuple[torch.Tensor, Checkpoints]] = {}
        self._stacks: dict[tuple[int, ...], Stack] = {}
        self._committer: Committer | None = None
        self._verified = False
        self.sampled_tokens: torch.Tensor | None = None
        # Whether this is a pipeline rank that gets its samples some steps later.
        self.samples_come_late = False

    def describe(
        self, batch: CommonAttentionMetadata, num_draft_tokens: torch.Tensor | None
    ) -> StepRequests:
        """Decide which rows verify, once a step."""
        if self._requests and self._requests.batch.seq_lens is batch.seq_lens:
            return self._requests
        lengths = np.diff(batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1])
        # There are no counts without drafts, or with prefill_skip_draft_verification.
        if num_draft_tokens is None:
            drafts = np.where(batch.is_prefilling.numpy()[: batch.num_reqs], -1, lengths - 1)
        else:
            drafts = num_draft_tokens.numpy()[: batch.num_reqs]
        # A dummy batch can mark a row as speculative that is longer than the records.
        drafts = np.where(lengths > self._slots.max_query_len, -1, drafts)
        verifying, prefills = int((drafts >= 0).sum()), int(((drafts < 0) & (lengths > 0)).sum())
        self._requests, self._groups = StepRequests(batch, lengths, drafts, verifying, prefills), {}
        return self._requests

    def add(self, group: CacheGroup, table: torch.Tensor, checkpoints: Checkpoints | None) -> None:
        """Have `record_step` fill this group's layout for the batch last described."""
        self._groups[group] = table, checkpoints or {}

    def record_step(self, *_: object, **__: object) -> None:
        """Fill the layouts, once every group's metadata is built."""
        requests, self._requests = self._requests, None
        if requests is None:
            return
        groups, batch, slots = [*self._groups], requests.batch, self._slots
        tables, checkpoints = zip(*self._groups.values(), strict=True)
        rows = slots.rows(batch.num_reqs, len(groups))
        rows[:, layout.VERIFIES] = requests.drafts >= 0
        for column, of_group in enumerate(checkpoints, layout.COLUMNS):
            for row, checkpoint in of_group.items():
                assert requests.drafts[row] < 0
                rows[row, [layout.CHECKPOINT, column]] = checkpoint
        np.minimum(rows[:, layout.INTERVAL], groups[0].interval, out=rows[:, layout.INTERVAL])
        stack = self._stack(groups, tables)
        layout.fill_layouts(
            async_tensor_h2d(rows, device=slots.folded.device, dtype=torch.int32),
            batch.query_start_loc, batch.seq_lens, groups[0].layout, tables[0], stack,
            groups[0].block_size, slots.folded,
        )  # fmt: skip
        if slots.is_in_a_step:  # A dummy batch has no commit, and must leave others' alone.
            self._verified = requests.num_spec_decodes > 0
            if not (self._committer and self._committer.groups == groups):
                self._committer = Committer(groups, stack, slots)

    def _stack(self, groups: Sequence[CacheGroup], tables: Sequence[torch.Tensor]) -> Stack:
        tensors = [layout.group_tensors(g.layout, t) for g, t in zip(groups, tables, strict=True)]
        key = tuple(tensor.data_ptr() for pair in tensors for tensor in pair)
        if key not in self._stacks:
            self._stacks[key] = Stack(tensors)
        return self._stacks[key]

    def commit_step(
        self,
        num_sampled: torch.Tensor | int,
        idx_mapping: torch.Tensor,
        *,
        state_indices: torch.Tensor | None,
        num_accepted_tokens: torch.Tensor,
        known: bool = False,
    ) -> None:
        """Commit the step of these requests.

        Where samples come late, a first call takes the rows whose outcome is `known` without them.
        """
        late, tokens, self.sampled_tokens = self.samples_come_late, self.sampled_tokens, None
        is_due = self._slots.max_query_len > 1 if late and not known else self._verified
        if is_due and self._committer and not isinstance(num_sampled, int):
            samples = Samples(idx_mapping, num_sampled, tokens, known if late else None)
            self._committer.commit(samples, num_accepted_tokens, state_indices)
