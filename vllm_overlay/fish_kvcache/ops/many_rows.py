"""The warp-specialised decode kernel on dense pages.

16-bit tokens, and FP8 keys for an FP8 query, are copied straight to shared memory. Other FP8 goes
through the producer's registers, since the tensor cores transpose only 16-bit values.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from vllm_overlay.common.attention.ops.frame import Queries, Work
from vllm_overlay.common.attention.ops.geometry import QTiling, padded
from vllm_overlay.common.attention.ops.hopper import frame
from vllm_overlay.common.attention.ops.hopper.pipeline import Span, Stages, unpair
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
    PREFETCH: gl.constexpr


@gluon.constexpr_function
def _tile_layout(size: int, run: int, warps: int) -> gl.BlockedLayout:
    """A thread takes runs of so many channels, and up to eight threads share a token."""
    threads = min(8, size // run)
    return gl.BlockedLayout([1, run], [32 // threads, threads], [warps, 1], [1, 0])


@gluon.jit
def _locate(
    pages: _Pages, span: Span, position: gl.tensor, OFFSET: gl.constexpr, SIZE: gl.constexpr,
    RUN: gl.constexpr, IN_WORDS: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """Pointers [tokens, SIZE padded] to a tile's channels from OFFSET on, and which to read.

    IN_WORDS, they point to words of four FP8 channels, which the compiler leaves whole in a loop.
    """
    COLUMNS: gl.constexpr = SIZE // 4 if IN_WORDS else SIZE
    layout: gl.constexpr = _tile_layout(padded(COLUMNS), RUN, gl.num_warps())
    token = gl.arange(0, pages.TILE, gl.SliceLayout(1, layout))
    filled = (token >= span.first - position) & (token < span.end - position)
    tile = position.to(gl.uint32) // pages.TILE
    if pages.BLOCK_SIZE % pages.TILE == 0:
        place, slot = tile * pages.TILE, token
        exists = (position >= span.start) & (position < span.end)
    elif pages.TILE % pages.BLOCK_SIZE == 0:
        place = tile * pages.TILE + token.to(gl.uint32) // pages.BLOCK_SIZE * pages.BLOCK_SIZE
        slot, exists = token % pages.BLOCK_SIZE, filled
    else:
        place, slot, exists = tile * pages.TILE + token.to(gl.uint32), token * 0, filled
    block = gl.load(span.table_row_ptr + place // pages.BLOCK_SIZE, exists, 0).to(gl.uint32)
    token_ptrs = (
        pages.ptr + span.kv_head * pages.head_stride + block.to(gl.int64) * pages.block_stride
    )
    token_ptrs += (place % pages.BLOCK_SIZE).to(gl.int64) * pages.SLOT_STRIDE
    token_ptrs += slot.to(gl.int64) * pages.SLOT_STRIDE + OFFSET
    if IN_WORDS:
        token_ptrs = token_ptrs.to(gl.pointer_type(gl.int32))
    column = gl.arange(0, padded(COLUMNS), gl.SliceLayout(0, layout))[None, :]
    return token_ptrs[:, None] + column, filled[:, None] & (column < COLUMNS)


@gluon.jit
def _load(
    pages: _Pages, span: Span, position: gl.tensor, OFFSET: gl.constexpr, SIZE: gl.constexpr
) -> gl.tensor:
    ptrs, mask = _locate(pages, span, position, OFFSET, SIZE, 2, True)
    return gl.load(gl.multiple_of(ptrs, [8, 8]), mask, 0, eviction_policy="evict_first")


@gluon.jit
def _to_fp16(words: gl.tensor) -> gl.tensor:
    low, high = gl.inline_asm_elementwise(
        "{ .reg .b16 h<2>; mov.b32 {h0, h1}, $2;"
        " cvt.rn.f16x2.e4m3x2 $0, h0; cvt.rn.f16x2.e4m3x2 $1, h1; }",
        "=r,=r,r", [words], (gl.int32, gl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    return gl.reshape(unpair(gl.join(low, high), gl.float16), [words.shape[0], 4 * words.shape[1]])


@gluon.jit
def _prefetch(pages: _Pages, span: Span, position: gl.tensor) -> None:
    """Ask for a tile's FP8 values in L2, 64 bytes at a time."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [gl.num_warps(), 1], [1, 0])
    token = position + gl.arange(0, pages.TILE, gl.SliceLayout(1, layout))
    token = gl.maximum(gl.minimum(token, span.end - 1), span.first).to(gl.uint32)
    block = gl.load(span.table_row_ptr + token // pages.BLOCK_SIZE)
    ptrs = pages.ptr + span.kv_head * pages.head_stride + block.to(gl.int64) * pages.block_stride
    ptrs += (token % pages.BLOCK_SIZE).to(gl.int32) * pages.SLOT_STRIDE + pages.D
    piece = gl.arange(0, padded(pages.DV) // 64, gl.SliceLayout(0, layout))[None, :]
    gl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l",
        [ptrs[:, None] + gl.minimum(piece * 64, pages.DV - 1)], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@gluon.jit
def _fetch(pages: _Pages, span: Span, position: gl.tensor) -> tuple[gl.tensor, ...]:
    keys, values = position, position  # Of what is not fetched, anything will do.
    if pages.k_scale_ptr is not None:
        if pages.PREFETCH:
            _prefetch(pages, span, position + (pages.PREFETCH - 1) * pages.TILE)
        values = _load(pages, span, position - pages.TILE, pages.D, pages.DV)
        if pages.q_scale_ptr is None:
            keys = _load(pages, span, position, 0, pages.D)
    return keys, values


@gluon.jit
def _copy(
    target: gl.shared_memory_descriptor, pages: _Pages, span: Span, position: gl.tensor,
    OFFSET: gl.constexpr, SIZE: gl.constexpr,
) -> None:  # fmt: skip
    RUN: gl.constexpr = 128 // target.dtype.primitive_bitwidth
    ptrs, mask = _locate(pages, span, position, OFFSET, SIZE, RUN, False)
    async_copy.async_copy_global_to_shared(target, ptrs, mask, cache_modifier=".cg")


@gluon.jit
def _fill(
    pages: _Pages, span: Span, position: gl.tensor, held: gl.tuple, stages: Stages, index: gl.tensor
) -> None:
    keys, values = stages.key_tiles.index(index), stages.value_tiles.index(index)
    if pages.k_scale_ptr is None:
        _copy(keys, pages, span, position, 0, pages.D)
        _copy(values, pages, span, position - pages.TILE, pages.D, pages.DV)
        async_copy.mbarrier_arrive(stages.full.index(index))
    else:
        values.store(_to_fp16(held[1]))
        if pages.q_scale_ptr is None:
            keys.store(_to_fp16(held[0]).to(keys.dtype))
        hopper.fence_async_shared()
        if pages.q_scale_ptr is not None:
            _copy(keys, pages, span, position, 0, pages.D)
            async_copy.mbarrier_arrive(stages.full.index(index))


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
    frame.run(
        frame.Reader(
            _fetch, _fill, _load_queries, _finish, QUERY_TYPE,
            QUERY_TYPE if k_scale_ptr is None else gl.float16, padded(D), padded(DV), False,
        ),
        _Pages(
            cache_ptr, cache_block_stride, cache_head_stride, scale,
            q_scale_ptr if QUERY_TYPE.is_fp8() else None, k_scale_ptr, v_scale_ptr, SCALE_STRIDES,
            SLOT_STRIDE, BLOCK_SIZE, D, DV, TILE, ROLES.prefetch_tiles,
        ),
        frame.Launch(
            Queries(query_ptr, query_token_stride, query_head_stride, sinks_ptr),
            Work(
                items_ptr, block_table_ptr, table_row_stride, BLOCK_SIZE, members_ptr,
                partial_idx_ptr, MEMBER_ROWS, PREFIX_BLOCK_Q,
            ),
            Results(out_ptr, out_token_stride, lse_ptr, partials_ptr, partial_lse_ptr, None, 1, 0, DV),
            QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q),
            frame.Tail(None, None, None, None, None, 0, 0), WINDOW, SOFT_CAP,
        ),
        ROLES, TILE, STAGES, PDL,
    )  # fmt: skip


KERNEL = _fish_many_rows_kernel
