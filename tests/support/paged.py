"""Ragged decode batches with shuffled block tables."""

import itertools
import os
from contextlib import contextmanager

import torch


def seeds(on_gpu, device):
    """The sanitizer runs without PyTorch's allocator, and its memory grows with each new tensor."""
    is_quick = device.type == "cuda" and "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
    return range(on_gpu if is_quick else 1)


@contextmanager
def nan_when_empty():
    """PyTorch then fills every new tensor that would be undefined."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Ragged:
    """Block 0 is never used. The table's unused entries point at it."""

    def __init__(self, lengths, queries, block_size, device):
        self.lengths, self.queries, self.block_size = lengths, queries, block_size
        counts = [-(-length // block_size) for length in lengths]
        self.blocks = sum(counts) + 1
        self.table = torch.zeros(len(lengths), max(counts) + 1, dtype=torch.int32)
        for row, blocks in enumerate((torch.randperm(sum(counts)) + 1).split(counts)):
            self.table[row, : len(blocks)] = blocks
        self.table = self.table.to(device)
        self.offsets = [0, *itertools.accumulate(queries)]
        self.query_start_loc = torch.tensor(self.offsets, dtype=torch.int32, device=device)
        self.seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)

    def share(self, row, source, blocks):
        """A prefix hit: the row starts with so many of the source's blocks, if both have them."""
        pasts = (self.lengths[r] - self.queries[r] for r in (row, source))
        blocks = min(blocks, *(max(past, 0) // self.block_size for past in pasts))
        self.table[row, :blocks] = self.table[source, :blocks]

    def free_before(self, window):
        """Point at block 0 where no query of the step sees a block, as vLLM frees those."""
        for row, (length, queries) in enumerate(zip(self.lengths, self.queries, strict=True)):
            self.table[row, : max(length - queries + 1 - window, 0) // self.block_size] = 0

    def places(self, row):
        """The block and the slot of each of a row's tokens."""
        positions = torch.arange(self.lengths[row], device=self.table.device)
        return self.table[row, positions // self.block_size].long(), positions % self.block_size

    def tokens(self, row):
        return slice(*self.offsets[row : row + 2])
