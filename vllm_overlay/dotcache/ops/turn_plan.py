"""The device plans a step's turns: rows with a few dozen new tokens on a cached context.

A *segment* is a stretch of context with the query tokens that attend to it: a row's own, or a
prefix with the tokens of all the rows that share it. A *unit* is one KV head of a segment, with as
many of its query rows as a program holds. The units' tiles form one line of work, of which each
program takes an equal *share*. So one launch of a fixed size serves any batch.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_overlay.common.gpu import H100, GpuLimits, gpu_limits
from vllm_overlay.common.split_kv import prefixes
from vllm_overlay.common.split_kv.schedule import Geometry

# Starting and ending a unit takes about as long as these tiles. They end its part of the line.
UNIT_COST = tl.constexpr(2)
_LEAST_SHARE = tl.constexpr(8)
_SHORTEST_PREFIX = 256


@dataclass(frozen=True)
class Tiling:
    rows: int  # Query rows (token by head) of a program.
    tile: int  # Tokens of context.
    channels: int  # Of a value, in one program. Its accumulator bounds them.
    warps: int
    stages: int = 3
    programs_per_sm: int = 1
    registers: int | None = None  # A thread's limit.
    vectors: int = 16  # Of a program that rotates queries or merges parts.
    vector_warps: int = 4


def choose_tiling(head_size: int, gpu: GpuLimits) -> Tiling:
    """Measured on Hopper."""
    if head_size >= 128 and gpu.shared_bytes < H100.shared_bytes:
        return Tiling(2**14 // head_size, 2**12 // min(head_size, 256), min(head_size, 256), 4, 2)
    return {
        64: Tiling(128, 64, 64, warps=4, programs_per_sm=2),
        128: Tiling(128, 128, 128, warps=8),
        256: Tiling(128, 64, 256, warps=8),
        512: Tiling(128, 32, 256, warps=8, stages=2, vector_warps=8),
    }[head_size]


@triton.jit
def load_segment(segment_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its first place and count of places, where its work starts, and a unit's tiles.

    A query token's *place* is the token itself in its row's segment. Shared segments list theirs
    after those.
    """
    return (
        tl.load(segment_ptr), tl.load(segment_ptr + 1), tl.load(segment_ptr + 2),
        tl.load(segment_ptr + 3),
    )  # fmt: skip


