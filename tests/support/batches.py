"""A batch's layout and moves for the recurrent kernels' tests, in one cache group."""

from typing import NamedTuple

import torch

from support.gdn import ints
from vllm_overlay.recoverssm.ops import layout
from vllm_overlay.recoverssm.ops.moves import Progress, Samples, find_moves
from vllm_overlay.recoverssm.ops.stack import Stack


class Row(NamedTuple):
    """The columns of `fill_layouts`. By default, a prefill."""

    index: int = -1
    verifies: int = 0
    base: int = 0
    size: int = 1
    interval: int = 1
    has_pending: int = 0
    in_prompt: int = 0
    checkpoint: int = 0
    checkpoint_block: int = 0


def verifying(index, size=4, interval=1, has_pending=0):
    return Row(index, 1, index * size, size, interval, has_pending)


class Batch:
    def __init__(self, device, lengths, seq_lens, table, rows=(), block_size=None, folded=None):
        """Rows beyond `rows` are prefills with no checkpoint."""
        self.device, self.block_size = device, block_size
        rows = [*rows, *[Row()] * (len(lengths) - len(rows))]
        requests = max(len(lengths), *(row.index + 1 for row in rows)) + 1
        self.layout = layout.BatchLayout.allocate(requests, sum(lengths), device)
        self.rows, self.prefills = self.layout.first_rows(len(lengths)), self.layout.prefills
        self.folded = ints([99] * requests, device) if folded is None else folded
        self.columns, self.num_accepted = ints([[-1] * requests] * 2, device)
        self._indices, self._table = ints([r.index for r in rows], device), ints(table, device)
        self._offsets = ints([0, *lengths], device).cumsum(0).int()
        self._stack = Stack([layout.group_tensors(self.layout, self._table)])
        self.fill(ints(rows, device), ints(seq_lens, device))

    def fill(self, rows, seq_lens):
        layout.fill_layouts(
            rows, self._offsets, seq_lens, self.layout, self._table, self._stack, self.block_size,
            self.folded,
        )  # fmt: skip

    def moves(self, sampled, tokens=None, endings=None, known=None):
        """Rows beyond `sampled` are padding."""
        sampled = torch.as_tensor(sampled, dtype=torch.int32, device=self.device)
        samples = Samples(self._indices[: len(sampled)], sampled, tokens, known)
        progress = Progress(
            self.folded, self.num_accepted, self.block_size and self.columns, endings
        )
        find_moves(self.layout, self._stack, samples, progress, self.block_size)
        return self.layout.moves[: len(sampled)]


def without_rings(lengths, blocks, device, max_query_len=4):
    """Rows whose commit folds all. Block 0 does not verify."""
    rows = [verifying(index, max_query_len) for index in range(len(lengths))]
    return Batch(device, lengths, lengths, [[block] for block in blocks], rows)
