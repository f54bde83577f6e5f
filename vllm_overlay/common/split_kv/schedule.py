"""Split-KV decode attention, first half: the device cuts sequences into work items.

A schedule is made once a step and serves every layer. An attention kernel runs one program for
each item and *unit* (a KV head's query rows, or a tile of them). A short sequence is one item and
a long one several, so one captured graph serves every length. `merge` joins their results.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch

MAX_QUERIES = 8
HEAD_SIZES = (64, 128, 256)


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    head_size: int
    queries: int  # The most query tokens that a request has.

    @cached_property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @cached_property
    def unit_rows(self) -> int:
        """Query rows (token by head) that one program takes; its accumulator bounds them."""
        return min(triton.next_power_of_2(self.group * self.queries), 32)

    @cached_property
    def units(self) -> int:
        return self.kv_heads * triton.cdiv(self.group * self.queries, self.unit_rows)

    @cached_property
    def constants(self) -> dict[str, int]:
        """As the kernels name them."""
        return {
            "D": self.head_size,
            "GROUP": self.group,
            "UNITS_A_HEAD": self.units // self.kv_heads,
            "UNITS": self.units,
            "ROWS": self.unit_rows,
        }


@dataclass(frozen=True)
class SplitRule:
    """A share is the batch's tokens over `items`. A sequence gets an item for each whole share."""

    items: int
    tile: int  # Items start at multiples of this.
    shortest: int  # The least that a share can be.
    round_to_nearest: bool = False  # Half a share is enough for one more item.

    def most_items(self, rows: int) -> int:
        return rows + self.items

    @property
    def most_split_items(self) -> int:
        # A sequence of n > 1 items holds at least n - 1/2 shares.
        return self.items * 4 // 3


@dataclass(frozen=True)
class Schedule:
    # [items, 8]: row, start, end, length, first query token, queries, first item, the row's items.
    items: torch.Tensor
    spans: torch.Tensor  # [rows, 4]: the last four of those, by row.

    @classmethod
    def allocate(cls, rows: int, items: int, device: torch.device | None) -> Self:
        return cls(
            torch.empty(items, 8, dtype=torch.int32, device=device),
            torch.empty(rows, 4, dtype=torch.int32, device=device),
        )


