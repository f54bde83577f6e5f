"""The commit's plan: how many tokens each row keeps, and in which blocks.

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
    """Where states go under prefix caching. Without it a state stays in its block."""

    block_table: torch.Tensor  # [rows, columns]
    seq_lens: torch.Tensor  # [rows], with every draft of this step
    block_size: int


@dataclass(frozen=True)
class Plan:
    # [rows, 5]: source block, final block, accepted, boundary block, tokens up to that boundary.
    moves: torch.Tensor
    # [rows]: the row's new length less its num_sampled. vLLM adds num_sampled back to find the
    # state's column, so this undoes the difference between sampled and accepted.
    origins: torch.Tensor

    @classmethod
    def allocate(cls, rows: int, device: torch.device) -> Self:
        moves = torch.empty(rows, 5, dtype=torch.int32, device=device)
        return cls(moves, moves.new_empty(rows))


@triton.jit
def load_move(moves: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    p_move = moves + row * 5
    source, final = tl.load(p_move).to(tl.int64), tl.load(p_move + 1).to(tl.int64)
    return source, final, tl.load(p_move + 2), tl.load(p_move + 3).to(tl.int64), tl.load(p_move + 4)


@triton.jit
def plan_move(
    num_sampled: tl.tensor, query_start_loc: tl.tensor, blocks: tl.tensor, block_table: tl.tensor,
    seq_lens: tl.tensor, moves: tl.tensor, origins: tl.tensor, table_stride: tl.tensor,
    block_size: tl.tensor, row: tl.tensor, writes: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The row's move, as load_move will give it. One program of each row writes it to the plan."""
    length = tl.load(query_start_loc + row + 1) - tl.load(query_start_loc + row)
    sampled = tl.load(num_sampled + row).to(tl.int32)
    source = tl.where(length > 0, tl.load(blocks + row), 0)
    verified = source != 0
    # A one-token prompt chunk verifies and samples nothing, yet its token counts.
    accepted = tl.where(verified, tl.minimum(tl.maximum(sampled, 1), length), length)
    final, boundary, to_boundary = source, tl.zeros_like(source), tl.zeros_like(source)
    if block_table is not None:
        computed = tl.load(seq_lens + row) - length
        p_table = block_table + row.to(tl.int64) * table_stride
        final = tl.load(p_table + (computed + accepted - 1) // block_size, verified, 0)
        to_boundary = block_size - computed % block_size
        boundary = tl.load(p_table + computed // block_size, verified & (to_boundary < accepted), 0)
        tl.store(origins + row, computed + accepted - sampled, writes)
    p_move = moves + row * 5
    tl.store(p_move, source, writes)
    tl.store(p_move + 1, final, writes)
    tl.store(p_move + 2, accepted, writes)
    tl.store(p_move + 3, boundary, writes)
    tl.store(p_move + 4, to_boundary, writes)
    return source.to(tl.int64), final.to(tl.int64), accepted, boundary.to(tl.int64), to_boundary
