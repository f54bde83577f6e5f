"""A batch's layout, made on the device into fixed buffers, so that one graph serves any batch.

It holds each row's block and ring, the lists of the prefills and of their chunks, and what the
commit needs. One launch fills every cache group's.
"""

from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np
import torch
import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops import rings
from vllm_overlay.recoverssm.ops.rings import FOLD_INTERVAL
from vllm_overlay.recoverssm.ops.stack import Stack, in_entry
from vllm_overlay.recoverssm.ops.tensors import CHUNK, Prefills, VerifyRows

# The columns of what the host says about each row. Each group then adds one: the block that the
# scheduler has set aside for the checkpoint.
INDEX = 0  # vLLM's index of the request, or -1 for padding and in a dummy batch.
VERIFIES = 1
BASE, SIZE, INTERVAL = 2, 3, 4  # Its ring.
HAS_PENDING = 5  # Whether records of earlier steps may wait in the ring.
IN_PROMPT = 6  # If so, its drafts are placeholders.
CHECKPOINT = 7  # Tokens of a prefill after which the prefix cache wants a state, or 0.
COLUMNS = 8
MOVE_COLUMNS, _STEP_COLUMNS = 12, tl.constexpr(10)
_VERIFIES, _BASE, _SIZE, _INTERVAL = map(tl.constexpr, (VERIFIES, BASE, SIZE, INTERVAL))
_HAS_PENDING, _IN_PROMPT, _CHECKPOINT = map(tl.constexpr, (HAS_PENDING, IN_PROMPT, CHECKPOINT))
_COLUMNS, _CHUNK = tl.constexpr(COLUMNS), tl.constexpr(CHUNK)


@dataclass(frozen=True)
class RecordPool:
    """A slot of records for each of so many requests. The first `rings` slots are rings."""

    requests: int
    rings: int
    max_query_len: int

    @classmethod
    def within(cls, budget: float, requests: int, max_query_len: int, extra: float = 0) -> Self:
        """Make as many rings as a budget of so many records allows. Each costs `extra` more."""
        spare = max(0.0, budget - requests * max_query_len) / (FOLD_INTERVAL - 1 + extra)
        return cls(requests, int(min(requests, spare)), max_query_len)

    @property
    def records(self) -> int:
        return self.requests * self.max_query_len + self.rings * (FOLD_INTERVAL - 1)

    def table(self) -> np.ndarray:
        """Return each slot's row for `fill_layouts`, as if request i verified in slot i."""
        is_ring = np.arange(self.requests) < self.rings
        table = np.zeros((self.requests, COLUMNS), dtype=np.int32)
        table[:, INDEX], table[:, VERIFIES] = np.arange(self.requests), 1
        table[:, INTERVAL] = np.where(is_ring, FOLD_INTERVAL, 1)
        table[:, SIZE] = table[:, INTERVAL] - 1 + self.max_query_len
        table[:, BASE] = table[:, SIZE].cumsum() - table[:, SIZE]
        return table


