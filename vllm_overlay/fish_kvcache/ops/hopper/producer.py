"""The producer, which fills the stages from dense pages. Tokens outside the span become zero.

16-bit tokens, and FP8 keys for an FP8 query, are copied straight to a stage. Other FP8 goes through
buffers and is converted, since the tensor cores transpose only 16-bit values.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from vllm_overlay.common.attention.ops.geometry import padded
from vllm_overlay.common.attention.ops.hopper.items import Span
from vllm_overlay.common.attention.ops.hopper.layouts import plain_layout
from vllm_overlay.fish_kvcache.ops.hopper import pipeline, table
from vllm_overlay.fish_kvcache.ops.hopper.pipeline import Stages, unpair
from vllm_overlay.fish_kvcache.ops.hopper.table import Table

_DEPTH = gl.constexpr(3)  # Stages whose FP8 is on its way to the buffers.


class Pages(NamedTuple):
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
    target: gl.shared_memory_descriptor, pages: Pages, span: Span, blocks: Table,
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
def _make_buffers(pages: Pages) -> tuple[gl.shared_memory_descriptor, ...]:
    """For FP8 keys and values. Those of keys take no room if nothing uses them."""
    KEYS: gl.constexpr = [_DEPTH, pages.TILE, padded(pages.D) // 4]
    VALUES: gl.constexpr = [_DEPTH, pages.TILE, padded(pages.DV) // 4]
    values = gl.allocate_shared_memory(gl.int32, VALUES, plain_layout(2))
    if pages.q_scale_ptr is None:
        return gl.allocate_shared_memory(gl.int32, KEYS, plain_layout(2)), values
    else:
        return values, values


@gluon.jit
def _fetch(
    pages: Pages, span: Span, position: gl.tensor, blocks: Table, buffers: gl.tuple, slot: gl.tensor
) -> Table:
    """Start the copies into a slot of the buffers, for the stage with the keys at this position."""
    blocks = table.follow(blocks, span, position - pages.TILE, pages.BLOCK_SIZE)
    _copy(buffers[1].index(slot), pages, span, blocks, position - pages.TILE, pages.D, pages.DV)
    if pages.q_scale_ptr is None:
        _copy(buffers[0].index(slot), pages, span, blocks, position, 0, pages.D)
    async_copy.commit_group()
    return blocks


@gluon.constexpr_function
def arrivals(copies: bool, converts: bool) -> int:
    """Those that fill a stage: each thread's copies, and one for all stores."""
    return 128 * copies + converts


@gluon.jit
def run(pages: Pages, span: Span, stages: Stages) -> None:
    """An empty span has one tile."""
    TILE: gl.constexpr = pages.TILE
    CONVERTS: gl.constexpr = pages.k_scale_ptr is not None
    blocks, step = table.open_at(span, pages.BLOCK_SIZE), gl.to_tensor(0)
    if CONVERTS:
        buffers, ahead, slot = _make_buffers(pages), blocks, gl.to_tensor(0)
        for each in range(_DEPTH):
            ahead = _fetch(pages, span, span.start + each * TILE, ahead, buffers, each)
    for position in range(span.start, gl.maximum(span.end, span.start + 1) + TILE, TILE):
        if CONVERTS:
            async_copy.wait_group(_DEPTH - 1)
        index = pipeline.wait(stages.empty, step, 1)
        keys, values = stages.key_tiles.index(index), stages.value_tiles.index(index)
        if not CONVERTS or pages.q_scale_ptr is not None:
            blocks = table.follow(blocks, span, position - TILE, pages.BLOCK_SIZE)
            _copy(keys, pages, span, blocks, position, 0, pages.D)
            if not CONVERTS:
                _copy(values, pages, span, blocks, position - TILE, pages.D, pages.DV)
            async_copy.mbarrier_arrive(stages.full.index(index), increment_count=False)
        else:
            keys.store(_to_fp16(buffers[0].index(slot)).to(keys.dtype))
        if CONVERTS:
            values.store(_to_fp16(buffers[1].index(slot)))
            pipeline.arrive(stages.full, index)
            ahead = _fetch(pages, span, position + _DEPTH * TILE, ahead, buffers, slot)
            slot = gl.where(slot == _DEPTH - 1, 0, slot + 1)
        step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
