"""The stream-K scheduler, for requests with many query rows on a cached context.

A *segment* is a range of context with the query tokens that attend to it: a request's own, or a
prefix with the tokens of all the requests that share it. A *q tile* is one KV head of a segment,
with as many of its query rows as a program holds. The KV tiles of all q tiles form one line of
work, of which each program takes an equal share. So one launch of a fixed size serves any batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_overlay.common import warm_up
from vllm_overlay.common.attention.ops import prefixes
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.paging import find_request

# Starting and ending a q tile takes about as long as these KV tiles. They end its part of the line.
Q_TILE_COST = tl.constexpr(2)
_MIN_SHARE = tl.constexpr(8)
_MIN_PREFIX_LEN = 256


class Segment(NamedTuple):
    """A record of eight int32, whose next three are a row of the block table, start and end.

    A query token's *place* is the token itself in its request's segment. Shared segments list
    theirs after those.
    """

    first_place: tl.tensor
    places: tl.tensor
    first_work: tl.tensor
    kv_tiles: tl.tensor  # For each q tile.


@triton.jit
def load_segment(segment_ptr: tl.tensor) -> Segment:
    return Segment(
        tl.load(segment_ptr), tl.load(segment_ptr + 1), tl.load(segment_ptr + 2),
        tl.load(segment_ptr + 3),
    )  # fmt: skip


class Part(NamedTuple):
    """What a program reads of one q tile."""

    first_place: tl.tensor  # Of its segment.
    rows: tl.tensor  # Likewise.
    first_row: tl.tensor
    kv_head: tl.tensor
    table_row: tl.tensor
    start: tl.tensor
    end: tl.tensor
    is_taken_over: tl.tensor  # Another program began it.


@triton.jit
def take(
    segments_ptr: tl.tensor, work: tl.tensor, segment: tl.tensor, stop: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr, TILE: tl.constexpr,
) -> tuple[Part, tl.tensor, tl.tensor]:  # fmt: skip
    """The part at this point of the work, and the point and segment that follow it."""
    segment_ptr = segments_ptr + segment * 8
    first_place, places, first_work, kv_tiles = load_segment(segment_ptr)
    cost, q_tiles = kv_tiles + Q_TILE_COST, (places * GROUP + BLOCK_Q - 1) // BLOCK_Q
    q_tile, done = (work - first_work) // cost, (work - first_work) % cost
    taken, kv_head = tl.minimum(cost - done, stop - work), (q_tile // q_tiles).to(tl.int64)
    start = tl.load(segment_ptr + 5) + done * TILE
    end = tl.minimum(start + taken * TILE, tl.load(segment_ptr + 6))
    table_row = tl.load(segment_ptr + 4).to(tl.int64)
    is_last = work + taken == first_work + KV_HEADS * q_tiles * cost
    part = Part(
        first_place, places * GROUP, q_tile % q_tiles * BLOCK_Q, kv_head, table_row, start, end,
        done > 0,
    )  # fmt: skip
    return part, work + taken, segment + is_last.to(tl.int32)


@triton.jit
def _add_segments(
    segments_ptr: tl.tensor, count: tl.tensor, work: tl.tensor, first_place: tl.tensor,
    places: tl.tensor, start: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Add at most one for each request. Returns its index or -1, the new count and the work."""
    exists, tiles = (places > 0) & (end > start), tl.cdiv(end - start, TILE)
    cost = tl.where(exists, KV_HEADS * tl.cdiv(places * GROUP, BLOCK_Q) * (tiles + Q_TILE_COST), 0)
    index = count + tl.cumsum(exists.to(tl.int32)) - 1
    segment_ptrs = segments_ptr + index * 8
    tl.store(segment_ptrs, first_place, mask=exists)
    tl.store(segment_ptrs + 1, places, mask=exists)
    tl.store(segment_ptrs + 2, work + tl.cumsum(cost) - cost, mask=exists)
    tl.store(segment_ptrs + 3, tiles, mask=exists)
    tl.store(segment_ptrs + 4, tl.arange(0, end.shape[0]), mask=exists)
    tl.store(segment_ptrs + 5, start, mask=exists)
    tl.store(segment_ptrs + 6, end, mask=exists)
    return tl.where(exists, index, -1), count + tl.sum(exists.to(tl.int32)), work + tl.sum(cost)


