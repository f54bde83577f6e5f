"""A producer warp group fills stages of shared memory, and consumer warp groups attend to them.

A stage holds one tile's keys and the values of the tile before. A consumer starts both products at
once, and takes the softmax of the first while the second runs. So n tiles take n + 1 stages.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from vllm_overlay.common.attention.ops.hopper.items import Span
from vllm_overlay.common.attention.ops.hopper.layouts import (
    barrier,
    operand_layout,
    product_layout,
    shared_layout,
)
from vllm_overlay.common.attention.ops.variants import LOWEST, soft_cap

ROWS = gl.constexpr(64)  # Of a consumer.


class Stages(NamedTuple):
    key_tiles: gl.shared_memory_descriptor  # [stages, tokens, D]
    value_tiles: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Mask(NamedTuple):
    """Each row sees the tokens from its `first` to its `end`, and all see those of the last two."""

    first: gl.tensor | None
    end: gl.tensor
    common_first: gl.tensor
    common_end: gl.tensor


@gluon.jit
def allocate(
    ARRIVALS: gl.constexpr, consumers: gl.tensor, KEY_TYPE: gl.constexpr, VALUE_TYPE: gl.constexpr,
    D: gl.constexpr, DV: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
) -> Stages:  # fmt: skip
    """Make the stages, for a producer that arrives so often, and one or two consumers."""
    stages = Stages(
        gl.allocate_shared_memory(KEY_TYPE, [STAGES, TILE, D], shared_layout(D, KEY_TYPE)),
        gl.allocate_shared_memory(VALUE_TYPE, [STAGES, TILE, DV], shared_layout(DV, VALUE_TYPE)),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for i in gl.static_range(STAGES):
        mbarrier.init(stages.full.index(i), ARRIVALS)
    if consumers == 1:
        for i in gl.static_range(STAGES):
            mbarrier.init(stages.empty.index(i), 1)
    else:
        for i in gl.static_range(STAGES):
            mbarrier.init(stages.empty.index(i), 2)
    return stages


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, step: gl.tensor, LAG: gl.constexpr) -> gl.tensor:
    """Wait for a step's stage, and return its index. A new barrier passes with a LAG of 1."""
    count = step.to(gl.uint32)
    index = (count % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(index), ((count // barriers.shape[0] + LAG) & 1).to(gl.int32))
    return index


@gluon.jit
def _acquire(stages: Stages, step: gl.tensor, STORED: gl.constexpr) -> gl.tensor:
    """Wait until a step's stage is full, and return its index."""
    index = wait(stages.full, step, 0)
    if STORED:
        # For the tensor cores to see the stores. In the producer, it would wait for all copies.
        hopper.fence_async_shared()
    return index


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, index: gl.tensor) -> None:
    barrier()  # One thread arrives for all.
    mbarrier.arrive(barriers.index(index))


@gluon.jit
def _start_dots(query: gl.shared_memory_descriptor, stages: Stages, index: gl.tensor) -> gl.tensor:
    TILE: gl.constexpr = stages.key_tiles.shape[1]
    layout: gl.constexpr = operand_layout(TILE, query.dtype).parent
    unused = gl.zeros([ROWS, TILE], gl.float32, layout)
    keys = stages.key_tiles.index(index).permute((1, 0))
    return hopper.warpgroup_mma(query, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    dots: gl.tensor, scale: gl.tensor, position: gl.tensor, mask: Mask, m_i: gl.tensor,
    SOFT_CAP: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """A tile's weights, and the new maximum."""
    TILE: gl.constexpr = dots.shape[1]
    dots = gl.convert_layout(dots, product_layout(TILE), assert_trivial=True)
    if SOFT_CAP > 0:
        dots, scale = soft_cap(dots * scale, SOFT_CAP), 1.0
    column = gl.arange(0, TILE, gl.SliceLayout(0, product_layout(TILE)))[None, :]
    # The first part is a constant for each register, and the second the same for all of a thread's.
    column, position_of_thread = column & ~6, position + (column & 6)
    if position + TILE > mask.common_end:
        dots = gl.where(column < mask.end[:, None] - position_of_thread, dots, float("-inf"))
    if mask.first is not None:  # noqa: SIM102 (decided at compile time)
        if position < mask.common_first:
            dots = gl.where(column >= mask.first[:, None] - position_of_thread, dots, float("-inf"))
    m_i = gl.maximum(m_i, gl.max(dots, axis=1) * scale)
    return gl.exp2(dots * scale - m_i[:, None]), m_i


@gluon.jit
def _for_rows_of(x: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)


@gluon.jit
def unpair(pairs: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The 16-bit halves of words, in a last dimension of two. It costs no instruction."""
    return gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(DTYPE, bitcast=True)


@gluon.jit
def _round(exps: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The weights in pairs. Single halves would be taken apart and joined again around a loop."""
    even, odd = gl.split(gl.reshape(exps, [exps.shape[0], exps.shape[1] // 2, 2]))
    TYPE: gl.constexpr = "f16" if gl.float16 == DTYPE else "bf16"
    return gl.inline_asm_elementwise(
        f"cvt.rn.{TYPE}x2.f32 $0, $2, $1;", "=r,f,f", [even, odd], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def _start_sum(
    pairs: gl.tensor, acc: gl.tensor, alpha: gl.tensor, stages: Stages, index: gl.tensor
) -> gl.tensor:
    values = stages.value_tiles.index(index)
    weights = gl.reshape(unpair(pairs, values.dtype), [ROWS, values.shape[0]])
    weights = gl.convert_layout(weights, operand_layout(values.shape[1], values.dtype))
    acc *= _for_rows_of(alpha, acc)[:, None]
    return hopper.warpgroup_mma(weights, values, acc, is_async=True)


@gluon.jit
def attend(
    query: gl.tensor, scale: gl.tensor, span: Span, mask: Mask, stages: Stages,
    SOFT_CAP: gl.constexpr, STORED: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """The normalised output [ROWS, DV] of a span, and its lse in base 2.

    STORED says that the producer fills the stages by stores, and not by copies alone.
    """
    TILE: gl.constexpr = stages.key_tiles.shape[1]
    DV: gl.constexpr = stages.value_tiles.shape[2]
    DTYPE: gl.constexpr = stages.value_tiles.dtype
    layout: gl.constexpr = shared_layout(query.shape[1], query.dtype)
    operand = gl.allocate_shared_memory(query.dtype, query.shape, layout, query)
    hopper.fence_async_shared()
    barrier()
    step = gl.to_tensor(0)
    index = _acquire(stages, step, STORED)
    dots = hopper.warpgroup_mma_wait(0, deps=[_start_dots(operand, stages, index)])
    arrive(stages.empty, index)
    acc = gl.zeros([ROWS, DV], gl.float32, product_layout(DV))
    m_i = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, product_layout(TILE)))
    exps, m_i = _softmax(dots, scale, span.start, mask, m_i, SOFT_CAP)
    alpha, l_i, weights = gl.zeros_like(m_i), gl.sum(exps, axis=1), _round(exps, DTYPE)
    for position in range(span.start + TILE, span.end, TILE):
        step += 1
        index = _acquire(stages, step, STORED)
        started = _start_dots(operand, stages, index)
        summing = _start_sum(weights, acc, alpha, stages, index)
        dots = hopper.warpgroup_mma_wait(1, deps=[started])
        exps, m_new = _softmax(dots, scale, position, mask, m_i, SOFT_CAP)
        alpha, m_i = gl.exp2(m_i - m_new), m_new
        l_i = l_i * alpha + gl.sum(exps, axis=1)
        # This passes at once. Its branch keeps ptxas from moving the next wait before the softmax.
        wait(stages.full, step, 0)
        acc = hopper.warpgroup_mma_wait(0, deps=[summing])
        arrive(stages.empty, index)
        weights = _round(exps, DTYPE)
    index = _acquire(stages, step + 1, STORED)
    acc = hopper.warpgroup_mma_wait(0, deps=[_start_sum(weights, acc, alpha, stages, index)])
    arrive(stages.empty, index)
    l_i = gl.where(l_i < 1e-30, 1e-30, l_i)
    output = acc * _for_rows_of(1 / l_i, acc)[:, None]
    return output, _for_rows_of(m_i + gl.log2(l_i), acc)
