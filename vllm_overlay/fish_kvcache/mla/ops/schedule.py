"""The device cuts a batch into equal work for each program, as in Stream-K.

A request has two *segments*: its rows with its own keys, and its group's rows with their prefix.
The second counts only for the group's leader. All segments' q tiles are laid end to end on a line,
where each takes a place for every key tile, after `SETUP` places for its fixed costs. Each program
takes `chunk` places of that line.

The split that starts a q tile is written at the q tile's own rows. Any other split starts a
program's chunk, so one spare q tile of output for each program holds them all.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from vllm_overlay.common.attention.ops.paging import find_request
from vllm_overlay.common.attention.ops.prefixes import find_groups, link_requests
from vllm_overlay.common.attention.ops.split_kv import ScheduleCounts
from vllm_overlay.fish_kvcache.mla.ops.work_items import (
    BLOCK_Q,
    ITEM_FIELDS,
    TILE,
    WorkItem,
    store_item,
)

SETUP = tl.constexpr(2)
MIN_PREFIX_LEN = 256


class Segment(NamedTuple):
    start: tl.tensor  # On the line.
    tiles: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    first_tile: tl.tensor
    kv_len: tl.tensor
    first_q_tile: tl.tensor
    token_offset: tl.tensor  # From a token of the request to its number in this segment.


class Splits(NamedTuple):
    """Where a query row's splits lie. The first on its own keys is at the row itself.

    Any split n > 0 is n q tiles after `own_spare_row` or `prefix_spare_row`.
    """

    counts: tl.tensor  # Those on its own keys, plus 2^16 times those on its prefix. 0 for padding.
    own_spare_row: tl.tensor
    prefix_row: tl.tensor
    prefix_spare_row: tl.tensor


_SEGMENT_FIELDS = tl.constexpr(len(Segment._fields))
_SPLITS_FIELDS = tl.constexpr(len(Splits._fields))


@dataclass(frozen=True)
class Schedule:
    links: torch.Tensor
    segments: torch.Tensor  # [requests, 2, fields]: a request's own, and its group's.
    chunk: torch.Tensor
    splits: torch.Tensor  # [query rows, fields]
    grouped_tokens: torch.Tensor  # The tokens that share a prefix, group by group.
    items: torch.Tensor  # Each program's first, the end of all lists, then one for each q tile.

    @classmethod
    def allocate(
        cls, heads: int, programs: int, max_reqs: int, max_tokens: int, device: torch.device
    ) -> Self:
        q_tiles = 2 * (triton.cdiv(max_tokens * heads, BLOCK_Q.value) + max_reqs)
        shapes = (
            (max_reqs, 3), (max_reqs, 2, _SEGMENT_FIELDS.value), (1,),
            (max_tokens * heads, _SPLITS_FIELDS.value), (max_tokens,),
            (programs + 1 + q_tiles, ITEM_FIELDS.value),
        )  # fmt: skip
        return cls(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes))


@triton.jit
def _load_segment(segments_ptr: tl.tensor, index: tl.tensor) -> Segment:
    ptr = segments_ptr + index * _SEGMENT_FIELDS
    return Segment(
        tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3), tl.load(ptr + 4),
        tl.load(ptr + 5), tl.load(ptr + 6), tl.load(ptr + 7),
    )  # fmt: skip


@triton.jit
def load_splits(splits_ptr: tl.tensor, row: tl.tensor) -> Splits:
    ptr = splits_ptr + row * _SPLITS_FIELDS
    return Splits(tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3))


@triton.jit
def _store_segments(
    segments_ptr: tl.tensor, index: tl.tensor, segment: Segment, mask: tl.tensor
) -> None:
    for field in tl.static_range(_SEGMENT_FIELDS):
        tl.store(segments_ptr + index * _SEGMENT_FIELDS + field, segment[field], mask=mask)


@triton.jit
def _tokens_in_group(
    leader: tl.tensor, tokens: tl.tensor, num_reqs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The query tokens of each request's group: all, and those of earlier requests."""
    req = tl.arange(0, leader.shape[0])
    total, earlier = tl.zeros_like(req), tl.zeros_like(req)
    for start in range(0, num_reqs, 16):
        other = start + tl.arange(0, 16)
        peer = tl.gather(leader, other, 0)[:, None] == leader[None, :]
        theirs = tl.where(peer, tl.gather(tokens, other, 0)[:, None], 0)
        total += tl.sum(theirs, axis=0)
        earlier += tl.sum(tl.where(other[:, None] < req[None, :], theirs, 0), axis=0)
    return total, earlier


