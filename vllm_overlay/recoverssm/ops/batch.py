"""A batch's plan, made on the device into fixed buffers, so that one graph serves any batch.

It holds each row's block and ring, and the lists of the prefills and of their chunks.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops import rings
from vllm_overlay.recoverssm.ops.tensors import CHUNK, Prefills, Rows

# The columns of what the host says about each row.
SLOT = 0  # The row's entry in `folded`, or -1 if it does not verify.
BASE, SIZE, INTERVAL = 1, 2, 3  # Its ring.
WAITS = 4  # Whether records of earlier steps may wait in the ring.
CHECKPOINT = 5  # Tokens of a prefill after which the prefix cache wants a state, or 0.
CHECKPOINT_BLOCK = 6  # The block that the scheduler has set aside for it, in this cache group.
COLUMNS = 7
_CHUNK = tl.constexpr(CHUNK)


@dataclass(frozen=True)
class BatchPlan:
    rows: Rows  # With room for the largest batch.
    prefills: Prefills

    @classmethod
    def allocate(cls, rows: int, tokens: int, device: torch.device) -> Self:
        def integers(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        return cls(
            Rows(integers(rows + 1), integers(rows), integers(rows, rings.COLUMNS), integers(1)),
            Prefills(integers(2), integers(rows, 8), integers(rows + tokens // CHUNK, 2)),
        )

    def first_rows(self, rows: int, *, counted: bool = False) -> Rows:
        """A grid for so many rows. With `counted`, it loops over as many as the batch has."""
        every = self.rows
        count = every.count if counted else None
        return Rows(every.query_start_loc, every.blocks[:rows], every.rings, count)


@triton.jit(do_not_specialize=["rows", "table_row_stride"])
def _plan_batch_kernel(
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

    base = tl.load(request_ptr + 1, mask=verifies, other=0)
    size = tl.load(request_ptr + 2, mask=verifies, other=1)
    interval = tl.load(request_ptr + 3, mask=verifies, other=1)
    waits = tl.load(request_ptr + 4, mask=verifies, other=0) != 0
    folded = tl.where(waits, tl.load(folded_ptr + slot, mask=waits, other=0), computed)
    rings.store_ring(rings_ptr, row, slot, base, size, interval, folded, computed, exists)

    index, chunks = (
        tl.cumsum(prefills.to(tl.int32)) - 1,
        tl.where(prefills, tl.cdiv(length, _CHUNK), 0),
    )
    checkpoint = tl.load(request_ptr + 5, mask=prefills, other=0)
    prefill_ptr = prefills_ptr + index * 8
    tl.store(prefill_ptr, first, mask=prefills)
    tl.store(prefill_ptr + 1, length, mask=prefills)
    tl.store(prefill_ptr + 2, block, mask=prefills)
    tl.store(prefill_ptr + 3, ((computed > 0) & (block != 0)).to(tl.int32), mask=prefills)
    tl.store(prefill_ptr + 4, checkpoint, mask=prefills)
    tl.store(prefill_ptr + 5, tl.load(request_ptr + 6, mask=prefills, other=0), mask=prefills)
    tl.store(counts_ptr, tl.sum(prefills.to(tl.int32)))
    tl.store(counts_ptr + 1, tl.sum(chunks))
    first_chunk = tl.cumsum(chunks) - chunks
    for chunk in range(tl.max(chunks)):
        tl.store(chunks_ptr + (first_chunk + chunk) * 2, index, mask=chunk < chunks)
        tl.store(chunks_ptr + (first_chunk + chunk) * 2 + 1, chunk * _CHUNK, mask=chunk < chunks)


def plan_batch(
    requests: torch.Tensor,  # [rows, COLUMNS]
    query_start_loc: torch.Tensor,  # [rows + 1]
    seq_lens: torch.Tensor,  # [rows], with every draft of this step
    block_table: torch.Tensor,  # [rows, columns]
    block_size: int | None,  # None without prefix caching.
    folded: torch.Tensor,  # [slots]: the tokens that each ring's state holds
    plan: BatchPlan,
) -> None:
    rows, prefills, most_rows = plan.rows, plan.prefills, plan.rows.blocks.shape[0]
    assert requests.shape[0] <= most_rows
    block_r = max(32, 1 << (most_rows - 1).bit_length())
    _plan_batch_kernel[(1,)](
        requests_ptr=requests, query_start_loc_ptr=query_start_loc, seq_lens_ptr=seq_lens,
        block_table_ptr=block_table, folded_ptr=folded, starts_ptr=rows.query_start_loc,
        blocks_ptr=rows.blocks, rings_ptr=rows.rings, count_ptr=rows.count,
        counts_ptr=prefills.counts, prefills_ptr=prefills.rows, chunks_ptr=prefills.chunks,
        table_row_stride=block_table.stride(0), rows=requests.shape[0],
        BLOCK_SIZE=block_size, COLUMNS=COLUMNS, BLOCK_R=block_r, num_warps=min(block_r // 32, 16),
    )  # fmt: skip


@triton.jit
def load_prefill(prefills_ptr: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """First token, length, block, whether it has a state, the checkpoint's offset and its block.

    Block 0 is never read or written.
    """
    prefill_ptr = prefills_ptr + index * 8
    first, length = tl.load(prefill_ptr).to(tl.int64), tl.load(prefill_ptr + 1)
    block, resumes = tl.load(prefill_ptr + 2).to(tl.int64), tl.load(prefill_ptr + 3) != 0
    checkpoint, checkpoint_block = tl.load(prefill_ptr + 4), tl.load(prefill_ptr + 5).to(tl.int64)
    return first, length, block, resumes, checkpoint, checkpoint_block


@triton.jit
def load_chunk(
    prefills_ptr: tl.tensor, chunks_ptr: tl.tensor, chunk: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The chunk's CHUNK tokens, and which of them its prefill has."""
    prefill_ptr = prefills_ptr + tl.load(chunks_ptr + chunk * 2) * 8
    step = tl.load(chunks_ptr + chunk * 2 + 1) + tl.arange(0, _CHUNK)
    return tl.load(prefill_ptr).to(tl.int64) + step, step < tl.load(prefill_ptr + 1)


def chunk_programs(tokens: int) -> int:
    """Enough for a few prefills of so many tokens in all. Programs loop over any further chunks."""
    return tokens // CHUNK + 4