@triton.jit
def _add_segments(
    segments_ptr: tl.tensor, count: tl.tensor, work: tl.tensor, first_place: tl.tensor,
    places: tl.tensor, start: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """At most one for each row. Returns its index or -1, then the new count and sum of work."""
    exists, tiles = (places > 0) & (end > start), tl.cdiv(end - start, TILE)
    cost = tl.where(exists, KV_HEADS * tl.cdiv(places * GROUP, ROWS) * (tiles + UNIT_COST), 0)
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


@triton.jit(do_not_specialize=["rows", "tokens", "widest", "programs"])
def _segments_kernel(
    offsets_ptr: tl.tensor, seq_lens_ptr: tl.tensor, links_ptr: tl.tensor | None,
    segments_ptr: tl.tensor, by_row_ptr: tl.tensor, totals_ptr: tl.tensor, rows: tl.tensor,
    tokens: tl.tensor, widest: tl.tensor, programs: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, BLOCK)
    first_token = tl.load(offsets_ptr + row, mask=row < rows, other=0)
    width = tl.load(offsets_ptr + row + 1, mask=row < rows, other=0) - first_token
    width = tl.where(width > widest, 0, width)
    context = tl.load(seq_lens_ptr + row, mask=width > 0, other=0) - width
    count, work, shared_end = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros_like(row)
    shared, place = shared_end - 1, shared_end
    if links_ptr is not None:
        depth, _, leader, _ = prefixes.find_groups(links_ptr, rows, BLOCK)
        shared_end, places = depth * TILE, tl.zeros_like(row)
        for start in range(0, tl.max(tl.where(depth > 0, row + 1, 0)), 16):
            other = start + tl.arange(0, 16)
            peer = tl.gather(leader, other, 0)[:, None] == leader[None, :]
            widths = tl.where(peer, tl.gather(width, other, 0)[:, None], 0)
            places += tl.sum(widths, axis=0)
            place += tl.sum(tl.where(other[:, None] < row[None, :], widths, 0), axis=0)
        places = tl.where((depth > 0) & (leader == row), places, 0)
        first_place = tokens + tl.cumsum(places) - places
        shared, count, work = _add_segments(
            segments_ptr, count, work, first_place, places, 0 * row, shared_end,
            KV_HEADS, GROUP, ROWS, TILE,
        )  # fmt: skip
        shared, place = tl.gather(shared, leader, 0), place + tl.gather(first_place, leader, 0)
    own, count, work = _add_segments(
        segments_ptr, count, work, first_token, width, shared_end, context,
        KV_HEADS, GROUP, ROWS, TILE,
    )  # fmt: skip
    tl.store(by_row_ptr + row * 3, own, mask=row < rows)
    tl.store(by_row_ptr + row * 3 + 1, shared, mask=row < rows)
    tl.store(by_row_ptr + row * 3 + 2, place - first_token, mask=row < rows)
    tl.store(totals_ptr, work)
    tl.store(totals_ptr + 1, tl.maximum(tl.cdiv(work, programs), _LEAST_SHARE))
    tl.store(totals_ptr + 2, count)


@triton.jit
def row_of(offsets_ptr: tl.tensor, rows: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last row that starts at the token or before it; failing that, the first."""
    row, left = token * 0, rows
    while left > 1:
        half = left // 2
        row = tl.where(tl.load(offsets_ptr + row + half) <= token, row + half, row)
        left -= half
    return row


@triton.jit(do_not_specialize=["rows", "tokens"])
def _places_kernel(
    offsets_ptr: tl.tensor, by_row_ptr: tl.tensor, by_token_ptr: tl.tensor, listed_ptr: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = row_of(offsets_ptr, rows, token)
    real = (token >= tl.load(offsets_ptr)) & (token < tl.load(offsets_ptr + rows))
    own = tl.load(by_row_ptr + row * 3, mask=real, other=-1)
    shared = tl.load(by_row_ptr + row * 3 + 1, mask=real, other=-1)
    place = tl.load(by_row_ptr + row * 3 + 2) + token
    tl.store(by_token_ptr + token * 3, own, mask=token < tokens)
    tl.store(by_token_ptr + token * 3 + 1, shared, mask=token < tokens)
    tl.store(by_token_ptr + token * 3 + 2, place, mask=token < tokens)
    tl.store(listed_ptr + place - tokens, token, mask=shared >= 0)


class TurnPlan:
    """In buffers that are made once. All the layers of a block table share it."""

    def __init__(
        self,
        geometry: Geometry,
        most_rows: int,
        most_tokens: int,
        device: torch.device,
        *,
        block_size: int = 0,  # 0 if rows never share blocks.
        tiling: Tiling | None = None,
    ) -> None:
        most_rows = max(most_rows, 2)  # For `compile`.
        self.tiling = tiling = tiling or choose_tiling(geometry.head_size, gpu_limits(device))
        self.programs = programs_for(tiling, geometry.head_size, device)
        self.constants = {
            "KV_HEADS": geometry.kv_heads, "GROUP": geometry.group, "ROWS": tiling.rows,
        }  # fmt: skip
        self._sharing = prefixes.SharingRule(block_size, most_rows, 0, _SHORTEST_PREFIX, 0)

        def integers(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        # The four numbers of `load_segment`, then a row of the block table, start and end.
        self.segments = integers(2 * most_rows, 8)
        self.totals = integers(3)  # All the work, a share, and the count of segments.
        # A token's own segment and its shared one, or -1; and its place in the shared one.
        self.by_token = integers(most_tokens, 3)
        self.listed = integers(most_tokens)  # The token at each place of the shared segments.
        self._by_row = integers(most_rows, 3)
        self._links = integers(most_rows, 3) if block_size else None

    def compile(self, block_table: torch.Tensor) -> None:
        """By planning two empty rows. One alone would not be linked."""
        zeros = block_table.new_zeros(3)
        self.refresh(zeros, zeros[:2], block_table, 0, 0)

    def refresh(
        self,
        offsets: torch.Tensor,  # [rows + 1]: of the query tokens
        seq_lens: torch.Tensor,  # [rows]
        block_table: torch.Tensor,
        tokens: int,  # With any padding.
        widest: int,  # A row with more query tokens is left out.
    ) -> None:
        """Follow the lengths, on the device. A graph may capture this."""
        rows, tile = len(seq_lens), self.tiling.tile
        assert rows <= len(self._by_row) and tokens <= len(self.listed)
        if self._links is not None:
            prefixes.link_rows(
                offsets, seq_lens, block_table, widest, tile, self._sharing, self._links
            )
        block = max(32, triton.next_power_of_2(len(self._by_row)))
        _segments_kernel[(1,)](
            offsets, seq_lens, self._links, self.segments, self._by_row, self.totals, rows, tokens,
            widest, self.programs, **self.constants, TILE=tile, BLOCK=block,
            num_warps=min(block // 32, 8),
        )  # fmt: skip
        _places_kernel[(triton.cdiv(tokens, 128),)](
            offsets, self._by_row, self.by_token, self.listed, rows, tokens, BLOCK=128
        )


def programs_for(tiling: Tiling, head_size: int, device: torch.device) -> int:
    """As many as the GPU runs at once, for each slice of the value's channels."""
    return max(1, gpu_limits(device).sms * tiling.programs_per_sm * tiling.channels // head_size)
