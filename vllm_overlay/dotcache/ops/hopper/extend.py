"""The kernel for extends on Hopper. It takes the place of `extend._extend_kernel`.

A program is persistent, and runs the decode kernel's loop for each q tile in its share of the work.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_overlay.common.attention.ops.hopper.items import Mask, Span
from vllm_overlay.common.attention.ops.stream_k import Part, StreamKSchedule, take
from vllm_overlay.common.attention.ops.variants import LOG2_E
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.half_rotation import SHRINK
from vllm_overlay.dotcache.ops.hopper import read_codes, tiles
from vllm_overlay.dotcache.ops.hopper.rows import columns
from vllm_overlay.dotcache.ops.hopper.tiles import Pages
from vllm_overlay.dotcache.ops.tiles import TILE

_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))  # Of [rows, D].


class _Share(NamedTuple):
    """A program's part of the stream-K schedule."""

    segments_ptr: gl.tensor
    block_table_ptr: gl.tensor
    table_row_stride: gl.tensor
    stop: gl.tensor
    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    BLOCK_Q: gl.constexpr


class _Vectors(NamedTuple):
    rotated_ptr: gl.tensor
    partials_ptr: gl.tensor
    partial_lse_ptr: gl.tensor
    listed_ptr: gl.tensor
    positions_ptr: gl.tensor | None
    tokens: gl.tensor


@gluon.jit
def _rows(q_tile: Part, kv_head: gl.tensor, share: _Share) -> tuple[gl.tensor, ...]:
    """Each row's index in the q tile, its place and head, and whether it exists."""
    index = gl.arange(0, share.BLOCK_Q, gl.SliceLayout(1, _LAYOUT))
    row = q_tile.first_row + index
    place, head = q_tile.first_place + row // share.GROUP, kv_head * share.GROUP + row % share.GROUP
    return index, place, head, row < q_tile.rows


