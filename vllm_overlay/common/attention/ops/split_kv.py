"""The split-KV scheduler: the device cuts a batch's sequences into work items.

A schedule is made once a step and serves every layer. A short sequence is one work item and a long
one several (see `splits`), so one captured graph serves every length. The work items of shared
prefixes (see `prefixes`) come first.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl

from vllm_overlay.common.attention.ops import prefixes, splits
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.work_items import PrefixGroup, Request, store_record


@dataclass(frozen=True)
class SharingRule:
    block_size: int
    max_members: int  # The requests that one program takes; at least 2.
    items: int  # About how many work items the prefixes of a batch get.
    min_prefix_len: int
    min_saved_tokens: int  # Of a batch, or nothing is shared.

    def max_groups(self, num_reqs: int) -> int:
        """The most prefix groups: of pairs, or of threes where a program takes two."""
        return num_reqs * 2 // 3 if self.max_members == 2 else num_reqs // 2


@dataclass(frozen=True)
class StreamKRule:
    """For a batch that shares no prefix, and whose equal splits would differ much in length."""

    wave: int  # The work items that the GPU runs at once.
    split_cost: int  # Starting and ending a split takes as long as these tokens.
    # Tokens of the longest equal split above their mean. With fewer, the cuts cost what they save.
    min_excess: int = 512


@dataclass(frozen=True)
class SplitRule:
    """A split's length is the batch's tokens over `items`. A sequence gets each whole one."""

    items: int
    tile: int  # Splits start at multiples of this.
    min_split_len: int
    round_to_nearest: bool = False  # Half that length is enough for one more split.
    sharing: SharingRule | None = None
    stream_k: StreamKRule | None = None

    @property
    def _wave(self) -> int:
        return self.stream_k.wave if self.stream_k else 0

    def max_items(self, num_reqs: int) -> int:
        items = self.items
        if self.sharing:
            items = self.sharing.max_groups(num_reqs) + max(items, self.sharing.items)
        return num_reqs + max(items, self._wave)

    def max_partials(self, num_reqs: int) -> int:
        partials = self.items * 4 // 3  # A sequence of n > 1 splits has at least n - 1/2 lengths.
        if self.sharing:
            partials = 2 * num_reqs + self.sharing.max_members * max(self.items, self.sharing.items)
        return max(partials, 2 * self._wave)


@dataclass(frozen=True)
class Schedule:
    """In int32. See `work_items` for the records."""

    items: torch.Tensor  # [work items, 8]
    requests: torch.Tensor  # [requests, 4]
    links: torch.Tensor  # [requests, 3]: see `prefixes`.
    members: torch.Tensor  # [requests, 4]: the requests in prefix groups, group by group.
    partial_idx: torch.Tensor  # [work items, 2]: its partial, and its request's shared splits.

    @classmethod
    def allocate(cls, num_reqs: int, items: int, device: torch.device) -> Self:
        shapes = (items, 8), (num_reqs, 4), (num_reqs, 3), (num_reqs, 4), (items, 2)
        return cls(*(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes))


@dataclass(frozen=True)
class ScheduleCounts:
    """What the scheduler adds to: an int64 each, on the device or in pinned memory."""

    unsplit_batches: torch.Tensor
    split_batches: torch.Tensor
    idle_batches: torch.Tensor  # With no decode.
    shared_tokens: torch.Tensor  # Not read again.

    @classmethod
    def allocate(cls, device: torch.device) -> Self:
        return cls(*torch.zeros(4, 1, dtype=torch.int64, device=device))


@triton.jit
def _starts(counts: tl.tensor) -> tl.tensor:
    return tl.cumsum(counts) - counts


@triton.jit
def _add_to(count_ptr: tl.tensor, amount: tl.tensor) -> None:
    """Add without an atomic, since the count may lie in the host's memory."""
    count = tl.load(count_ptr)
    tl.debug_barrier()
    tl.store(count_ptr, count + amount)


_SIZES = ["num_reqs", "grid_items", "num_arrivals", "max_query_len", "sliding_window", "tile"]
_RULE = ["target", "prefix_target", "min_split_len", "rounding", "min_saved", "max_members"]
_STREAM_K = ["wave", "split_cost", "min_excess"]