@dataclass(frozen=True)
class BatchLayout:
    """One cache group's. Its parts lie in one buffer, and have room for the largest batch."""

    rows: VerifyRows
    prefills: Prefills
    # Each request's last step, by its index: a pipeline rank commits it some steps later.
    steps: torch.Tensor
    moves: torch.Tensor  # By the commit's rows, as `moves.py` describes.

    @classmethod
    def allocate(cls, rows: int, tokens: int, device: torch.device) -> Self:
        shapes = [(rows + 1,), (rows,), (rows, rings.COLUMNS), (1,)]
        shapes += [(2,), (rows, 8), (3 * rows + tokens // CHUNK, 2)]
        shapes += [(rows, _STEP_COLUMNS.value), (rows, MOVE_COLUMNS)]
        sizes = [-(-prod(shape) // 4) * 4 for shape in shapes]
        buffers = torch.zeros(sum(sizes), dtype=torch.int32, device=device).split(sizes)
        parts = [b[: prod(shape)].view(shape) for b, shape in zip(buffers, shapes, strict=True)]
        return cls(VerifyRows(*parts[:4]), Prefills(*parts[4:7]), *parts[7:])

    def first_rows(self, rows: int, *, persistent: bool = False) -> VerifyRows:
        """Size a grid for so many rows. A `persistent` one loops over all that the batch has."""
        every = self.rows
        count = every.count if persistent else None
        return VerifyRows(every.query_start_loc, every.blocks[:rows], every.rings, count)


@triton.jit(do_not_specialize=["rows", "table_row_stride"])
def _fill_layouts_kernel(
    requests_ptr: tl.tensor, query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor,
    offsets_ptr: tl.tensor, block_table_ptr: tl.tensor, folded_ptr: tl.tensor,
    starts_ptr: tl.tensor, blocks_ptr: tl.tensor, rings_ptr: tl.tensor, count_ptr: tl.tensor,
    counts_ptr: tl.tensor, prefills_ptr: tl.tensor, chunks_ptr: tl.tensor, steps_ptr: tl.tensor,
    table_row_stride: tl.tensor, rows: tl.tensor, BLOCK_SIZE: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    group, row = tl.program_id(0), tl.arange(0, BLOCK_R)
    own_ptr = offsets_ptr + group * 2
    exists, request_ptr = row < rows, requests_ptr + row * (_COLUMNS + tl.num_programs(0))
    first = tl.load(query_start_loc_ptr + row, mask=exists, other=0)
    length = tl.load(query_start_loc_ptr + row + 1, mask=exists, other=0) - first
    seq_len = tl.load(seq_lens_ptr + row, mask=exists, other=0)
    computed = tl.maximum(seq_len - length, 0)
    table_ptr = in_entry(block_table_ptr, own_ptr + 1) + row.to(tl.int64) * table_row_stride
    if BLOCK_SIZE is None:
        block = tl.load(table_ptr, mask=length > 0, other=0)
        first_block = block
    else:  # vLLM has copied the state to the column of the row's last token.
        last_column = tl.maximum(seq_len - 1, 0) // BLOCK_SIZE
        block = tl.load(table_ptr + last_column, mask=length > 0, other=0)
        first_block = tl.load(table_ptr + computed // BLOCK_SIZE, mask=length > 0, other=0)
    verifies = tl.load(request_ptr + _VERIFIES, mask=length > 0, other=0) != 0
    prefills = (length > 0) & ~verifies

    index = tl.load(request_ptr, mask=exists, other=-1)
    base = tl.load(request_ptr + _BASE, mask=verifies, other=0)
    size = tl.load(request_ptr + _SIZE, mask=verifies, other=1)
    interval = tl.load(request_ptr + _INTERVAL, mask=verifies, other=1)
    has_pending = tl.load(request_ptr + _HAS_PENDING, mask=verifies, other=0) != 0
    folded = tl.where(has_pending, tl.load(folded_ptr + index, mask=has_pending, other=0), computed)
    source = tl.where(verifies & (folded >= 0), block, 0)
    starts_ptr = in_entry(starts_ptr, own_ptr)
    tl.store(starts_ptr + row, first, mask=exists)
    tl.store(starts_ptr + row + 1, first + length, mask=row == rows - 1)
    tl.store(in_entry(blocks_ptr, own_ptr) + row, source, mask=exists)
    tl.store(in_entry(count_ptr, own_ptr), tl.max(tl.where(verifies, row + 1, 0)))
    ring, pending = (base, size, folded % size), computed - folded
    rings.store_ring(in_entry(rings_ptr, own_ptr), row, ring, pending, exists)
    known = (length == 1) | (tl.load(request_ptr + _IN_PROMPT, mask=exists, other=0) != 0)
    step = base, size, ring[2], pending, folded, interval, length, known, source, first_block
    step_ptr = in_entry(steps_ptr, own_ptr) + index * _STEP_COLUMNS
    for field in tl.static_range(_STEP_COLUMNS):
        tl.store(step_ptr + field, step[field].to(tl.int32), mask=index >= 0)

    number = tl.cumsum(prefills.to(tl.int32)) - 1
    checkpoint = tl.load(request_ptr + _CHECKPOINT, mask=prefills, other=0)
    checkpoint_block = tl.load(request_ptr + _COLUMNS + group, mask=prefills, other=0)
    # The state at the last block boundary before it is saved too, if that column has a block.
    boundary, boundary_block = tl.zeros_like(checkpoint), tl.zeros_like(checkpoint)
    if BLOCK_SIZE is not None:
        whole_blocks = (computed + checkpoint) // BLOCK_SIZE
        boundary = whole_blocks * BLOCK_SIZE - computed
        is_between = (boundary > 0) & (boundary < checkpoint)
        boundary_block = tl.load(table_ptr + whole_blocks - 1, mask=is_between, other=0)
        boundary = tl.where(boundary_block != 0, boundary, 0)
    has_state = (computed > 0) & (block != 0)
    prefill = (
        first,
        has_state,
        boundary,
        checkpoint,
        length,
        boundary_block,
        checkpoint_block,
        block,
    )
    prefill_ptr = in_entry(prefills_ptr, own_ptr) + number * 8
    for field in tl.static_range(8):
        tl.store(prefill_ptr + field, prefill[field].to(tl.int32), mask=prefills)
    chunks = tl.cdiv(boundary, _CHUNK) + tl.cdiv(checkpoint - boundary, _CHUNK)
    chunks += tl.cdiv(length - checkpoint, _CHUNK)
    chunks, counts_ptr = tl.where(prefills, chunks, 0), in_entry(counts_ptr, own_ptr)
    tl.store(counts_ptr, tl.sum(prefills.to(tl.int32)))
    tl.store(counts_ptr + 1, tl.sum(chunks))
    chunks_ptr = in_entry(chunks_ptr, own_ptr) + (tl.cumsum(chunks) - chunks) * 2
    for chunk in range(tl.max(chunks)):
        tl.store(chunks_ptr + chunk * 2, number, mask=chunk < chunks)
        tl.store(chunks_ptr + chunk * 2 + 1, chunk * _CHUNK, mask=chunk < chunks)


def group_tensors(layout: BatchLayout, block_table: torch.Tensor) -> list[torch.Tensor]:
    """List a group's tensors, in the order in which the kernels read their offsets."""
    return [layout.steps, block_table]


def fill_layouts(
    requests: torch.Tensor,  # [rows, COLUMNS + groups]
    query_start_loc: torch.Tensor,  # [rows + 1]
    seq_lens: torch.Tensor,  # [rows], with every draft of this step
    first: BatchLayout,
    block_table: torch.Tensor,  # [rows, columns], the first group's
    groups: Stack,  # Of `group_tensors`
    block_size: int | None,  # None without prefix caching.
    folded: torch.Tensor,  # [requests], as `moves.Progress` describes
) -> None:
    rows, prefills, max_num_seqs = first.rows, first.prefills, first.rows.blocks.shape[0]
    assert requests.shape[0] <= max_num_seqs and requests.shape[1] == COLUMNS + groups.entries
    block_r = max(32, 1 << (max_num_seqs - 1).bit_length())
    _fill_layouts_kernel[(groups.entries,)](
        requests_ptr=requests, query_start_loc_ptr=query_start_loc, seq_lens_ptr=seq_lens,
        offsets_ptr=groups.offsets, block_table_ptr=block_table, folded_ptr=folded,
        starts_ptr=rows.query_start_loc, blocks_ptr=rows.blocks, rings_ptr=rows.rings,
        count_ptr=rows.count, counts_ptr=prefills.counts, prefills_ptr=prefills.rows,
        chunks_ptr=prefills.chunks, steps_ptr=first.steps, table_row_stride=block_table.stride(0),
        rows=requests.shape[0], BLOCK_SIZE=block_size, BLOCK_R=block_r,
        num_warps=min(block_r // 32, 16),
    )  # fmt: skip


@triton.jit
def load_step(steps_ptr: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load these requests' last steps. `known` says that a step keeps one token, whatever comes."""
    step_ptr = steps_ptr + tl.maximum(index, 0) * _STEP_COLUMNS
    ring = tl.load(step_ptr), tl.load(step_ptr + 1), tl.load(step_ptr + 2)
    pending, folded = tl.load(step_ptr + 3), tl.load(step_ptr + 4)
    interval, length = tl.maximum(tl.load(step_ptr + 5), 1), tl.load(step_ptr + 6)
    known, source, first_block = tl.load(step_ptr + 7), tl.load(step_ptr + 8), tl.load(step_ptr + 9)
    return ring, pending, folded, interval, length, known != 0, source, first_block


@triton.jit
def load_prefill(prefills_ptr: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load a prefill's first token, length and block, whether it has a state, and its first part.

    It runs in up to three parts: to a block boundary, to its checkpoint, and to its end. Each has
    a block for its last state. Block 0 is never read or written.
    """
    prefill_ptr = prefills_ptr + index * 8
    first, has_state = tl.load(prefill_ptr).to(tl.int64), tl.load(prefill_ptr + 1) != 0
    first_part = (tl.load(prefill_ptr + 2) == 0).to(tl.int32) + (tl.load(prefill_ptr + 3) == 0)
    length, block = tl.load(prefill_ptr + 4), tl.load(prefill_ptr + 7).to(tl.int64)
    return first, length, block, has_state, first_part


@triton.jit
def load_part(prefills_ptr: tl.tensor, index: tl.tensor, part: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load the offsets at which a part starts and ends, and its block."""
    part_ptr = prefills_ptr + index * 8 + part
    start = tl.where(part > 0, tl.load(part_ptr + 1), 0)
    return start, tl.load(part_ptr + 2), tl.load(part_ptr + 5).to(tl.int64)


@triton.jit
def load_chunk(
    prefills_ptr: tl.tensor, chunks_ptr: tl.tensor, chunk: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Load CHUNK tokens, and which of them the chunk has. Chunks start anew in each part."""
    prefill_ptr = prefills_ptr + tl.load(chunks_ptr + chunk * 2) * 8
    offset, end = tl.load(chunks_ptr + chunk * 2 + 1), tl.load(prefill_ptr + 2)
    start = tl.zeros_like(end)
    for part in tl.static_range(1, 3):
        is_later, next_end = offset >= end, tl.load(prefill_ptr + 2 + part)
        offset -= tl.where(is_later, tl.cdiv(end - start, _CHUNK) * _CHUNK - (end - start), 0)
        start, end = tl.where(is_later, end, start), tl.where(is_later, next_end, end)
    step = offset + tl.arange(0, _CHUNK)
    return tl.load(prefill_ptr).to(tl.int64) + step, step < end


def chunk_programs(tokens: int) -> int:
    """Count the programs for a few prefills of so many tokens. They loop over further chunks."""
    return tokens // CHUNK + 6
