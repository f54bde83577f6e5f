"""Split-KV decode attention, first half: the device cuts sequences into work items.

A schedule is made once a step and serves every layer. An attention kernel runs one program for
each item and *unit* (a KV head's query rows, or a tile of them). A short sequence is one item and
a long one several, so one captured graph serves every length. `merge` joins their results.

With shared prefixes (see `prefixes`), the teams' items come first. A row's *parts* are then its
team's items and its own, and each part has a *slot* in the scratch. Otherwise an item is its slot.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.split_kv import prefixes
from vllm_overlay.common.split_kv.prefixes import Sharing, SharingRule

MAX_QUERIES = 8
HEAD_SIZES = (64, 128, 256, 512)


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    head_size: int
    queries: int  # The most query tokens that a request has.
    window: int = 0  # The tokens that a query sees, itself included; 0 for all.

    @cached_property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @cached_property
    def unit_rows(self) -> int:
        """Query rows (token by head) that one program takes; its accumulator bounds them."""
        return min(
            triton.next_power_of_2(self.group * self.queries), 32 if self.head_size <= 256 else 16
        )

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
    sharing: SharingRule | None = None

    def most_items(self, rows: int) -> int:
        if self.sharing is None:
            return rows + self.items
        return rows + self.sharing.most_teams(rows) + max(self.items, self.sharing.items)

    @property
    def most_split_items(self) -> int:
        # A sequence of n > 1 items holds at least n - 1/2 shares.
        return self.items * 4 // 3

    def most_slots(self, rows: int) -> int:
        if self.sharing is None:
            return self.most_split_items
        return 2 * rows + self.sharing.team * max(self.items, self.sharing.items)


@dataclass(frozen=True)
class Schedule:
    # [items, 8]: row, start, end, length, first query token, queries, first slot, the row's parts.
    # A team's item ends in: first member, members, its place among the parts, -1.
    items: torch.Tensor
    spans: torch.Tensor  # [rows, 4]: the last four of those, by row.
    sharing: Sharing | None = None

    @classmethod
    def allocate(
        cls, rows: int, items: int, device: torch.device | None, *, sharing: bool = False
    ) -> Self:
        return cls(
            torch.empty(items, 8, dtype=torch.int32, device=device),
            torch.empty(rows, 4, dtype=torch.int32, device=device),
            Sharing.allocate(rows, items, device) if sharing else None,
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


@triton.jit
def _part(tiles: tl.tensor, share: tl.tensor, rounding: tl.tensor) -> tl.tensor:
    """The tiles of each of a run's items."""
    return tl.maximum(tl.cdiv(tiles, tl.maximum((tiles + rounding * share // 2) // share, 1)), 1)


@triton.jit
def _starts(counts: tl.tensor) -> tl.tensor:
    return tl.cumsum(counts) - counts


@triton.jit
def _add_to(count_ptr: tl.tensor, amount: tl.tensor) -> None:
    """Not atomic: the count may lie in the host's memory."""
    count = tl.load(count_ptr)
    tl.debug_barrier()
    tl.store(count_ptr, count + amount)


_SIZES = ["rows", "grid_items", "counters", "most_queries", "window"]
_RULE = ["target", "team_target", "tile", "shortest", "rounding", "least_saving", "team"]


@triton.jit(do_not_specialize=_SIZES + _RULE)
def _schedule_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, items_ptr: tl.tensor,
    spans_ptr: tl.tensor, arrivals_ptr: tl.tensor, tally_ptr: tl.tensor, links_ptr: tl.tensor,
    members_ptr: tl.tensor, slots_ptr: tl.tensor, saved_ptr: tl.tensor, rows: tl.tensor,
    grid_items: tl.tensor, target: tl.tensor, team_target: tl.tensor, tile: tl.tensor,
    shortest: tl.tensor, rounding: tl.tensor, most_queries: tl.tensor, window: tl.tensor,
    least_saving: tl.tensor, team: tl.tensor, counters: tl.tensor,
    SHARING: tl.constexpr, IDLE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, BLOCK)
    first_token = tl.load(query_start_loc_ptr + row, mask=row < rows, other=0)
    queries = tl.load(query_start_loc_ptr + row + 1, mask=row < rows, other=0) - first_token
    queries = tl.where(queries > most_queries, 0, queries)
    length = tl.load(seq_lens_ptr + row, mask=queries > 0, other=0)
    first_tile = tl.where(window > 0, tl.maximum(length - queries + 1 - window, 0) // tile, 0)
    team_tiles = 0
    if SHARING:
        depth, size, first_row, rank = prefixes.find_groups(links_ptr, rows, BLOCK)
        leads = rank % team == 0
        saved = tl.sum(tl.where(leads, 0, depth)).to(tl.int64) * tile
        # A team's tile takes about half as long again as a row's.
        gain = saved - tl.sum(tl.where(leads, depth, 0)).to(tl.int64) * tile // 2
        depth = tl.where(gain >= least_saving, depth, 0)
        first_tile += depth
        team_tiles = tl.sum(tl.where(leads, depth, 0))

    tiles, least = tl.cdiv(length, tile) - first_tile, tl.cdiv(shortest, tile)
    share = tl.maximum(tl.cdiv(tl.sum(tiles) + team_tiles, target), least)
    part = _part(tiles, share, rounding)
    splits = tl.where(queries > 0, tl.maximum(tl.cdiv(tiles, part), 1), 0)

    used, parts = tl.zeros([], tl.int32), splits
    if SHARING:
        # Rows wait for their teams, so those get smaller shares if the grid has room.
        busy = tl.sum(tl.where(splits > 1, tiles, 0)) + team_tiles
        team_share = tl.minimum(tl.maximum(tl.cdiv(busy, team_target), least), share)
        shared_part = _part(depth, team_share, rounding)
        shared = tl.cdiv(depth, shared_part)
        parts += shared
        used = tl.sum(tl.where(leads, shared, 0))
    # Split rows come first, which bounds their scratch; small rows come last, to fill the tail.
    order = tl.where(splits > 1, 0, tl.where(2 * tiles > share, 1, 2))
    first_item = tl.zeros_like(row)
    for turn in tl.static_range(3):
        counted = tl.where(order == turn, splits, 0)
        first_item = tl.where(order == turn, used + _starts(counted), first_item)
        used += tl.sum(counted)
    first_slot = _starts(tl.where(parts > 1, parts, 0)) if SHARING else first_item

    _store_span(spans_ptr + row * 4, first_token, queries, first_slot, parts, row < rows)
    for split in range(tl.max(splits)):
        item, exists = first_item + split, split < splits
        start = (first_tile + split * part) * tile
        end = tl.minimum(start + part * tile, length)
        _store_span(items_ptr + item * 8, row, start, end, length, exists)
        _store_span(items_ptr + item * 8 + 4, first_token, queries, first_slot, parts, exists)
        if SHARING:
            tl.store(slots_ptr + item * 2, first_slot + shared + split, mask=exists)
            tl.store(slots_ptr + item * 2 + 1, shared, mask=exists)
    if SHARING:  # noqa: SIM102 (the first test is decided at compile time)
        if team_tiles > 0:
            member = tl.gather(_starts(tl.where(rank == 0, size, 0)), first_row, 0) + rank
            members, team_items = tl.minimum(size - rank, team), tl.where(leads, shared, 0)
            first_of_team = _starts(team_items)
            _store_span(
                members_ptr + member * 4, first_token, queries, first_slot, parts, depth > 0
            )
            for place in range(tl.max(team_items)):
                item_ptr, taken = items_ptr + (first_of_team + place) * 8, place < team_items
                head = place * shared_part * tile
                tail = tl.minimum(head + shared_part * tile, depth * tile)
                _store_span(item_ptr, row, head, tail, tail, taken)
                _store_span(item_ptr + 4, member, members, place, -1, taken)
            if saved_ptr is not None:
                _add_to(saved_ptr, saved)

    many = tl.arange(0, 1024)
    for spare in range(used * 8, grid_items * 8, 1024):
        tl.store(items_ptr + spare + many, 0, mask=spare + many < grid_items * 8)
    if arrivals_ptr is not None:
        # Merging resets these too, but sleep mode discards them.
        for counter in range(0, counters, 1024):
            tl.store(arrivals_ptr + counter + many, 0, mask=counter + many < counters)
    if tally_ptr is not None:
        most = tl.max(parts)
        _add_to(tally_ptr + tl.where(most > 1, 1, tl.where(most == 0, IDLE, 0)), 1)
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
    tally: torch.Tensor
    | None = None,  # Batches with no split, with one, and (if [3]) with no item.
    window: int = 0,
    block_table: torch.Tensor | None = None,  # For a rule that shares.
    saved: torch.Tensor | None = None,  # [1]: counts the tokens that teams do not read again.
) -> None:
    """Fill the first `rule.most_items(rows)` items. The block table must be written by now."""
    rows = len(seq_lens)
    assert rows <= len(schedule.spans) and rule.most_items(rows) <= len(schedule.items)
    links = members = slots = None
    teams = {"team": 0, "team_target": 0, "least_saving": 0}
    if sharing := rule.sharing:
        assert schedule.sharing is not None and block_table is not None and not window
        links, members, slots = vars(schedule.sharing).values()
        teams.update(
            team=sharing.team, team_target=sharing.items, least_saving=sharing.least_saving
        )
        prefixes.link_rows(
            query_start_loc, seq_lens, block_table, most_queries, rule.tile, sharing, links
        )
    block = max(32, triton.next_power_of_2(len(schedule.spans)))
    _schedule_kernel[(1,)](
        query_start_loc_ptr=query_start_loc, seq_lens_ptr=seq_lens, items_ptr=schedule.items,
        spans_ptr=schedule.spans, arrivals_ptr=arrivals, tally_ptr=tally, links_ptr=links,
        members_ptr=members, slots_ptr=slots, saved_ptr=saved, rows=rows,
        grid_items=rule.most_items(rows), target=rule.items, tile=rule.tile, shortest=rule.shortest,
        rounding=int(rule.round_to_nearest), most_queries=most_queries, window=window,
        counters=0 if arrivals is None else len(arrivals), **teams, SHARING=sharing is not None,
        IDLE=2 if tally is not None and len(tally) > 2 else 0, BLOCK=block,
        num_warps=min(block // 32, 8),
    )  # fmt: skip


@triton.jit
def load_span(span_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """First query token, queries, first slot, and the count of parts: 0 if there is no work."""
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


@triton.jit
def load_slot(slots_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """In a schedule with teams: the slot of this program's item, and its row's shared parts."""
    slot_ptr = slots_ptr + tl.program_id(1) * 2
    return tl.load(slot_ptr), tl.load(slot_ptr + 1)


@triton.jit
def team_rows(
    members_ptr: tl.tensor, first_member: tl.tensor, members: tl.tensor,
    GROUP: tl.constexpr, MEMBER_ROWS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each query row of a team: its place in its member's unit, its token and head, its member's
    first slot, and if it exists. A unit must hold all of a KV head's query rows."""
    member, row = tl.arange(0, BLOCK_M) // MEMBER_ROWS, tl.arange(0, BLOCK_M) % MEMBER_ROWS
    span_ptrs = members_ptr + (first_member + tl.minimum(member, members - 1)) * 4
    first_token, queries, first_slot, _ = load_span(span_ptrs)
    head, live = tl.program_id(0) * GROUP + row % GROUP, row < queries * GROUP
    return row, first_token + row // GROUP, head, first_slot, live & (member < members)