@triton.jit(
    do_not_specialize=_SIZES + _RULE + _STREAM_K,
    do_not_specialize_on_alignment=["unsplit_ptr", "split_ptr", "idle_ptr", "saved_ptr"],
)
def _schedule_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, items_ptr: tl.tensor,
    requests_ptr: tl.tensor, links_ptr: tl.tensor, members_ptr: tl.tensor,
    partial_idx_ptr: tl.tensor, arrivals_ptr: tl.tensor, unsplit_ptr: tl.tensor,
    split_ptr: tl.tensor, idle_ptr: tl.tensor, saved_ptr: tl.tensor, num_reqs: tl.tensor,
    grid_items: tl.tensor, num_arrivals: tl.tensor, max_query_len: tl.tensor,
    sliding_window: tl.tensor, target: tl.tensor, tile: tl.tensor, min_split_len: tl.tensor,
    rounding: tl.tensor, prefix_target: tl.tensor, min_saved: tl.tensor, max_members: tl.tensor,
    wave: tl.tensor, split_cost: tl.tensor, min_excess: tl.tensor,
    SHARING: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    req = tl.arange(0, BLOCK)
    first_token = tl.load(query_start_loc_ptr + req, mask=req < num_reqs, other=0)
    query_len = tl.load(query_start_loc_ptr + req + 1, mask=req < num_reqs, other=0) - first_token
    query_len = tl.where(query_len > max_query_len, 0, query_len)
    seq_len = tl.load(seq_lens_ptr + req, mask=query_len > 0, other=0)
    window_start = tl.maximum(seq_len - query_len + 1 - sliding_window, 0)
    first_tile, prefix_tiles = tl.where(sliding_window > 0, window_start // tile, 0), 0
    if SHARING:
        depth, size, leader, rank = prefixes.find_groups(links_ptr, num_reqs, BLOCK)
        leads = rank % max_members == 0
        saved = tl.sum(tl.where(leads, 0, depth)).to(tl.int64) * tile
        # A prefix group's tile takes about half as long again as a request's.
        gain = saved - tl.sum(tl.where(leads, depth, 0)).to(tl.int64) * tile // 2
        depth = tl.where(gain >= min_saved, depth, 0)
        first_tile += depth
        prefix_tiles = tl.sum(tl.where(leads, depth, 0))

    tiles, min_tiles = tl.cdiv(seq_len, tile) - first_tile, tl.cdiv(min_split_len, tile)
    aim = tl.maximum(tl.cdiv(tl.sum(tiles) + prefix_tiles, target), min_tiles)
    own = splits.equal(tiles, query_len > 0, aim, rounding)
    if (wave > 0) & (prefix_tiles == 0) & (splits.excess(own, tiles, tile) >= min_excess):
        own = splits.stream_k(tiles, query_len > 0, wave, tl.cdiv(split_cost, tile))

    used, num_splits, shared = tl.zeros([], tl.int32), own.count, tl.zeros_like(req)
    if SHARING:
        # Requests wait for their prefixes, so those get shorter splits if the grid has room.
        busy = tl.sum(tl.where(own.count > 1, tiles, 0)) + prefix_tiles
        prefix_aim = tl.minimum(tl.maximum(tl.cdiv(busy, prefix_target), min_tiles), aim)
        per_shared_split = splits.equal_len(depth, prefix_aim, rounding)
        shared = tl.cdiv(depth, per_shared_split)
        num_splits += shared
        used = tl.sum(tl.where(leads, shared, 0))
    first_early, first_item = used + _starts(own.early), tl.zeros_like(req)
    used += tl.sum(own.early)
    for order in range(tl.max(own.launch_order) + 1):
        counted = tl.where(own.launch_order == order, own.count - own.early, 0)
        first_item = tl.where(own.launch_order == order, used + _starts(counted), first_item)
        used += tl.sum(counted)
    second_item = tl.where(own.early > 0, first_early, first_item + 1)
    first_partial = _starts(tl.where(num_splits > 1, num_splits, 0))

    request = Request(first_token, query_len, first_partial, num_splits)
    store_record(requests_ptr + req * 4, request, req < num_reqs)
    start = first_tile * tile
    for split in range(tl.max(own.count)):
        item, exists = tl.where(split == 0, first_item, second_item + split - 1), split < own.count
        end = (first_tile + own.first_len + split * own.later_len) * tile
        end = tl.where(split < own.count - 1, end, seq_len)
        store_record(items_ptr + item * 8, (req, start, end, seq_len), exists)
        store_record(items_ptr + item * 8 + 4, request, exists)
        tl.store(partial_idx_ptr + item * 2, first_partial + shared + split, mask=exists)
        tl.store(partial_idx_ptr + item * 2 + 1, shared, mask=exists)
        start = end
    if SHARING:  # noqa: SIM102 (the first test is decided at compile time)
        if prefix_tiles > 0:
            member = tl.gather(_starts(tl.where(rank == 0, size, 0)), leader, 0) + rank
            members, group_items = tl.minimum(size - rank, max_members), tl.where(leads, shared, 0)
            first_of_group = _starts(group_items)
            store_record(members_ptr + member * 4, request, depth > 0)
            for index in range(tl.max(group_items)):
                item_ptr, taken = items_ptr + (first_of_group + index) * 8, index < group_items
                head = index * per_shared_split * tile
                tail = tl.minimum(head + per_shared_split * tile, depth * tile)
                store_record(item_ptr, (req, head, tail, tail), taken)
                store_record(item_ptr + 4, PrefixGroup(member, members, index, -1), taken)
            _add_to(saved_ptr, saved)

    many = tl.arange(0, 1024)
    for spare in range(used * 8, grid_items * 8, 1024):
        tl.store(items_ptr + spare + many, 0, mask=spare + many < grid_items * 8)
    for arrival in range(0, num_arrivals, 1024):  # The merge resets them too, but sleep drops them.
        tl.store(arrivals_ptr + arrival + many, 0, mask=arrival + many < num_arrivals)
    most = tl.max(num_splits)
    _add_to(tl.where(most > 1, split_ptr, tl.where(most == 0, idle_ptr, unsplit_ptr)), 1)
    # A fence. Attention reads the schedule before it waits for the kernel in front of it.
    tl.debug_barrier()
    tl.atomic_add(requests_ptr, 0, sem="release")


def make_schedule(
    query_start_loc: torch.Tensor,  # [requests + 1]
    seq_lens: torch.Tensor,  # [requests]
    block_table: torch.Tensor,  # Written by now.
    geometry: Geometry,  # A request with more query tokens than its decodes gets no work item.
    rule: SplitRule,
    schedule: Schedule,
    arrivals: torch.Tensor,  # Set to zero.
    counts: ScheduleCounts,
) -> None:
    """Fill the first `rule.max_items(requests)` work items."""
    num_reqs, max_query_len, sharing_arguments = len(seq_lens), geometry.max_query_len, (0, 0, 0)
    assert num_reqs <= len(schedule.requests) and rule.max_items(num_reqs) <= len(schedule.items)
    if sharing := rule.sharing:
        assert not geometry.sliding_window
        sharing_arguments = sharing.items, sharing.min_saved_tokens, sharing.max_members
        prefixes.link_requests(
            query_start_loc, seq_lens, block_table, max_query_len, rule.tile, sharing.block_size,
            sharing.min_prefix_len, schedule.links,
        )  # fmt: skip
    stream_k = rule.stream_k or StreamKRule(wave=0, split_cost=1)
    block = max(32, triton.next_power_of_2(len(schedule.requests)))
    _schedule_kernel[(1,)](
        query_start_loc, seq_lens, schedule.items, schedule.requests, schedule.links,
        schedule.members, schedule.partial_idx, arrivals, counts.unsplit_batches,
        counts.split_batches, counts.idle_batches, counts.shared_tokens, num_reqs,
        rule.max_items(num_reqs), len(arrivals), max_query_len, geometry.sliding_window, rule.items,
        rule.tile, rule.min_split_len, int(rule.round_to_nearest), *sharing_arguments,
        stream_k.wave, stream_k.split_cost, stream_k.min_excess,
        SHARING=sharing is not None, BLOCK=block, num_warps=min(block // 32, 8),
    )  # fmt: skip
