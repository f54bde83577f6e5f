"""A commit's state moves: how many tokens each row keeps, and in which blocks.

With prefix caching, column c of the block table must end up with the state after
(c + 1) * block_size tokens. Before the step vLLM copies the state to the column of the row's last
token. Rejected drafts may take it back a column, and accepted ones may carry it past a boundary.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class Paging:
    """The blocks that states go to under prefix caching. Without it a state stays in its block."""

    block_table: torch.Tensor  # [rows, columns]
    seq_lens: torch.Tensor  # [rows], with every draft of this step
    block_size: int


@dataclass(frozen=True)
class StateMoves:
    # [rows, 5]: source block, final block, accepted, boundary block, tokens up to that boundary.
    table: torch.Tensor
    # [rows]: the row's new length less its num_sampled. vLLM adds num_sampled back to find the
    # state's column, so this undoes the difference between sampled and accepted.
    num_computed_tokens: torch.Tensor

    @classmethod
    def allocate(cls, rows: int, device: torch.device) -> Self:
        table = torch.empty(rows, 5, dtype=torch.int32, device=device)
        return cls(table, table.new_empty(rows))


@triton.jit
def load_move(moves_ptr: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    move_ptr = moves_ptr + row * 5
    source, final = tl.load(move_ptr).to(tl.int64), tl.load(move_ptr + 1).to(tl.int64)
    accepted, boundary = tl.load(move_ptr + 2), tl.load(move_ptr + 3).to(tl.int64)
    return source, final, accepted, boundary, tl.load(move_ptr + 4)


@triton.jit
def find_move(
    num_sampled_ptr: tl.tensor, query_start_loc_ptr: tl.tensor, blocks_ptr: tl.tensor,
    block_table_ptr: tl.tensor, seq_lens_ptr: tl.tensor, moves_ptr: tl.tensor,
    num_computed_ptr: tl.tensor, table_row_stride: tl.tensor, block_size: tl.tensor, row: tl.tensor,
    writes: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the row's move as `load_move` will give it, and store it if this program `writes`."""
    length = tl.load(query_start_loc_ptr + row + 1) - tl.load(query_start_loc_ptr + row)
    sampled = tl.load(num_sampled_ptr + row).to(tl.int32)
    source = tl.where(length > 0, tl.load(blocks_ptr + row), 0)
    verified = source != 0
    # A one-token prompt chunk verifies and samples nothing, yet its token counts.
    accepted = tl.where(verified, tl.minimum(tl.maximum(sampled, 1), length), length)
    final, boundary, to_boundary = source, tl.zeros_like(source), tl.zeros_like(source)
    if block_table_ptr is not None:
        computed = tl.load(seq_lens_ptr + row) - length
        table_ptr = block_table_ptr + row.to(tl.int64) * table_row_stride
        final = tl.load(table_ptr + (computed + accepted - 1) // block_size, mask=verified, other=0)
        to_boundary = block_size - computed % block_size
        crosses = verified & (to_boundary < accepted)
        boundary = tl.load(table_ptr + computed // block_size, mask=crosses, other=0)
        tl.store(num_computed_ptr + row, computed + accepted - sampled, mask=writes)
    move_ptr = moves_ptr + row * 5
    tl.store(move_ptr, source, mask=writes)
    tl.store(move_ptr + 1, final, mask=writes)
    tl.store(move_ptr + 2, accepted, mask=writes)
    tl.store(move_ptr + 3, boundary, mask=writes)
    tl.store(move_ptr + 4, to_boundary, mask=writes)
    return source.to(tl.int64), final.to(tl.int64), accepted, boundary.to(tl.int64), to_boundary
