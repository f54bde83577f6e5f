"""The warp-specialised kernel for extends. It takes the place of `extend._extend_kernel`.

A program is persistent. Its producer and its two consumers each walk through its share of the work.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_overlay.common.attention.ops.hopper import pipeline
from vllm_overlay.common.attention.ops.hopper.pipeline import ROWS, Mask, Source, Span, Stages
from vllm_overlay.common.attention.ops.hopper.roles import Settings
from vllm_overlay.common.attention.ops.stream_k import Q_TILE_COST, StreamKSchedule, load_segment
from vllm_overlay.common.attention.ops.variants import LOG2_E
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.half_rotation import SHRINK
from vllm_overlay.dotcache.ops.hopper import producer
from vllm_overlay.dotcache.ops.hopper.producer import Pages


class _Share(NamedTuple):
    """A program's part of the stream-K schedule."""

    segments_ptr: gl.tensor
    block_table_ptr: gl.tensor
    table_row_stride: gl.tensor
    first_segment: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    KV_TILE: gl.constexpr  # The schedule's.


class _Vectors(NamedTuple):
    rotated_ptr: gl.tensor
    partials_ptr: gl.tensor
    partial_lse_ptr: gl.tensor
    listed_ptr: gl.tensor
    tokens: gl.tensor


class _QTile(NamedTuple):
    first_place: gl.tensor  # Of its segment.
    rows: gl.tensor  # Likewise.
    first_row: gl.tensor
    is_taken_over: gl.tensor  # Another program began it.


@gluon.jit
def _take(share: _Share, work: gl.tensor, segment: gl.tensor) -> tuple[gl.tensor, ...]:
    """The span and q tile at this point of the work, and the point and segment that follow."""
    segment_ptr = share.segments_ptr + segment * 8
    first_place, places, first_work, tiles = load_segment(segment_ptr)
    cost, q_tiles = tiles + Q_TILE_COST, gl.cdiv(places * share.GROUP, 2 * ROWS)
    q_tile, done = (work - first_work) // cost, (work - first_work) % cost
    taken, kv_head = gl.minimum(cost - done, share.stop - work), (q_tile // q_tiles).to(gl.int64)
    start = gl.load(segment_ptr + 5) + done * share.KV_TILE
    end = gl.minimum(start + taken * share.KV_TILE, gl.load(segment_ptr + 6))
    table_row_ptr = (
        share.block_table_ptr + gl.load(segment_ptr + 4).to(gl.int64) * share.table_row_stride
    )
    is_last = work + taken == first_work + share.KV_HEADS * q_tiles * cost
    return (
        Span(start, start, end, table_row_ptr, kv_head),
        _QTile(first_place, places * share.GROUP, q_tile % q_tiles * 2 * ROWS, done > 0),
        work + taken, segment + is_last.to(gl.int32),
    )  # fmt: skip


@gluon.jit
def _produce(pages: Pages, share: _Share, stages: Stages, ROLES: gl.constexpr) -> None:
    buffers = producer.make_buffers(pages, ROLES.depth)
    work, segment, step = share.start, share.first_segment, gl.to_tensor(0)
    while work < share.stop:
        span, _q_tile, work, segment = _take(share, work, segment)
        if span.start < span.end:
            step = pipeline.produce(
                Source(producer.make_buffers, producer.begin, producer.fetch, producer.fill), pages,
                buffers, span, stages, step, ROLES.depth,
            )  # fmt: skip


@gluon.jit
def _rows(
    q_tile: _QTile, kv_head: gl.tensor, share: _Share, CONSUMER: gl.constexpr, D: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Each row's index in the q tile, its place and head, and whether it exists."""
    index = CONSUMER * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, pipeline.product_layout(D)))
    row = q_tile.first_row + index
    place, head = q_tile.first_place + row // share.GROUP, kv_head * share.GROUP + row % share.GROUP
    return index, place, head, row < q_tile.rows


