"""A batch's layout, made on the device into fixed buffers, so that one graph serves any batch.

It holds each row's block and ring, and the lists of the prefills and of their chunks.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops import rings
from vllm_overlay.recoverssm.ops.rings import FOLD_INTERVAL
from vllm_overlay.recoverssm.ops.tensors import CHUNK, Prefills, VerifyRows

# The columns of what the host says about each row.
SLOT = 0  # The row's entry in `folded`, or -1 if it does not verify.
BASE, SIZE, INTERVAL = 1, 2, 3  # Its ring.
HAS_PENDING = 4  # Whether records of earlier steps may wait in the ring.
CHECKPOINT = 5  # Tokens of a prefill after which the prefix cache wants a state, or 0.
CHECKPOINT_BLOCK = 6  # The block that the scheduler has set aside for it, in this cache group.
COLUMNS = 7
_BASE, _SIZE, _INTERVAL, _HAS_PENDING = map(tl.constexpr, (BASE, SIZE, INTERVAL, HAS_PENDING))
_CHECKPOINT, _CHECKPOINT_BLOCK, _CHUNK = map(tl.constexpr, (CHECKPOINT, CHECKPOINT_BLOCK, CHUNK))


@dataclass(frozen=True)
class RecordPool:
    """A slot of records for each of so many requests. The first `rings` slots are rings."""

    requests: int
    rings: int
    max_query_len: int

    @classmethod
    def within(cls, budget: float, requests: int, max_query_len: int) -> Self:
        """Make as many rings as a budget of so many records allows."""
        spare = max(0.0, budget - requests * max_query_len) / (FOLD_INTERVAL - 1)
        return cls(requests, int(min(requests, spare)), max_query_len)

    @property
    def records(self) -> int:
        return self.requests * self.max_query_len + self.rings * (FOLD_INTERVAL - 1)

    def table(self) -> np.ndarray:
        """Return each slot's row for `fill_layout`."""
        is_ring = np.arange(self.requests) < self.rings
        table = np.zeros((self.requests, COLUMNS), dtype=np.int32)
        table[:, SLOT] = np.arange(self.requests)
        table[:, INTERVAL] = np.where(is_ring, FOLD_INTERVAL, 1)
        table[:, SIZE] = table[:, INTERVAL] - 1 + self.max_query_len
        table[:, BASE] = table[:, SIZE].cumsum() - table[:, SIZE]
        return table