@triton.jit
def _sum_before(values: tl.tensor) -> tl.tensor:
    return tl.cumsum(values, 0) - values


@triton.jit(
    do_not_specialize=["num_reqs", "num_tokens"],
    do_not_specialize_on_alignment=["unsplit_ptr", "split_ptr", "shared_tokens_ptr"],
)
def _segments_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, links_ptr: tl.tensor,
    segments_ptr: tl.tensor, chunk_ptr: tl.tensor, unsplit_ptr: tl.tensor, split_ptr: tl.tensor,
    shared_tokens_ptr: tl.tensor, num_reqs: tl.tensor, num_tokens: tl.tensor,
    HEADS: tl.constexpr, PROGRAMS: tl.constexpr,
    SHARING: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    req = tl.arange(0, BLOCK)
    real = req < num_reqs
    first_token = tl.load(query_start_loc_ptr + req, mask=real, other=0)
    tokens = tl.load(query_start_loc_ptr + req + 1, mask=real, other=0) - first_token
    seq_len = tl.load(seq_lens_ptr + req, mask=real, other=0)
    tokens = tl.where(seq_len > 0, tokens, 0)
    shared, leader = tl.zeros_like(req), req
    if SHARING:
        shared, _, leader, _ = find_groups(links_ptr, num_reqs, BLOCK)
    last = tl.max(tl.where(shared > 0, req + 1, 0))
    group_tokens, earlier = _tokens_in_group(leader, tl.where(shared > 0, tokens, 0), last)
    led_tokens = tl.where(leader == req, group_tokens, 0)

    prefix_q_tiles = tl.cdiv(led_tokens * HEADS, BLOCK_Q)
    own_q_tiles, own_tiles = tl.cdiv(tokens * HEADS, BLOCK_Q), tl.cdiv(seq_len, TILE) - shared
    prefix_places = prefix_q_tiles * (SETUP + shared)
    own_places = own_q_tiles * (SETUP + own_tiles)
    own_start = tl.sum(prefix_places) + _sum_before(own_places)
    own = Segment(
        own_start, tl.where(tokens > 0, own_tiles, 0), first_token * HEADS, tokens * HEADS, shared,
        seq_len, tl.sum(prefix_q_tiles) + _sum_before(own_q_tiles), 0,
    )  # fmt: skip
    _store_segments(segments_ptr, 2 * req, own, real)
    group_token = num_tokens + tl.gather(_sum_before(led_tokens), leader, 0)
    prefix = Segment(
        tl.gather(_sum_before(prefix_places), leader, 0), shared, group_token * HEADS,
        led_tokens * HEADS, 0, shared * TILE, _sum_before(prefix_q_tiles),
        group_token + earlier - first_token,
    )  # fmt: skip
    _store_segments(segments_ptr, 2 * req + 1, prefix, real)
    chunk = tl.maximum(tl.cdiv(tl.sum(prefix_places + own_places), PROGRAMS), 1)
    tl.store(chunk_ptr, chunk)

    is_cut = (own_start + SETUP) // chunk < (own_start + own_places - 1) // chunk
    is_split = tl.max((is_cut & (tokens > 0)).to(tl.int32)) + last > 0
    batches_ptr = tl.where(is_split, split_ptr, unsplit_ptr)
    tl.store(batches_ptr, tl.load(batches_ptr) + 1)
    if last > 0:
        saved = tl.sum(tl.where(leader == req, 0, shared).to(tl.int64)) * TILE
        tl.store(shared_tokens_ptr, tl.load(shared_tokens_ptr) + saved)