@gluon.jit
def _consume(
    pages: Pages, share: _Share, stages: Stages, vectors: _Vectors, SOFT_CAP: gl.constexpr,
    CONSUMER: gl.constexpr, ROLES: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = pages.D
    HEADS: gl.constexpr = share.KV_HEADS * share.GROUP
    by_row: gl.constexpr = gl.SliceLayout(1, pipeline.product_layout(pages.TILE))
    channel = gl.arange(0, D, gl.SliceLayout(0, pipeline.product_layout(D)))[None, :]
    work, segment, step, tokens = share.start, share.first_segment, gl.to_tensor(0), vectors.tokens
    while work < share.stop:
        span, q_tile, work, segment = _take(share, work, segment)
        if (span.start < span.end) & (q_tile.first_row + CONSUMER * ROWS < q_tile.rows):
            index, place, head, live = _rows(q_tile, span.kv_head, share, CONSUMER, D)
            token = gl.load(vectors.listed_ptr + place - tokens, live & (place >= tokens), 0)
            token = gl.where(place >= tokens, token, place)
            query_ptrs = vectors.rotated_ptr + (token * HEADS + head) * D
            query = gl.load(query_ptrs[:, None] + channel, live[:, None], 0.0)
            output, lse, step = pipeline.attend(
                pipeline.as_operand(query, pages.TILE, ROLES.shared_queries), pages.scale * SHRINK,
                span, Mask(None, gl.zeros([ROWS], gl.int32, by_row) + span.end, 0, span.end),
                stages, step, SOFT_CAP, pipeline.DIVIDED,
            )  # fmt: skip
            index, place, head, live = _rows(q_tile, span.kv_head, share, CONSUMER, D)
            spare = 2 * tokens * HEADS + gl.program_id(0) * 2 * ROWS + index
            partial = gl.where(q_tile.is_taken_over, spare, place * HEADS + head)
            output = output.to(vectors.partials_ptr.dtype.element_ty)
            gl.store(vectors.partials_ptr + (partial * D)[:, None] + channel, output, live[:, None])
            gl.store(vectors.partial_lse_ptr + partial, lse, live)
        elif span.start < span.end:
            step = pipeline.skip(span, stages, step)


@gluon.jit(do_not_specialize=["tokens", "spans", "table_row_stride"])
def _extend_many_rows_kernel(
    rotated_ptr: gl.tensor, partials_ptr: gl.tensor, partial_lse_ptr: gl.tensor,
    cache_ptr: gl.tensor, block_table_ptr: gl.tensor, key_means_ptr: gl.tensor,
    segments_ptr: gl.tensor, totals_ptr: gl.tensor, listed_ptr: gl.tensor, scale: gl.tensor,
    tokens: gl.tensor, spans: gl.tensor, cache_block_stride: gl.tensor,
    cache_head_stride: gl.tensor, table_row_stride: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, BLOCK_Q: gl.constexpr, KV_TILE: gl.constexpr,
    D: gl.constexpr, KEY_BITS: gl.constexpr, BLOCK_SIZE: gl.constexpr, SOFT_CAP: gl.constexpr,
    SHIFTED: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr, ROLES: gl.constexpr,
) -> None:  # fmt: skip
    gl.static_assert(BLOCK_Q == 2 * ROWS and KV_TILE % TILE == 0)
    length, count = gl.load(totals_ptr + 1), gl.load(totals_ptr + 2)
    work, segment = gl.program_id(0) * length, gl.to_tensor(-1)
    for first in range(0, count, 256):
        index = first + gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
        starts = gl.load(segments_ptr + index * 8 + 2, index < count, 2**31 - 1)
        segment += gl.sum((starts <= work).to(gl.int32))
    _run(
        Pages(
            cache_ptr, cache_block_stride, cache_head_stride, None, key_means_ptr, spans, scale,
            KV_HEADS, D, KEY_BITS, BLOCK_SIZE, SHIFTED, TILE,
        ),
        _Share(
            segments_ptr, block_table_ptr, table_row_stride, segment, work,
            gl.minimum(work + length, gl.load(totals_ptr)), KV_HEADS, GROUP, KV_TILE,
        ),
        pipeline.allocate(2, gl.float16, gl.bfloat16, D, D, TILE, STAGES),
        _Vectors(rotated_ptr, partials_ptr, partial_lse_ptr, listed_ptr, tokens), SOFT_CAP, ROLES,
    )  # fmt: skip


@gluon.jit
def _run(
    pages: Pages, share: _Share, stages: Stages, vectors: _Vectors, SOFT_CAP: gl.constexpr,
    ROLES: gl.constexpr,
) -> None:  # fmt: skip
    gl.warp_specialize(
        [
            (_consume, (pages, share, stages, vectors, SOFT_CAP, gl.constexpr(0), ROLES)),
            (_consume, (pages, share, stages, vectors, SOFT_CAP, gl.constexpr(1), ROLES)),
            (_produce, (pages, share, stages, ROLES)),
        ],
        [4, ROLES.producer_warps], [ROLES.consumer_registers, ROLES.producer_registers],
    )  # fmt: skip


def launch(
    scratch: tuple[torch.Tensor, torch.Tensor, torch.Tensor],  # Rotated queries, partials and lse.
    cache: CodedCache,
    block_table: torch.Tensor,
    schedule: StreamKSchedule,  # Without a window.
    scale: float,
    soft_cap: float,
    settings: Settings,
) -> None:
    pages, means, tokens = cache.pages, cache.basis.key_means, len(scratch[0])
    _extend_many_rows_kernel[(schedule.programs if tokens else 0,)](
        *scratch, pages, block_table, means, schedule.segments, schedule.totals, schedule.listed,
        scale * LOG2_E.value, tokens, len(means), pages.stride(0), pages.stride(1),
        block_table.stride(0), **schedule.constants, KV_TILE=schedule.tile, D=cache.form.head_size,
        KEY_BITS=cache.form.key_bits, BLOCK_SIZE=pages.shape[2], SOFT_CAP=soft_cap * LOG2_E.value,
        SHIFTED=cache.shifted, TILE=settings.tile, STAGES=settings.stages,
        **settings.roles.arguments,
    )  # fmt: skip