@gluon.jit
def _within_window(
    span: Span, q_tile: Part, positions_ptr: gl.tensor, GROUP: gl.constexpr,
    BLOCK_Q: gl.constexpr, WINDOW: gl.constexpr,
) -> tuple[Span, Mask]:  # fmt: skip
    """Windows share no prefix, so a segment's places are one request's consecutive tokens."""
    seen = gl.load(positions_ptr + q_tile.first_place).to(gl.int32) + 1
    first = gl.maximum(seen + q_tile.first_row // GROUP - WINDOW, span.start)
    last_row = gl.minimum(q_tile.first_row + BLOCK_Q, q_tile.rows) - 1
    return (
        Span(first // TILE * TILE, first, span.end, span.table_row_ptr, span.kv_head),
        Mask(seen, q_tile.first_row, seen + last_row // GROUP),
    )


@gluon.jit
def _run(
    pages: Pages, share: _Share, work: gl.tensor, segment: gl.tensor, vectors: _Vectors,
    scale: gl.tensor, WINDOW: gl.constexpr, SOFT_CAP: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = pages.D
    GROUP: gl.constexpr = share.GROUP
    BLOCK_Q: gl.constexpr = share.BLOCK_Q
    HEADS: gl.constexpr = share.KV_HEADS * GROUP
    tokens = vectors.tokens
    while work < share.stop:
        q_tile, work, segment = take(
            share.segments_ptr, work, segment, share.stop, share.KV_HEADS, GROUP, BLOCK_Q, TILE
        )
        table_row_ptr = share.block_table_ptr + q_tile.table_row * share.table_row_stride
        span = Span(q_tile.start, q_tile.start, q_tile.end, table_row_ptr, q_tile.kv_head)
        if span.start < span.end:
            if WINDOW:
                seen, mask = _within_window(
                    span, q_tile, vectors.positions_ptr, GROUP, BLOCK_Q, WINDOW
                )
            else:
                seen, mask = span, Mask(span.end, 0, span.end)
            index, place, head, live = _rows(q_tile, span.kv_head, share)
            token = gl.load(vectors.listed_ptr + place - tokens, live & (place >= tokens), 0)
            token, channel = gl.where(place >= tokens, token, place), columns(D, _LAYOUT)
            query_ptrs = vectors.rotated_ptr + (token * HEADS + head) * D
            query = gl.load(query_ptrs[:, None] + channel, live[:, None], 0.0)
            stages = tiles.allocate(pages)
            begun = read_codes.begin(pages, seen, stages, BLOCK_Q)
            # Half of the channels are divided by 16, where small queries would lose their bits.
            growth = gl.where(gl.max(gl.abs(query)) < 4096, 16.0, 1.0)
            output, factor, lse = read_codes.attend(
                pages, seen, stages, begun, query.to(gl.float32) * growth, scale * SHRINK / growth,
                mask, GROUP, WINDOW, SOFT_CAP,
            )  # fmt: skip
            index, place, head, live = _rows(q_tile, span.kv_head, share)
            spare = 2 * tokens * HEADS + gl.program_id(0) * BLOCK_Q + index
            partial = gl.where(q_tile.is_taken_over, spare, place * HEADS + head)
            output = gl.convert_layout(output, _LAYOUT)
            output = output * gl.convert_layout(factor, live.type.layout)[:, None]
            partial_ptrs = vectors.partials_ptr + (partial * D)[:, None] + channel
            gl.store(partial_ptrs, output.to(vectors.partials_ptr.dtype.element_ty), live[:, None])
            gl.store(
                vectors.partial_lse_ptr + partial, gl.convert_layout(lse, live.type.layout), live
            )


@gluon.jit(do_not_specialize=["tokens", "spans", "table_row_stride"])
def _extend_many_rows_kernel(
    rotated_ptr: gl.tensor, partials_ptr: gl.tensor, partial_lse_ptr: gl.tensor,
    cache_ptr: gl.tensor, block_table_ptr: gl.tensor, key_means_ptr: gl.tensor,
    segments_ptr: gl.tensor, totals_ptr: gl.tensor, listed_ptr: gl.tensor,
    positions_ptr: gl.tensor | None, scale: gl.tensor, tokens: gl.tensor, spans: gl.tensor,
    cache_block_stride: gl.tensor, cache_head_stride: gl.tensor, table_row_stride: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, BLOCK_Q: gl.constexpr, D: gl.constexpr,
    KEY_BITS: gl.constexpr, BLOCK_SIZE: gl.constexpr, SOFT_CAP: gl.constexpr, WINDOW: gl.constexpr,
    SHIFTED: gl.constexpr,
) -> None:  # fmt: skip
    length, count = gl.load(totals_ptr + 1), gl.load(totals_ptr + 2)
    work, segment = gl.program_id(0) * length, gl.to_tensor(-1)
    for first in range(0, count, 256):
        each = first + gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
        starts = gl.load(segments_ptr + each * 8 + 2, each < count, 2**31 - 1)
        segment += gl.sum((starts <= work).to(gl.int32))
    stop = gl.minimum(work + length, gl.load(totals_ptr))
    _run(
        Pages(
            cache_ptr, cache_block_stride, cache_head_stride, key_means_ptr, spans, KV_HEADS, D,
            KEY_BITS, BLOCK_SIZE, SHIFTED,
        ),
        _Share(segments_ptr, block_table_ptr, table_row_stride, stop, KV_HEADS, GROUP, BLOCK_Q),
        work, segment,
        _Vectors(rotated_ptr, partials_ptr, partial_lse_ptr, listed_ptr, positions_ptr, tokens),
        scale, WINDOW, SOFT_CAP,
    )  # fmt: skip


def launch(
    scratch: tuple[torch.Tensor, torch.Tensor, torch.Tensor],  # Rotated queries, partials and lse.
    cache: CodedCache,
    block_table: torch.Tensor,
    schedule: StreamKSchedule,
    scale: float,
    soft_cap: float,
    positions: torch.Tensor | None,  # If the schedule has a window.
    registers: int,
) -> None:
    pages, means, tokens = cache.pages, cache.basis.key_means, len(scratch[0])
    assert schedule.tile == TILE.value
    _extend_many_rows_kernel[(schedule.programs if tokens else 0,)](
        *scratch, pages, block_table, means, schedule.segments, schedule.totals, schedule.listed,
        positions if schedule.window else None, scale * LOG2_E.value, tokens, len(means),
        pages.stride(0), pages.stride(1), block_table.stride(0), **schedule.constants,
        D=cache.form.head_size, KEY_BITS=cache.form.key_bits, BLOCK_SIZE=pages.shape[2],
        SOFT_CAP=soft_cap * LOG2_E.value, WINDOW=schedule.window, SHIFTED=cache.shifted,
        maxnreg=registers,
    )  # fmt: skip