@triton.jit
def _find_splits(segment: Segment, row: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many splits a row of the segment has, and its place among the first one's spare rows."""
    place = row - segment.first_row
    start = segment.start + place // BLOCK_Q * (SETUP + segment.tiles) + SETUP
    program = start // chunk
    count = tl.where(segment.tiles > 0, (start + segment.tiles - 1) // chunk - program + 1, 0)
    return count, program * BLOCK_Q + place % BLOCK_Q


@triton.jit
def _index_rows(
    query_start_loc_ptr: tl.tensor, segments_ptr: tl.tensor, splits_ptr: tl.tensor,
    grouped_tokens_ptr: tl.tensor, chunk: tl.tensor, num_reqs: tl.tensor, num_tokens: tl.tensor,
    first_spare_row: tl.tensor, HEADS: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    for start in range(tl.program_id(0) * 128, num_tokens * HEADS, PROGRAMS * 128):
        row = start + tl.arange(0, 128)
        token = row // HEADS
        req = find_request(query_start_loc_ptr, num_reqs, token)
        own, prefix = _load_segment(segments_ptr, 2 * req), _load_segment(segments_ptr, 2 * req + 1)
        real, prefix_row = row < own.first_row + own.rows, row + prefix.token_offset * HEADS
        own_count, own_spare = _find_splits(own, row, chunk)
        prefix_count, prefix_spare = _find_splits(prefix, prefix_row, chunk)
        splits = Splits(
            tl.where(real, own_count + (prefix_count << 16), 0), first_spare_row + own_spare,
            prefix_row, first_spare_row + prefix_spare,
        )  # fmt: skip
        for field in tl.static_range(_SPLITS_FIELDS):
            tl.store(splits_ptr + row * _SPLITS_FIELDS + field, splits[field], token < num_tokens)
        grouped = real & (prefix_count > 0) & (row % HEADS == 0)
        tl.store(grouped_tokens_ptr + token + prefix.token_offset - num_tokens, token, grouped)


@triton.jit(do_not_specialize=["num_reqs", "num_tokens", "first_spare_row"])
def _items_kernel(
    query_start_loc_ptr: tl.tensor, segments_ptr: tl.tensor, chunk_ptr: tl.tensor,
    splits_ptr: tl.tensor, grouped_tokens_ptr: tl.tensor, items_ptr: tl.tensor,
    num_reqs: tl.tensor, num_tokens: tl.tensor, first_spare_row: tl.tensor,
    HEADS: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """List a program's items from the end of its chunk back.

    In that order, and with the rotation, programs that read the same keys do so at the same time.
    All but one of them then hit L2, however long the keys are.
    """
    program, chunk = tl.program_id(0), tl.load(chunk_ptr)
    _index_rows(
        query_start_loc_ptr, segments_ptr, splits_ptr, grouped_tokens_ptr, chunk, num_reqs,
        num_tokens, first_spare_row, HEADS, PROGRAMS,
    )  # fmt: skip
    index = tl.arange(0, 2 * BLOCK)
    every = _load_segment(segments_ptr, tl.minimum(index, 2 * num_reqs - 1))
    ends = every.start + tl.cdiv(every.rows, BLOCK_Q) * (SETUP + every.tiles)
    ends = tl.where((index < 2 * num_reqs) & (every.rows > 0), ends, 0)
    low = program * chunk
    top = tl.minimum(low + chunk, tl.max(ends))
    high, slot = top, program
    while high > low:
        found = tl.max(tl.where((every.start < high) & (high <= ends), index, 0))
        segment = _load_segment(segments_ptr, found)
        places = SETUP + segment.tiles
        q_tile = (high - 1 - segment.start) // places
        start = segment.start + q_tile * places
        skipped = tl.maximum(low - start - SETUP, 0)
        tiles = high - start - SETUP - skipped
        if tiles > 0:
            period = tl.minimum(chunk, places)
            rotation = ((top - high - skipped) % period + period) % period
            first_row = segment.first_row + q_tile * BLOCK_Q
            end_token = (segment.first_row + segment.rows) // HEADS
            following = PROGRAMS + tl.where(start > low, segment.first_q_tile + q_tile, 0)
            item = WorkItem(
                tiles, segment.first_tile + skipped, tl.where(rotation < tiles, rotation, 0),
                found // 2, segment.kv_len, first_row,
                tl.minimum(segment.rows - q_tile * BLOCK_Q, BLOCK_Q),
                segment.kv_len - tl.where(found % 2 == 0, end_token - 1, 0),
                tl.where(skipped > 0, first_spare_row + program * BLOCK_Q, first_row), following,
            )  # fmt: skip
            store_item(items_ptr, slot, item)
            slot = following
        high = start
    if slot == program:
        tl.store(items_ptr + program * ITEM_FIELDS, 0)


@dataclass(frozen=True)
class Plan:
    """A scheduled batch, for all the layers of a group."""

    heads: int
    programs: int
    schedule: Schedule
    num_tokens: int
    first_spare_row: int

    @property
    def out_rows(self) -> int:
        return self.first_spare_row + self.programs * BLOCK_Q.value


class Planner:
    """Plans batches in buffers that are made once.

    Requests of up to `max_query_len` tokens share prefixes; with 0, none do.
    """

    def __init__(
        self, heads: int, programs: int, max_reqs: int, max_tokens: int, max_query_len: int,
        block_size: int, counts: ScheduleCounts, device: torch.device,
    ) -> None:  # fmt: skip
        self._heads, self._programs, self._counts = heads, programs, counts
        self._max_query_len, self._block_size = max_query_len, block_size
        self._schedule = Schedule.allocate(heads, programs, max_reqs, max_tokens, device)

    def plan(
        self, query_start_loc: torch.Tensor, seq_lens: torch.Tensor, block_table: torch.Tensor,
        num_tokens: int,
    ) -> Plan:  # fmt: skip
        """Schedule a batch on the device, which a graph may capture. Valid until the next call."""
        schedule, counts, num_reqs = self._schedule, self._counts, len(seq_lens)
        assert 0 < num_reqs <= len(schedule.links) and num_tokens <= len(schedule.grouped_tokens)
        if self._max_query_len:
            link_requests(
                query_start_loc, seq_lens, block_table, self._max_query_len, TILE.value,
                self._block_size, MIN_PREFIX_LEN, schedule.links,
            )  # fmt: skip
        block = max(32, triton.next_power_of_2(len(schedule.links)))
        sizes = {"HEADS": self._heads, "PROGRAMS": self._programs}
        _segments_kernel[(1,)](
            query_start_loc, seq_lens, schedule.links, schedule.segments, schedule.chunk,
            counts.unsplit_batches, counts.split_batches, counts.shared_tokens, num_reqs,
            num_tokens, SHARING=self._max_query_len > 0, BLOCK=block,
            num_warps=min(block // 32, 8), **sizes,
        )  # fmt: skip
        grouped_tokens = min(num_tokens, num_reqs * self._max_query_len)
        first_spare_row = (num_tokens + grouped_tokens) * self._heads
        _items_kernel[(self._programs,)](
            query_start_loc, schedule.segments, schedule.chunk, schedule.splits,
            schedule.grouped_tokens, schedule.items, num_reqs, num_tokens, first_spare_row,
            BLOCK=block, **sizes,
        )  # fmt: skip
        return Plan(self._heads, self._programs, schedule, num_tokens, first_spare_row)