@triton.jit(do_not_specialize=["num_reqs", "tokens", "max_query_len", "programs"])
def _segments_kernel(
    offsets_ptr: tl.tensor, seq_lens_ptr: tl.tensor, whole_lens_ptr: tl.tensor,
    links_ptr: tl.tensor | None,
    segments_ptr: tl.tensor, by_req_ptr: tl.tensor, totals_ptr: tl.tensor, num_reqs: tl.tensor,
    tokens: tl.tensor, max_query_len: tl.tensor, programs: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr, TILE: tl.constexpr,
    BLOCK: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    req = tl.arange(0, BLOCK)
    first_token = tl.load(offsets_ptr + req, mask=req < num_reqs, other=0)
    query_len = tl.load(offsets_ptr + req + 1, mask=req < num_reqs, other=0) - first_token
    query_len = tl.where(query_len > max_query_len, 0, query_len)
    context = tl.load(seq_lens_ptr + req, mask=query_len > 0, other=0) - query_len
    count, work, shared_end = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros_like(req)
    shared, place = shared_end - 1, shared_end
    if links_ptr is not None:
        depth, _, leader, _ = prefixes.find_groups(links_ptr, num_reqs, BLOCK)
        shared_end, places = depth * TILE, tl.zeros_like(req)
        for start in range(0, tl.max(tl.where(depth > 0, req + 1, 0)), 16):
            other = start + tl.arange(0, 16)
            peer = tl.gather(leader, other, 0)[:, None] == leader[None, :]
            query_lens = tl.where(peer, tl.gather(query_len, other, 0)[:, None], 0)
            places += tl.sum(query_lens, axis=0)
            place += tl.sum(tl.where(other[:, None] < req[None, :], query_lens, 0), axis=0)
        places = tl.where((depth > 0) & (leader == req), places, 0)
        first_place = tokens + tl.cumsum(places) - places
        shared, count, work = _add_segments(
            segments_ptr, count, work, first_place, places, 0 * req, shared_end,
            KV_HEADS, GROUP, BLOCK_Q, TILE,
        )  # fmt: skip
        shared, place = tl.gather(shared, leader, 0), place + tl.gather(first_place, leader, 0)
    own_start = shared_end
    if WINDOW:
        whole = tl.load(whole_lens_ptr + req, mask=query_len > 0, other=0)
        own_start = tl.maximum(whole - query_len + 1 - WINDOW, 0)
        own_start = tl.where(own_start < context, own_start // TILE * TILE, context)
    own, count, work = _add_segments(
        segments_ptr, count, work, first_token, query_len, own_start, context,
        KV_HEADS, GROUP, BLOCK_Q, TILE,
    )  # fmt: skip
    tl.store(by_req_ptr + req * 3, own, mask=req < num_reqs)
    tl.store(by_req_ptr + req * 3 + 1, shared, mask=req < num_reqs)
    tl.store(by_req_ptr + req * 3 + 2, place - first_token, mask=req < num_reqs)
    tl.store(totals_ptr, work)
    tl.store(totals_ptr + 1, tl.maximum(tl.cdiv(work, programs), _MIN_SHARE))
    tl.store(totals_ptr + 2, count)


@triton.jit(do_not_specialize=["num_reqs", "tokens"])
def _places_kernel(
    offsets_ptr: tl.tensor, by_req_ptr: tl.tensor, by_token_ptr: tl.tensor, listed_ptr: tl.tensor,
    num_reqs: tl.tensor, tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    req = find_request(offsets_ptr, num_reqs, token)
    real = (token >= tl.load(offsets_ptr)) & (token < tl.load(offsets_ptr + num_reqs))
    own = tl.load(by_req_ptr + req * 3, mask=real, other=-1)
    shared = tl.load(by_req_ptr + req * 3 + 1, mask=real, other=-1)
    place = tl.load(by_req_ptr + req * 3 + 2) + token
    tl.store(by_token_ptr + token * 3, own, mask=token < tokens)
    tl.store(by_token_ptr + token * 3 + 1, shared, mask=token < tokens)
    tl.store(by_token_ptr + token * 3 + 2, place, mask=token < tokens)
    tl.store(listed_ptr + place - tokens, token, mask=shared >= 0)


class StreamKSchedule:
    """The schedule's buffers, which are made once. All the layers of a block table share it."""

    def __init__(
        self, geometry: Geometry, block_q: int, tile: int, programs: int, max_num_seqs: int,
        max_num_tokens: int, device: torch.device, block_size: int,
    ) -> None:  # fmt: skip
        """The block size is 0 if requests never share blocks. Windows share nothing either."""
        self.window = geometry.sliding_window
        block_size = 0 if self.window else block_size
        max_num_seqs = max(max_num_seqs, 2)  # For `warm_up`.
        self.programs, self.tile, self._block_size = programs, tile, block_size
        self.constants = {
            "KV_HEADS": geometry.kv_heads,
            "GROUP": geometry.group,
            "BLOCK_Q": block_q,
        }

        def integers(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        self.segments = integers(2 * max_num_seqs, 8)
        self.totals = integers(3)  # All the work, a program's share, and the count of segments.
        # A token's own segment and its shared one, or -1; and its place in the shared one.
        self.by_token = integers(max_num_tokens, 3)
        self.listed = integers(max_num_tokens)  # The token at each place of the shared segments.
        self._by_req = integers(max_num_seqs, 3)
        self._links = integers(max_num_seqs, 3) if block_size else None

    @warm_up.once
    def warm_up(self, block_table: torch.Tensor) -> None:
        """Schedule two empty requests. One alone would not be linked."""
        zeros = block_table.new_zeros(3)
        self.refresh(zeros, zeros[:2], block_table, 0, 0)

    def refresh(
        self,
        offsets: torch.Tensor,  # [requests + 1]: of the query tokens
        seq_lens: torch.Tensor,  # [requests]
        block_table: torch.Tensor,
        tokens: int,  # With any padding.
        max_query_len: int,  # A request with more query tokens is left out.
        whole_lens: torch.Tensor | None = None,  # For a window, if `seq_lens` leave context out.
    ) -> None:
        """Follow the lengths, on the device. A graph may capture this."""
        num_reqs, tile = len(seq_lens), self.tile
        assert num_reqs <= len(self._by_req) and tokens <= len(self.listed)
        if self._links is not None:
            prefixes.link_requests(
                offsets, seq_lens, block_table, max_query_len, tile, self._block_size,
                _MIN_PREFIX_LEN, self._links,
            )  # fmt: skip
        block = max(32, triton.next_power_of_2(len(self._by_req)))
        _segments_kernel[(1,)](
            offsets, seq_lens, seq_lens if whole_lens is None else whole_lens, self._links,
            self.segments, self._by_req, self.totals, num_reqs, tokens, max_query_len,
            self.programs, **self.constants, TILE=tile, BLOCK=block, WINDOW=self.window,
            num_warps=min(block // 32, 8),
        )  # fmt: skip
        _places_kernel[(triton.cdiv(tokens, 128),)](
            offsets, self._by_req, self.by_token, self.listed, num_reqs, tokens, BLOCK=128
        )
