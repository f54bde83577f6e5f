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

from vllm_overlay.recoverssm.ops.tensors import Rows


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


@triton.jit(do_not_specialize=["rows"])
def _plan_kernel(
    num_sampled: tl.tensor, query_start_loc: tl.tensor, blocks: tl.tensor, block_table: tl.tensor,
    seq_lens: tl.tensor, moves: tl.tensor, origins: tl.tensor, rows: tl.tensor,
    table_stride: tl.tensor, block_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = row < rows
    length = tl.load(query_start_loc + row + 1, exists, 0) - tl.load(
        query_start_loc + row, exists, 0
    )
    sampled = tl.load(num_sampled + row, exists, 0).to(tl.int32)
    source = tl.where(length > 0, tl.load(blocks + row, exists, 0), 0)
    verified = source != 0
    # A one-token prompt chunk verifies and samples nothing, yet its token counts.
    accepted = tl.where(verified, tl.minimum(tl.maximum(sampled, 1), length), length)
    final, boundary, to_boundary = source, tl.zeros_like(source), tl.zeros_like(source)
    if block_table is not None:
        computed = tl.load(seq_lens + row, exists, 0) - length
        p_table = block_table + row.to(tl.int64) * table_stride
        final = tl.load(p_table + (computed + accepted - 1) // block_size, verified, 0)
        to_boundary = block_size - computed % block_size
        boundary = tl.load(p_table + computed // block_size, verified & (to_boundary < accepted), 0)
        tl.store(origins + row, computed + accepted - sampled, exists)
    p_move = moves + row * 5
    tl.store(p_move, source, exists)
    tl.store(p_move + 1, final, exists)
    tl.store(p_move + 2, accepted, exists)
    tl.store(p_move + 3, boundary, exists)
    tl.store(p_move + 4, to_boundary, exists)


def plan_commit(num_sampled: torch.Tensor, rows: Rows, paging: Paging | None, plan: Plan) -> None:
    """Fill the plan for as many rows as num_sampled has; padding rows come after those."""
    count = len(num_sampled)
    assert count <= min(len(rows.blocks), len(plan.moves))
    _plan_kernel[(triton.cdiv(count, 128),)](
        num_sampled, rows.query_start_loc, rows.blocks,
        paging and paging.block_table, paging and paging.seq_lens, plan.moves, plan.origins,
        count, paging.block_table.stride(0) if paging else 0, paging.block_size if paging else 0,
        BLOCK=128,
    )  # fmt: skip
