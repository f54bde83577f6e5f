"""A commit's state moves: how many tokens each row keeps, and in which blocks.

With prefix caching, column c of the block table must end up with the state after
(c + 1) * block_size tokens. Before the step vLLM copies the state to the column of the row's last
token. Rejected drafts may take it back a column, and accepted ones may carry it past a boundary.

A request with an end state stops at its last token. Its page then holds the conv and SSM states of
its last fold, and a step that async scheduling runs past the end leaves the page alone.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops import layout
from vllm_overlay.recoverssm.ops.layout import BatchLayout
from vllm_overlay.recoverssm.ops.stack import Stack, in_entry
from vllm_overlay.recoverssm.ops.tensors import ENDING_COLUMNS

_COLUMNS, _ENDING_COLUMNS = tl.constexpr(layout.MOVE_COLUMNS), tl.constexpr(ENDING_COLUMNS)


@dataclass(frozen=True)
class Samples:
    """What the sampler made of a step's rows."""

    indices: torch.Tensor  # [rows]: each row's request, or -1 to skip it
    counts: torch.Tensor  # [rows]
    tokens: torch.Tensor | None = None  # [rows, 1 + drafts]. Only end states need them.
    # If set, only the rows whose outcome was known beforehand, or only the others.
    known: bool | None = None


@dataclass(frozen=True)
class Progress:
    """What a commit reads and updates for each request."""

    folded: torch.Tensor  # The tokens that its page holds, or -1 once it has ended.
    num_accepted: torch.Tensor  # vLLM's offset into the conv state, which must be 1.
    columns: torch.Tensor | None = None  # vLLM's column of the running state, with prefix caching.
    # [requests, ENDING_COLUMNS]: its place among the saved conv states or -1, and its `Ending`.
    endings: torch.Tensor | None = None


