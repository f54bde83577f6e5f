"""The warp-specialised decode kernel on dense pages.

16-bit tokens, and FP8 keys for an FP8 query, are copied straight to shared memory. The producer
converts other FP8, since the tensor cores transpose only 16-bit values.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from vllm_overlay.common.attention.ops.frame import Queries, Work
from vllm_overlay.common.attention.ops.geometry import QTiling, padded
from vllm_overlay.common.attention.ops.hopper import frame, pipeline, table
from vllm_overlay.common.attention.ops.hopper.pipeline import (
    Source,
    Span,
    Stages,
    plain_layout,
    unpair,
)
from vllm_overlay.common.attention.ops.hopper.table import Table
from vllm_overlay.common.attention.ops.merge import Results


class _Pages(NamedTuple):
    ptr: gl.tensor
    block_stride: gl.tensor
    head_stride: gl.tensor
    scale: gl.tensor
    q_scale_ptr: gl.tensor | None  # Only for an FP8 query.
    k_scale_ptr: gl.tensor | None
    v_scale_ptr: gl.tensor | None
    SCALE_STRIDES: gl.constexpr  # A bit for each of the three.
    SLOT_STRIDE: gl.constexpr
    BLOCK_SIZE: gl.constexpr
    D: gl.constexpr
    DV: gl.constexpr
    TILE: gl.constexpr


@gluon.constexpr_function
def _tile_layout(size: int, run: int, warps: int, most: int = 8) -> gl.BlockedLayout:
    """A thread takes runs of so many channels, and up to `most` threads share a token."""
    threads = min(most, size // run)
    return gl.BlockedLayout([1, run], [32 // threads, threads], [warps, 1], [1, 0])


@gluon.jit
def _copy(
    target: gl.shared_memory_descriptor, pages: _Pages, span: Span, blocks: Table,
    position: gl.tensor, OFFSET: gl.constexpr, SIZE: gl.constexpr,
) -> None:  # fmt: skip
    """Start to copy SIZE channels of a tile, from OFFSET on. The rest becomes zero."""
    BITS: gl.constexpr = target.dtype.primitive_bitwidth
    COLUMNS: gl.constexpr = SIZE * pages.ptr.dtype.element_ty.primitive_bitwidth // BITS
    layout: gl.constexpr = _tile_layout(target.shape[1], 128 // BITS, gl.num_warps())
    token = gl.arange(0, pages.TILE, gl.SliceLayout(1, layout))
    block, slot, further = table.locate(blocks, position, token, pages.TILE, pages.BLOCK_SIZE)
    token_ptrs = pages.ptr + span.kv_head * pages.head_stride + block * pages.block_stride
    token_ptrs += slot.to(gl.int64) * pages.SLOT_STRIDE
    token_ptrs += further.to(gl.int64) * pages.SLOT_STRIDE + OFFSET
    column = gl.arange(0, target.shape[1], gl.SliceLayout(0, layout))[None, :]
    ptrs = token_ptrs.to(gl.pointer_type(target.dtype))[:, None] + column
    filled = (token >= span.first - position) & (token < span.end - position)
    async_copy.async_copy_global_to_shared(
        target, gl.multiple_of(ptrs, [16, 16]), filled[:, None] & (column < COLUMNS), ".cg"
    )


@gluon.jit
def _to_fp16(source: gl.shared_memory_descriptor) -> gl.tensor:
    """A tile of FP8, which lies there as words of four channels."""
    layout: gl.constexpr = _tile_layout(source.shape[1], 2, gl.num_warps(), 16)
    low, high = gl.inline_asm_elementwise(
        "{ .reg .b16 h<2>; mov.b32 {h0, h1}, $2;"
        " cvt.rn.f16x2.e4m3x2 $0, h0; cvt.rn.f16x2.e4m3x2 $1, h1; }",
        "=r,=r,r", [source.load(layout)], (gl.int32, gl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    halves = unpair(gl.join(low, high), gl.float16)
    return gl.reshape(halves, [source.shape[0], 4 * source.shape[1]])


@gluon.jit
def _make_buffers(pages: _Pages, DEPTH: gl.constexpr) -> tuple[gl.shared_memory_descriptor, ...]:
    """For FP8 keys and values. Those of keys take no room if nothing uses them."""
    KEYS: gl.constexpr = [DEPTH, pages.TILE, padded(pages.D) // 4]
    VALUES: gl.constexpr = [DEPTH, pages.TILE, padded(pages.DV) // 4]
    values = gl.allocate_shared_memory(gl.int32, VALUES, plain_layout(2))
    if pages.q_scale_ptr is None:
        return gl.allocate_shared_memory(gl.int32, KEYS, plain_layout(2)), values
    else:
        return values, values


@gluon.jit
def _begin(pages: _Pages, span: Span) -> tuple[Table, ...]:
    """The table for `_fetch`, which runs ahead, and the one for `_fill`."""
    blocks = table.open_at(span, pages.BLOCK_SIZE)
    return blocks, blocks


@gluon.jit
def _fetch(
    pages: _Pages, span: Span, position: gl.tensor, tables: gl.tuple, buffers: gl.tuple,
    slot: gl.tensor,
) -> tuple[Table, ...]:  # fmt: skip
    blocks = table.follow(tables[0], span, position - pages.TILE, pages.BLOCK_SIZE)
    _copy(buffers[1].index(slot), pages, span, blocks, position - pages.TILE, pages.D, pages.DV)
    if pages.q_scale_ptr is None:
        _copy(buffers[0].index(slot), pages, span, blocks, position, 0, pages.D)
    return blocks, tables[1]


@gluon.jit
def _fill(
    pages: _Pages, span: Span, position: gl.tensor, tables: gl.tuple, buffers: gl.tuple,
    slot: gl.tensor, stages: Stages, index: gl.tensor,
) -> tuple[Table, ...]:  # fmt: skip
    keys, values, blocks = stages.key_tiles.index(index), stages.value_tiles.index(index), tables[1]
    if pages.k_scale_ptr is None or pages.q_scale_ptr is not None:
        blocks = table.follow(blocks, span, position - pages.TILE, pages.BLOCK_SIZE)
        _copy(keys, pages, span, blocks, position, 0, pages.D)
        if pages.k_scale_ptr is None:
            _copy(values, pages, span, blocks, position - pages.TILE, pages.D, pages.DV)
        async_copy.mbarrier_arrive(stages.full.index(index))
    else:
        keys.store(_to_fp16(buffers[0].index(slot)).to(keys.dtype))
    if pages.k_scale_ptr is not None:
        values.store(_to_fp16(buffers[1].index(slot)))
    return tables[0], blocks


@gluon.jit
def _load_queries(
    pages: _Pages, kv_head: gl.tensor, query_ptrs: gl.tensor, live: gl.tensor
) -> tuple[gl.tensor, ...]:
    channel = gl.arange(0, padded(pages.D), gl.SliceLayout(0, live.type.layout.parent))[None, :]
    query = gl.load(query_ptrs[:, None] + channel, live[:, None] & (channel < pages.D), 0.0)
    scale = pages.scale
    if pages.q_scale_ptr is not None:
        scale *= gl.load(pages.q_scale_ptr + kv_head * (pages.SCALE_STRIDES & 1))
    if pages.k_scale_ptr is not None:
        scale *= gl.load(pages.k_scale_ptr + kv_head * (pages.SCALE_STRIDES >> 1 & 1))
    return query, scale


@gluon.jit
def _finish(pages: _Pages, kv_head: gl.tensor, output: gl.tensor, out_ptr: gl.tensor) -> gl.tensor:
    if pages.v_scale_ptr is not None:
        output *= gl.load(pages.v_scale_ptr + kv_head * (pages.SCALE_STRIDES >> 2))
    return output


@gluon.jit
def _fish_many_rows_kernel(
    out_ptr: gl.tensor, out_token_stride: gl.tensor, lse_ptr: gl.tensor | None,
    items_ptr: gl.tensor, partials_ptr: gl.tensor, partial_lse_ptr: gl.tensor,
    query_ptr: gl.tensor, cache_ptr: gl.tensor, block_table_ptr: gl.tensor,
    q_scale_ptr: gl.tensor, k_scale_ptr: gl.tensor, v_scale_ptr: gl.tensor, sinks_ptr: gl.tensor,
    scale: gl.tensor, query_token_stride: gl.tensor, query_head_stride: gl.tensor,
    cache_block_stride: gl.tensor, cache_head_stride: gl.tensor, table_row_stride: gl.tensor,
    SLOT_STRIDE: gl.constexpr, SCALE_STRIDES: gl.constexpr, BLOCK_SIZE: gl.constexpr,
    WINDOW: gl.constexpr, SOFT_CAP: gl.constexpr, D: gl.constexpr, DV: gl.constexpr,
    GROUP: gl.constexpr, Q_TILES_PER_KV_HEAD: gl.constexpr, Q_TILES: gl.constexpr,
    BLOCK_Q: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr, ROLES: gl.constexpr,
    PDL: gl.constexpr, members_ptr: gl.tensor | None = None,
    partial_idx_ptr: gl.tensor | None = None, MEMBER_ROWS: gl.constexpr = 0,
    PREFIX_BLOCK_Q: gl.constexpr = 0,
) -> None:  # fmt: skip
    QUERY_TYPE: gl.constexpr = query_ptr.dtype.element_ty
    # FP8 keys that are converted take more room than the settings have counted.
    KV_TILE: gl.constexpr = TILE if k_scale_ptr is None or QUERY_TYPE.is_fp8() else TILE // 2
    frame.run(
        frame.Reader(
            Source(_make_buffers, _begin, _fetch, _fill), _load_queries, _finish, QUERY_TYPE,
            QUERY_TYPE if k_scale_ptr is None else gl.float16, padded(D), padded(DV),
            pipeline.COPIED if k_scale_ptr is None else pipeline.STORED,
        ),
        _Pages(
            cache_ptr, cache_block_stride, cache_head_stride, scale,
            q_scale_ptr if QUERY_TYPE.is_fp8() else None, k_scale_ptr, v_scale_ptr, SCALE_STRIDES,
            SLOT_STRIDE, BLOCK_SIZE, D, DV, KV_TILE,
        ),
        frame.Launch(
            Queries(query_ptr, query_token_stride, query_head_stride, sinks_ptr),
            Work(
                items_ptr, block_table_ptr, table_row_stride, BLOCK_SIZE, members_ptr,
                partial_idx_ptr, MEMBER_ROWS, PREFIX_BLOCK_Q,
            ),
            Results(
                out_ptr, out_token_stride, lse_ptr, partials_ptr, partial_lse_ptr, None, True, 0, DV
            ),
            QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q),
            frame.Tail(None, None, None, None, None, 0, 0), WINDOW, SOFT_CAP,
        ),
        ROLES, KV_TILE, STAGES, PDL,
    )  # fmt: skip


KERNEL = _fish_many_rows_kernel