@triton.jit
def _store_span(
    span_ptr: tl.tensor, first_token: tl.tensor, queries: tl.tensor, first_item: tl.tensor,
    splits: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    tl.store(span_ptr, first_token, mask=mask)
    tl.store(span_ptr + 1, queries, mask=mask)
    tl.store(span_ptr + 2, first_item, mask=mask)
    tl.store(span_ptr + 3, splits, mask=mask)


@triton.jit(
    do_not_specialize=[
        "rows",
        "grid_items",
        "target",
        "tile",
        "shortest",
        "rounding",
        "most_queries",
    ]
)
def _schedule_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, items_ptr: tl.tensor,
    spans_ptr: tl.tensor, arrivals_ptr: tl.tensor, tally_ptr: tl.tensor, rows: tl.tensor,
    grid_items: tl.tensor, target: tl.tensor, tile: tl.tensor, shortest: tl.tensor,
    rounding: tl.tensor, most_queries: tl.tensor,
    ARRIVALS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, BLOCK)
    first_token = tl.load(query_start_loc_ptr + row, mask=row < rows, other=0)
    queries = tl.load(query_start_loc_ptr + row + 1, mask=row < rows, other=0) - first_token
    queries = tl.where(queries > most_queries, 0, queries)
    length = tl.load(seq_lens_ptr + row, mask=queries > 0, other=0)
    tiles = tl.cdiv(length, tile)
    share = tl.maximum(tl.cdiv(tl.sum(tiles), target), tl.cdiv(shortest, tile))
    part = tl.maximum(tl.cdiv(tiles, tl.maximum((tiles + rounding * share // 2) // share, 1)), 1)
    splits = tl.where(queries > 0, tl.maximum(tl.cdiv(tiles, part), 1), 0)

    # Split rows come first, which bounds their scratch; small rows come last, to fill the tail.
    rank = tl.where(splits > 1, 0, tl.where(2 * tiles > share, 1, 2))
    first_item = tl.zeros_like(row)
    used = tl.zeros([], tl.int32)
    for turn in tl.static_range(3):
        counted = tl.where(rank == turn, splits, 0)
        first_item = tl.where(rank == turn, used + tl.cumsum(counted) - counted, first_item)
        used += tl.sum(counted)

    _store_span(spans_ptr + row * 4, first_token, queries, first_item, splits, row < rows)
    for split in range(tl.max(splits)):
        item_ptr, exists = items_ptr + (first_item + split) * 8, split < splits
        start = split * part * tile
        tl.store(item_ptr, row, mask=exists)
        tl.store(item_ptr + 1, start, mask=exists)
        tl.store(item_ptr + 2, tl.minimum(start + part * tile, length), mask=exists)
        tl.store(item_ptr + 3, length, mask=exists)
        _store_span(item_ptr + 4, first_token, queries, first_item, splits, exists)
    for spare in range(used * 8, grid_items * 8, BLOCK):
        tl.store(items_ptr + spare + row, 0, mask=spare + row < grid_items * 8)
    if arrivals_ptr is not None:
        # Merging resets these too, but sleep mode discards them.
        for counter in range(0, ARRIVALS, BLOCK):
            tl.store(arrivals_ptr + counter + row, 0, mask=counter + row < ARRIVALS)
    if tally_ptr is not None:
        count_ptr = tally_ptr + (tl.max(splits) > 1).to(tl.int32)
        count = tl.load(count_ptr)
        tl.debug_barrier()
        tl.store(count_ptr, count + 1)
    # A fence. Attention reads the schedule before it waits for the kernel in front of it.
    tl.debug_barrier()
    tl.atomic_add(spans_ptr, 0, sem="release")


def make_schedule(
    query_start_loc: torch.Tensor,  # [rows + 1]
    seq_lens: torch.Tensor,  # [rows]
    most_queries: int,  # A row with more query tokens gets no item.
    rule: SplitRule,
    schedule: Schedule,
    *,
    arrivals: torch.Tensor | None = None,  # Set to zero.
    tally: torch.Tensor | None = None,  # [2]: counts batches with no split, and with one.
) -> None:
    """Fill the first `rule.most_items(rows)` items. The block table must be written by now."""
    rows = len(seq_lens)
    assert rows <= len(schedule.spans) and rule.most_items(rows) <= len(schedule.items)
    block = max(32, triton.next_power_of_2(len(schedule.spans)))
    _schedule_kernel[(1,)](
        query_start_loc_ptr=query_start_loc, seq_lens_ptr=seq_lens, items_ptr=schedule.items,
        spans_ptr=schedule.spans, arrivals_ptr=arrivals, tally_ptr=tally, rows=rows,
        grid_items=rule.most_items(rows), target=rule.items, tile=rule.tile,
        shortest=rule.shortest, rounding=int(rule.round_to_nearest), most_queries=most_queries,
        ARRIVALS=0 if arrivals is None else len(arrivals), BLOCK=block,
        num_warps=min(block // 32, 8),
    )  # fmt: skip


@triton.jit
def load_span(span_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """First query token, queries, first item, and the count of items: 0 if there is no work."""
    first_token = tl.load(span_ptr).to(tl.int64)
    return first_token, tl.load(span_ptr + 1), tl.load(span_ptr + 2), tl.load(span_ptr + 3)


@triton.jit
def begin_item(
    items_ptr: tl.tensor, block_table_ptr: tl.tensor, table_row_stride: tl.tensor,
    TILE: tl.constexpr, BLOCK_SIZE: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], ...]:  # fmt: skip
    """Read this program's item and its first tile's blocks, then wait for the kernel before."""
    item_ptr = items_ptr + tl.program_id(1) * 8
    row, start, end, length = load_span(item_ptr)  # Both halves of an item are four integers.
    first_token, queries, first_item, splits = load_span(item_ptr + 4)
    table_row_ptr = block_table_ptr + row * table_row_stride
    blocks = load_blocks(table_row_ptr, start, end, TILE, BLOCK_SIZE)
    dependent_launch.wait_with(blocks + length + first_token + queries + first_item + splits, PDL)
    return (start, end, length, table_row_ptr, blocks), (first_token, queries, first_item, splits)


@triton.jit
def load_blocks(
    table_row_ptr: tl.tensor, position: tl.tensor, end: tl.tensor,
    TILE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The block of a tile, or of each of its tokens if it can span blocks."""
    if BLOCK_SIZE % TILE != 0:
        position += tl.arange(0, TILE)
    return tl.load(table_row_ptr + position // BLOCK_SIZE, mask=position < end, other=0)


@triton.jit
def slots_in_block(position: tl.tensor, TILE: tl.constexpr, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    if BLOCK_SIZE % TILE == 0:
        slots = tl.multiple_of(position % BLOCK_SIZE, TILE) + tl.arange(0, TILE)
    else:
        slots = (tl.multiple_of(position, TILE) + tl.arange(0, TILE)) % BLOCK_SIZE
    return slots


@triton.jit
def unit_rows(
    unit: tl.tensor, first_token: tl.tensor, queries: tl.tensor,
    GROUP: tl.constexpr, UNITS_A_HEAD: tl.constexpr, ROWS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each query row's place among the request's tokens, its token and head, and if it exists."""
    row = unit % UNITS_A_HEAD * ROWS + tl.arange(0, BLOCK_M)
    head = unit // UNITS_A_HEAD * GROUP + row % GROUP
    return row // GROUP, first_token + row // GROUP, head, row < queries * GROUP