@triton.jit
def load_conv_move(moves_ptr: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load three blocks, the row's tokens up to the end, the boundary and the fold, and its end."""
    move_ptr = moves_ptr + row * _COLUMNS
    source, final = tl.load(move_ptr).to(tl.int64), tl.load(move_ptr + 1).to(tl.int64)
    boundary, accepted = tl.load(move_ptr + 2).to(tl.int64), tl.load(move_ptr + 3)
    pending = tl.load(move_ptr + 9)
    to_boundary, to_fold = tl.load(move_ptr + 4) - pending, tl.load(move_ptr + 5) - pending
    place, ends = tl.load(move_ptr + 10).to(tl.int64), tl.load(move_ptr + 11) != 0
    return source, final, boundary, accepted, to_boundary, to_fold, place, ends


@triton.jit
def load_ssm_move(moves_ptr: tl.tensor, row: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load the source, the final or else the boundary block, the records for it, and the ring."""
    move_ptr = moves_ptr + row * _COLUMNS
    target, count = tl.load(move_ptr + 2 - last), tl.load(move_ptr + 4 + last)
    ring = tl.load(move_ptr + 6), tl.load(move_ptr + 7), tl.load(move_ptr + 8)
    return tl.load(move_ptr), target, count, ring


@triton.jit
def _stop_at_the_end(
    ending_ptr: tl.tensor, tokens_ptr: tl.tensor, computed: tl.tensor, accepted: tl.tensor,
    interval: tl.tensor, has_end_state: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the tokens to keep, and whether the request ends. `Ending.state_length` mirrors it."""
    prefilled = tl.load(ending_ptr + 1, mask=has_end_state, other=0)
    max_length = tl.load(ending_ptr + 2, mask=has_end_state, other=0)
    block_size = tl.load(ending_ptr + 3, mask=has_end_state, other=1)
    column = tl.arange(0, _ENDING_COLUMNS)[None, :]
    is_stop_token = has_end_state[:, None] & (column >= 4)
    stop_tokens = tl.load(ending_ptr[:, None] + column, mask=is_stop_token, other=-1)
    kept = max_length - 1 - computed  # The last token is sampled, and not computed.
    for position in range(tl.max(tl.where(has_end_state, accepted, 0))):
        is_sampled = has_end_state & (position < accepted)
        token = tl.load(tokens_ptr + position, mask=is_sampled, other=-2)
        stops = tl.max((stop_tokens == token[:, None]).to(tl.int32), axis=1) > 0
        kept = tl.where(stops, tl.minimum(kept, position + 1), kept)
    end = computed + kept
    ends = has_end_state & (kept > 0) & (kept <= accepted)
    ends &= (end // interval * interval > prefilled) & ((end + 1) % block_size != 0)
    return tl.where(ends, kept, accepted), ends


@triton.jit(do_not_specialize=["rows", "tokens_row_stride"])
def _find_moves_kernel(
    offsets_ptr: tl.tensor, steps_ptr: tl.tensor, moves_ptr: tl.tensor, indices_ptr: tl.tensor,
    counts_ptr: tl.tensor, tokens_ptr: tl.tensor, folded_ptr: tl.tensor,
    num_accepted_ptr: tl.tensor, columns_ptr: tl.tensor, endings_ptr: tl.tensor,
    tokens_row_stride: tl.tensor, rows: tl.tensor,
    BLOCK_SIZE: tl.constexpr, KNOWN: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    offset_ptr = offsets_ptr + tl.program_id(1) * 2
    row = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)
    exists, is_first_group = row < rows, tl.program_id(1) == 0
    index = tl.load(indices_ptr + row, mask=exists, other=-1)
    step = layout.load_step(in_entry(steps_ptr, offset_ptr), index)
    ring, pending, folded, interval, length, known, source, first_block = step
    verified, computed = (index >= 0) & (source != 0), folded + pending
    if KNOWN is not None:
        verified &= known == KNOWN
    # A one-token prompt chunk verifies and samples nothing, yet its token counts.
    sampled = tl.load(counts_ptr + row, mask=exists, other=0).to(tl.int32)
    accepted = tl.minimum(tl.maximum(sampled, 1), length)

    place, ends = tl.full([BLOCK_R], -1, tl.int32), row < 0
    if endings_ptr is not None:
        ending_ptr = endings_ptr + index * _ENDING_COLUMNS
        place = tl.load(ending_ptr, mask=verified & (interval > 1), other=-1)
        tokens_ptr += row * tokens_row_stride
        accepted, ends = _stop_at_the_end(
            ending_ptr, tokens_ptr, computed, accepted, interval, place >= 0
        )
    target = tl.maximum((computed + accepted) // interval * interval, folded)
    tl.store(folded_ptr + index, tl.where(ends, -1, target), mask=verified & is_first_group)
    tl.store(num_accepted_ptr + index, 1, mask=(index >= 0) & is_first_group)

    final, boundary, to_boundary = source, tl.zeros_like(source), accepted
    if BLOCK_SIZE is not None:
        to_boundary = BLOCK_SIZE - computed % BLOCK_SIZE
        final = tl.where(to_boundary < accepted, source, first_block)
        boundary = tl.where(to_boundary < accepted, first_block, 0)
        column = (computed + accepted - 1) // BLOCK_SIZE
        tl.store(columns_ptr + index, column, mask=verified & is_first_group)
    move = (
        source, tl.where(verified, final, 0), tl.where(verified, boundary, 0), accepted,
        pending + to_boundary, target - folded, ring[0], ring[1], ring[2], pending, place, ends,
    )  # fmt: skip
    move_ptr = in_entry(moves_ptr, offset_ptr) + row * _COLUMNS
    for field in tl.static_range(_COLUMNS):
        tl.store(move_ptr + field, move[field].to(tl.int32), mask=exists)


def find_moves(
    first: BatchLayout,
    groups: Stack,  # As `fill_layouts` took it.
    samples: Samples,
    progress: Progress,
    block_size: int | None,  # None without prefix caching.
) -> None:
    """Fill each group's `moves` from its `steps`, and advance the requests."""
    rows, block_r = samples.indices.shape[0], 128
    tokens = None if progress.endings is None else samples.tokens
    assert rows <= first.moves.shape[0] and (tokens is None or tokens.stride(1) == 1)
    _find_moves_kernel[-(-rows // block_r), groups.entries](
        offsets_ptr=groups.offsets, steps_ptr=first.steps, moves_ptr=first.moves,
        indices_ptr=samples.indices, counts_ptr=samples.counts, tokens_ptr=tokens,
        folded_ptr=progress.folded, num_accepted_ptr=progress.num_accepted,
        columns_ptr=progress.columns, endings_ptr=progress.endings,
        tokens_row_stride=0 if tokens is None else tokens.stride(0), rows=rows,
        BLOCK_SIZE=block_size, KNOWN=samples.known, BLOCK_R=block_r,
    )  # fmt: skip
