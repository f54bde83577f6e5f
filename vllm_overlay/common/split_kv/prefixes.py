"""Split-KV decode attention: the device finds the rows whose block tables start alike.

Each row is linked to the earlier row with which it has the most blocks in common. The links form
trees, and a cut through a tree gives its *groups*. The rows of a group that one program takes are a
*team*. A team reads its prefix once, and each of its rows reads only the rest.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl

# Rows that one cut leaves out may find a group in the next.
_CUTS = tl.constexpr(3)
# More tiles than any sequence has.
_ENDLESS = tl.constexpr(2**24)


@dataclass(frozen=True)
class SharingRule:
    block_size: int
    team: int  # The most rows in one; at least 2.
    items: int  # About how many the teams of a batch get.
    shortest: int  # Tokens that a prefix needs.
    least_saving: int  # Tokens that a batch must save, or nothing is shared.

    def most_teams(self, rows: int) -> int:
        """Pairs need the most, or groups of three where a team holds two."""
        return rows * 2 // 3 if self.team == 2 else rows // 2


@dataclass(frozen=True)
class Sharing:
    """What a schedule with teams holds beside its items."""

    links: torch.Tensor  # [rows, 3]: the earlier row, the tiles in common, and the tree.
    members: torch.Tensor  # [rows, 4]: the spans of the rows in groups, group by group.
    slots: torch.Tensor  # [items, 2]: where a row's item puts its result; the row's shared parts.

    @classmethod
    def allocate(cls, rows: int, items: int, device: torch.device | None) -> Self:
        shapes = (rows, 3), (rows, 4), (items, 2)
        return cls(*(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes))


@triton.jit
def _past_blocks(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor,
    most_queries: tl.tensor, block_size: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A decode row's whole blocks before its query tokens. They need no causal mask."""
    first_token = tl.load(query_start_loc_ptr + row, mask=mask, other=0)
    queries = tl.load(query_start_loc_ptr + row + 1, mask=mask, other=0) - first_token
    past = tl.maximum(tl.load(seq_lens_ptr + row, mask=mask, other=0) - queries, 0)
    return tl.where((queries > 0) & (queries <= most_queries), past // block_size, 0)


@triton.jit(do_not_specialize=["table_row_stride", "most_queries", "block_size", "tile", "least"])
def _link_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, block_table_ptr: tl.tensor,
    links_ptr: tl.tensor, table_row_stride: tl.tensor, most_queries: tl.tensor,
    block_size: tl.tensor, tile: tl.tensor, least: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, other = tl.program_id(0), tl.arange(0, BLOCK)
    row_ptr = block_table_ptr + row.to(tl.int64) * table_row_stride
    other_ptrs = block_table_ptr + other.to(tl.int64) * table_row_stride
    own = _past_blocks(query_start_loc_ptr, seq_lens_ptr, row, row >= 0, most_queries, block_size)
    high = _past_blocks(
        query_start_loc_ptr, seq_lens_ptr, other, other < row, most_queries, block_size
    )
    high = tl.minimum(high, own)
    tree = tl.load(row_ptr + least - 1, mask=own >= least, other=0)
    related = tl.load(other_ptrs + least - 1, mask=high >= least, other=-1) == tree
    low, high = tl.where(related, least, 0), tl.where(related, high, 0)
    # In a prefix cache, tables that agree in one place agree before it. So bisect...
    while tl.max(high - low) > 0:
        middle, unsure = (low + high + 1) // 2, low < high
        ours = tl.load(row_ptr + middle - 1, mask=unsure, other=0)
        same = tl.load(other_ptrs + middle - 1, mask=unsure, other=0) == ours
        low, high = tl.where(same, middle, low), tl.where(same, high, middle - 1)
    likely = tl.max(low)
    parent = tl.min(tl.where(low == likely, other, row))
    # ...and then compare every block, so that any table gives a right answer.
    common, parent_ptr = likely, block_table_ptr + parent.to(tl.int64) * table_row_stride
    for start in range(0, likely, 512):
        block = start + tl.arange(0, 512)
        mine = tl.load(row_ptr + block, mask=block < likely, other=0)
        differs = tl.load(parent_ptr + block, mask=block < likely, other=0) != mine
        common = tl.minimum(common, tl.min(tl.where(differs, block, likely)))
    tl.store(links_ptr + row * 3, parent)
    tl.store(links_ptr + row * 3 + 1, tl.where(common >= least, common * block_size // tile, 0))
    tl.store(links_ptr + row * 3 + 2, tree)


def link_rows(
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    most_queries: int,
    tile: int,
    rule: SharingRule,
    links: torch.Tensor,
) -> None:
    if len(seq_lens) == 1:  # No one reads the first row's link.
        return
    block = max(32, triton.next_power_of_2(len(links)))
    _link_kernel[(len(seq_lens),)](
        query_start_loc_ptr=query_start_loc, seq_lens_ptr=seq_lens, block_table_ptr=block_table,
        links_ptr=links, table_row_stride=block_table.stride(0), most_queries=most_queries,
        block_size=rule.block_size, tile=tile, least=triton.cdiv(rule.shortest, rule.block_size),
        BLOCK=block, num_warps=min(block // 32, 4),
    )  # fmt: skip


@triton.jit
def _peers(key: tl.tensor, value: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """Over the rows with a row's key: how many there are, how many come before it, the first,
    how many have at least its value, and their largest value."""
    row = tl.arange(0, key.shape[0])
    size, rank, at_least = tl.zeros_like(row), tl.zeros_like(row), tl.zeros_like(row)
    first, largest = row, value
    for start in range(0, rows, 16):
        other = start + tl.arange(0, 16)
        peer = tl.gather(key, other, 0)[:, None] == key[None, :]
        values = tl.gather(value, other, 0)[:, None]
        size += tl.sum(peer.to(tl.int32), axis=0)
        rank += tl.sum((peer & (other[:, None] < row[None, :])).to(tl.int32), axis=0)
        first = tl.minimum(first, tl.min(tl.where(peer, other[:, None], row[None, :]), axis=0))
        at_least += tl.sum((peer & (values >= value[None, :])).to(tl.int32), axis=0)
        largest = tl.maximum(largest, tl.max(tl.where(peer, values, value[None, :]), axis=0))
    return size, rank, first, at_least, largest


@triton.jit
def find_groups(
    links_ptr: tl.tensor, rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each row's shared tiles (0 if it has no group), its group's size and first row, and its rank.

    A cut at depth d saves d tiles for each link that is at least as deep. Each tree takes its best
    cut, and each group then shares all that its rows have in common.
    """
    row = tl.arange(0, BLOCK)
    parent = tl.load(links_ptr + row * 3, mask=(row > 0) & (row < rows), other=0)
    common = tl.load(links_ptr + row * 3 + 1, mask=(row > 0) & (row < rows), other=0)
    tree = tl.load(links_ptr + row * 3 + 2, mask=row < rows, other=0)
    depth, size, rank, first = tl.zeros_like(row), tl.zeros_like(row), tl.zeros_like(row), row
    # A link leads to an earlier row, so no group reaches past the last row that has one.
    used, cuts = tl.max(tl.where(common > 0, row + 1, 0)), tl.zeros([], tl.int32)
    while (cuts < _CUTS) & (tl.max(tl.where(depth == 0, common, 0)) > 0):
        linked = (depth == 0) & (common > 0)
        key = tl.where(linked, tree, -1)
        saving = _peers(key, common, used)[3].to(tl.int64) * common
        cut = (_peers(key, saving * _ENDLESS + common, used)[4] % _ENDLESS).to(tl.int32)

        climbs = linked & (common >= cut)
        source, reach = row, tl.full([BLOCK], _ENDLESS, tl.int32)
        while tl.max(climbs.to(tl.int32)) > 0:
            reach = tl.where(climbs, tl.minimum(reach, tl.gather(common, source, 0)), reach)
            source = tl.where(climbs, tl.gather(parent, source, 0), source)
            climbs &= tl.gather(common, source, 0) >= cut

        group = _peers(tl.where(depth == 0, source, -1), -reach, used)
        joins = (depth == 0) & (group[0] > 1)
        size, rank = tl.where(joins, group[0], size), tl.where(joins, group[1], rank)
        first, depth = tl.where(joins, group[2], first), tl.where(joins, -group[4], depth)
        cuts += 1
    return depth, size, first, rank