@dataclass(frozen=True)
class BatchLayout:
    rows: VerifyRows  # With room for the largest batch.
    prefills: Prefills

    @classmethod
    def allocate(cls, rows: int, tokens: int, device: torch.device) -> Self:
        ints = partial(torch.empty, dtype=torch.int32, device=device)
        return cls(
            VerifyRows(ints(rows + 1), ints(rows), ints(rows, rings.COLUMNS), ints(1)),
            Prefills(ints(2), ints(rows, 8), ints(rows + tokens // CHUNK, 2)),
        )

    def first_rows(self, rows: int, *, persistent: bool = False) -> VerifyRows:
        """Size a grid for so many rows. A `persistent` one loops over all that the batch has."""
        every = self.rows
        count = every.count if persistent else None
        return VerifyRows(every.query_start_loc, every.blocks[:rows], every.rings, count)


@triton.jit(do_not_specialize=["rows", "table_row_stride"])
def _fill_layout_kernel(
    requests_ptr: tl.tensor, query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor,
    block_table_ptr: tl.tensor, folded_ptr: tl.tensor, starts_ptr: tl.tensor,
    blocks_ptr: tl.tensor, rings_ptr: tl.tensor, count_ptr: tl.tensor, counts_ptr: tl.tensor,
    prefills_ptr: tl.tensor, chunks_ptr: tl.tensor, table_row_stride: tl.tensor, rows: tl.tensor,
    BLOCK_SIZE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, BLOCK_R)
    exists, request_ptr = row < rows, requests_ptr + row * COLUMNS
    first = tl.load(query_start_loc_ptr + row, mask=exists, other=0)
    length = tl.load(query_start_loc_ptr + row + 1, mask=exists, other=0) - first
    seq_len = tl.load(seq_lens_ptr + row, mask=exists, other=0)
    computed = tl.maximum(seq_len - length, 0)
    # With prefix caching, vLLM has copied the state to the column of the row's last token.
    table_ptr = block_table_ptr + row.to(tl.int64) * table_row_stride
    if BLOCK_SIZE is not None:
        table_ptr += tl.maximum(seq_len - 1, 0) // BLOCK_SIZE
    block = tl.load(table_ptr, mask=length > 0, other=0)
    slot = tl.load(request_ptr, mask=exists, other=-1)
    verifies, prefills = (length > 0) & (slot >= 0), (length > 0) & (slot < 0)
    tl.store(starts_ptr + row, first, mask=exists)
    tl.store(starts_ptr + row + 1, first + length, mask=row == rows - 1)
    tl.store(blocks_ptr + row, tl.where(verifies, block, 0), mask=exists)
    tl.store(count_ptr, tl.max(tl.where(verifies, row + 1, 0)))

    base = tl.load(request_ptr + _BASE, mask=verifies, other=0)
    size = tl.load(request_ptr + _SIZE, mask=verifies, other=1)
    interval = tl.load(request_ptr + _INTERVAL, mask=verifies, other=1)
    has_pending = tl.load(request_ptr + _HAS_PENDING, mask=verifies, other=0) != 0
    folded = tl.where(has_pending, tl.load(folded_ptr + slot, mask=has_pending, other=0), computed)
    rings.store_ring(rings_ptr, row, slot, base, size, interval, folded, computed, exists)

    index = tl.cumsum(prefills.to(tl.int32)) - 1
    chunks = tl.where(prefills, tl.cdiv(length, _CHUNK), 0)
    checkpoint = tl.load(request_ptr + _CHECKPOINT, mask=prefills, other=0)
    prefill_ptr = prefills_ptr + index * 8
    tl.store(prefill_ptr, first, mask=prefills)
    tl.store(prefill_ptr + 1, length, mask=prefills)
    tl.store(prefill_ptr + 2, block, mask=prefills)
    tl.store(prefill_ptr + 3, ((computed > 0) & (block != 0)).to(tl.int32), mask=prefills)
    tl.store(prefill_ptr + 4, checkpoint, mask=prefills)
    checkpoint_block = tl.load(request_ptr + _CHECKPOINT_BLOCK, mask=prefills, other=0)
    tl.store(prefill_ptr + 5, checkpoint_block, mask=prefills)
    tl.store(counts_ptr, tl.sum(prefills.to(tl.int32)))
    tl.store(counts_ptr + 1, tl.sum(chunks))
    first_chunk = tl.cumsum(chunks) - chunks
    for chunk in range(tl.max(chunks)):
        tl.store(chunks_ptr + (first_chunk + chunk) * 2, index, mask=chunk < chunks)
        tl.store(chunks_ptr + (first_chunk + chunk) * 2 + 1, chunk * _CHUNK, mask=chunk < chunks)


def fill_layout(
    requests: torch.Tensor,  # [rows, COLUMNS]
    query_start_loc: torch.Tensor,  # [rows + 1]
    seq_lens: torch.Tensor,  # [rows], with every draft of this step
    block_table: torch.Tensor,  # [rows, columns]
    block_size: int | None,  # None without prefix caching.
    folded: torch.Tensor,  # [slots]: the tokens that each ring's state holds
    layout: BatchLayout,
) -> None:
    rows, prefills, max_num_seqs = layout.rows, layout.prefills, layout.rows.blocks.shape[0]
    assert requests.shape[0] <= max_num_seqs
    block_r = max(32, 1 << (max_num_seqs - 1).bit_length())
    _fill_layout_kernel[(1,)](
        requests_ptr=requests, query_start_loc_ptr=query_start_loc, seq_lens_ptr=seq_lens,
        block_table_ptr=block_table, folded_ptr=folded, starts_ptr=rows.query_start_loc,
        blocks_ptr=rows.blocks, rings_ptr=rows.rings, count_ptr=rows.count,
        counts_ptr=prefills.counts, prefills_ptr=prefills.rows, chunks_ptr=prefills.chunks,
        table_row_stride=block_table.stride(0), rows=requests.shape[0],
        BLOCK_SIZE=block_size, COLUMNS=COLUMNS, BLOCK_R=block_r, num_warps=min(block_r // 32, 16),
    )  # fmt: skip


@triton.jit
def load_prefill(prefills_ptr: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load a prefill's row of the layout. Block 0 is never read or written."""
    prefill_ptr = prefills_ptr + index * 8
    first, length = tl.load(prefill_ptr).to(tl.int64), tl.load(prefill_ptr + 1)
    block, has_state = tl.load(prefill_ptr + 2).to(tl.int64), tl.load(prefill_ptr + 3) != 0
    checkpoint, checkpoint_block = tl.load(prefill_ptr + 4), tl.load(prefill_ptr + 5).to(tl.int64)
    return first, length, block, has_state, checkpoint, checkpoint_block


@triton.jit
def load_chunk(
    prefills_ptr: tl.tensor, chunks_ptr: tl.tensor, chunk: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Load the chunk's CHUNK tokens, and which of them its prefill has."""
    prefill_ptr = prefills_ptr + tl.load(chunks_ptr + chunk * 2) * 8
    step = tl.load(chunks_ptr + chunk * 2 + 1) + tl.arange(0, _CHUNK)
    return tl.load(prefill_ptr).to(tl.int64) + step, step < tl.load(prefill_ptr + 1)


def chunk_programs(tokens: int) -> int:
    """Count the programs for a few prefills of so many tokens. They loop over further chunks."""
    return tokens // CHUNK + 4
