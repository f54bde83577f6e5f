"""A producer warp group fills stages of shared memory, and consumer warp groups attend to them.

A stage holds one tile's keys and the values of the tile before. A consumer starts both products at
once, and takes the softmax of the first while the second runs. So n tiles take n + 1 stages.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from vllm_overlay.common.attention.ops.variants import LOWEST, soft_cap

ROWS = gl.constexpr(64)  # Of a consumer.
# How a producer fills the stages: by copies alone, also by stores, or with divided keys as well.
COPIED, STORED, DIVIDED = (gl.constexpr(n) for n in range(3))
# Among the warps of one partition. Triton 3.8 renamed it.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


class Stages(NamedTuple):
    key_tiles: gl.shared_memory_descriptor  # [stages, tokens, D]
    value_tiles: gl.shared_memory_descriptor
    # [stages, ROWS], all alike: what the keys were divided by, if a producer does that.
    divisors: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Span(NamedTuple):
    """The tokens that are read. Tiles begin at `start`, and no token before `first` is touched."""

    start: gl.tensor
    first: gl.tensor
    end: gl.tensor
    table_row_ptr: gl.tensor
    kv_head: gl.tensor


class Source(NamedTuple):
    """A producer's functions. Tokens outside the span must come out finite.

        buffers = make_buffers(pages, DEPTH)  # Its own shared memory, in so many slots.
        state = begin(pages, span)
        state = fetch(pages, span, position, state, buffers, slot)  # Starts copies into a slot.
        state = fill(pages, span, position, state, buffers, slot, stages, index)

    The last two concern the stage with the keys at `position`. With no slots, nothing is fetched.
    """

    make_buffers: gl.constexpr
    begin: gl.constexpr
    fetch: gl.constexpr
    fill: gl.constexpr


class Mask(NamedTuple):
    """Each row sees the tokens from its `first` to its `end`, and all see those of the last two."""

    first: gl.tensor | None
    end: gl.tensor
    common_first: gl.tensor
    common_end: gl.tensor


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int, dtype: gl.dtype) -> gl.DotOperandLayout:
    """Of the first factor, in registers, of a product with so many columns."""
    width = 32 // dtype.primitive_bitwidth
    parent = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 8 * width])
    return gl.DotOperandLayout(0, parent, width)


@gluon.constexpr_function
def shared_layout(columns: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits)


@gluon.constexpr_function
def plain_layout(rank: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(range(rank))[::-1])


@gluon.jit
def allocate(
    consumers: gl.tensor, KEY_TYPE: gl.constexpr, VALUE_TYPE: gl.constexpr, D: gl.constexpr,
    DV: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
) -> Stages:  # fmt: skip
    """Make the stages, for one or two consumers."""
    stages = Stages(
        gl.allocate_shared_memory(KEY_TYPE, [STAGES, TILE, D], shared_layout(D, KEY_TYPE)),
        gl.allocate_shared_memory(VALUE_TYPE, [STAGES, TILE, DV], shared_layout(DV, VALUE_TYPE)),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], plain_layout(1)),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for i in gl.static_range(STAGES):
        mbarrier.init(stages.full.index(i), 1)
    if consumers == 1:
        for i in gl.static_range(STAGES):
            mbarrier.init(stages.empty.index(i), 1)
    else:
        for i in gl.static_range(STAGES):
            mbarrier.init(stages.empty.index(i), 2)
    return stages


@gluon.jit
def viewed_as(stages: Stages, DTYPE: gl.constexpr) -> Stages:
    """The same stages, for keys and values of another type of the same width."""
    keys, values = stages.key_tiles, stages.value_tiles
    return Stages(
        keys._reinterpret(DTYPE, keys.shape, keys.layout),
        values._reinterpret(DTYPE, values.shape, values.layout), stages.divisors, stages.full,
        stages.empty,
    )  # fmt: skip


@gluon.jit
def _wait(barriers: gl.shared_memory_descriptor, step: gl.tensor, LAG: gl.constexpr) -> gl.tensor:
    """Wait for a step's stage, and return its index. A new barrier passes with a LAG of 1."""
    count = step.to(gl.uint32)
    index = (count % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(index), ((count // barriers.shape[0] + LAG) & 1).to(gl.int32))
    return index


@gluon.jit
def _acquire(stages: Stages, step: gl.tensor, FILLED: gl.constexpr) -> gl.tensor:
    """Wait until a step's stage is full, and return its index."""
    index = _wait(stages.full, step, 0)
    if FILLED != COPIED:
        # For the tensor cores to see it. In the producer, this would wait for all its copies.
        hopper.fence_async_shared()
    return index


@gluon.jit
def _arrive(barriers: gl.shared_memory_descriptor, index: gl.tensor) -> None:
    barrier()  # One thread arrives for all.
    mbarrier.arrive(barriers.index(index))


@gluon.jit
def _stop(span: Span, TILE: gl.constexpr) -> gl.tensor:
    """Past the last stage's position. An empty span has one tile."""
    return gl.maximum(span.end, span.start + 1) + TILE


@gluon.jit
def produce(
    source: Source, pages: gl.tuple, buffers: gl.tuple, span: Span, stages: Stages, step: gl.tensor,
    DEPTH: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Fill a span's stages, and return the next step. So many stages' fetches are in flight."""
    TILE: gl.constexpr = stages.key_tiles.shape[1]
    state, slot = source.begin(pages, span), gl.to_tensor(0)
    if DEPTH:
        for ahead in range(DEPTH):
            state = source.fetch(pages, span, span.start + ahead * TILE, state, buffers, ahead)
            async_copy.commit_group()
    for position in range(span.start, _stop(span, TILE), TILE):
        if DEPTH:
            async_copy.wait_group(DEPTH - 1)
        index = _wait(stages.empty, step, 1)
        state = source.fill(pages, span, position, state, buffers, slot, stages, index)
        _arrive(stages.full, index)
        if DEPTH:
            state = source.fetch(pages, span, position + DEPTH * TILE, state, buffers, slot)
            async_copy.commit_group()
            slot = gl.where(slot == DEPTH - 1, 0, slot + 1)
        step += 1
    if DEPTH:
        async_copy.wait_group(0)
    return step


@gluon.jit
def skip(span: Span, stages: Stages, step: gl.tensor) -> gl.tensor:
    """Pass a span's stages on, as a consumer that has no rows in it."""
    TILE: gl.constexpr = stages.key_tiles.shape[1]
    for _ in range(span.start, _stop(span, TILE), TILE):
        _arrive(stages.empty, _wait(stages.full, step, 0))
        step += 1
    return step


@gluon.jit
def as_operand(
    query: gl.tensor, TILE: gl.constexpr, SHARED: gl.constexpr, spent: gl.tensor | None = None
) -> gl.tensor:
    """Queries [ROWS, D] as `attend` takes them: in registers, or in shared memory.

    There they can take the place of an operand that is `spent`.
    """
    if SHARED:
        layout: gl.constexpr = shared_layout(query.shape[1], query.dtype)
        if spent is None:
            operand = gl.allocate_shared_memory(query.dtype, query.shape, layout)
        else:
            operand = spent._reinterpret(query.dtype, query.shape, layout)
        operand.store(query)
        hopper.fence_async_shared()
        barrier()
    else:
        operand = gl.convert_layout(query, operand_layout(TILE, query.dtype))
    return operand


@gluon.jit
def _start_dots(query: gl.tensor, stages: Stages, index: gl.tensor) -> gl.tensor:
    TILE: gl.constexpr = stages.key_tiles.shape[1]
    layout: gl.constexpr = operand_layout(TILE, query.dtype).parent
    unused = gl.zeros([ROWS, TILE], gl.float32, layout)
    keys = stages.key_tiles.index(index).permute((1, 0))
    return hopper.warpgroup_mma(query, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _scale_at(
    scale: gl.tensor, stages: Stages, index: gl.tensor, FILLED: gl.constexpr
) -> gl.tensor:
    by_row: gl.constexpr = gl.SliceLayout(1, product_layout(stages.key_tiles.shape[1]))
    if FILLED == DIVIDED:
        return stages.divisors.index(index).load(by_row) * scale
    else:
        return gl.full([ROWS], 1.0, gl.float32, by_row) * scale


@gluon.jit
def _softmax(
    dots: gl.tensor, scale: gl.tensor, position: gl.tensor, mask: Mask, m_i: gl.tensor,
    SOFT_CAP: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """A tile's weights, and the new maximum."""
    TILE: gl.constexpr = dots.shape[1]
    dots = gl.convert_layout(dots, product_layout(TILE), assert_trivial=True)
    if SOFT_CAP > 0:
        dots, scale = soft_cap(dots * scale[:, None], SOFT_CAP), gl.full_like(scale, 1.0)
    column = gl.arange(0, TILE, gl.SliceLayout(0, product_layout(TILE)))[None, :]
    # The first part is a constant for each register, and the second the same for all of a thread's.
    column, position_of_thread = column & ~6, position + (column & 6)
    if position + TILE > mask.common_end:
        dots = gl.where(column < mask.end[:, None] - position_of_thread, dots, float("-inf"))
    if mask.first is not None:  # noqa: SIM102 (decided at compile time)
        if position < mask.common_first:
            dots = gl.where(column >= mask.first[:, None] - position_of_thread, dots, float("-inf"))
    m_i = gl.maximum(m_i, gl.max(dots, axis=1) * scale)
    return gl.exp2(dots * scale[:, None] - m_i[:, None]), m_i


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
    even, odd = gl.split(gl.reshape(exps, [ROWS, exps.shape[1] // 2, 2]))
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
    query: gl.tensor, scale: gl.tensor, span: Span, mask: Mask, stages: Stages, step: gl.tensor,
    SOFT_CAP: gl.constexpr, FILLED: gl.constexpr, so_far: gl.tuple | None = None,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """The normalised output [ROWS, DV] of a span, its lse in base 2, and the next step.

    `so_far` is an output and its lse, to which the span is added.
    """
    TILE: gl.constexpr = stages.key_tiles.shape[1]
    DV: gl.constexpr = stages.value_tiles.shape[2]
    DTYPE: gl.constexpr = stages.value_tiles.dtype
    index = _acquire(stages, step, FILLED)
    dots = _start_dots(query, stages, index)
    tile_scale = _scale_at(scale, stages, index, FILLED)
    dots = hopper.warpgroup_mma_wait(0, deps=[dots])
    _arrive(stages.empty, index)
    if so_far is None:
        acc = gl.zeros([ROWS, DV], gl.float32, product_layout(DV))
        earlier = gl.full_like(tile_scale, LOWEST)
    else:
        acc, earlier = so_far[0], gl.convert_layout(so_far[1], tile_scale.type.layout)
    exps, m_i = _softmax(dots, tile_scale, span.start, mask, earlier, SOFT_CAP)
    alpha = gl.zeros_like(m_i) if so_far is None else gl.exp2(earlier - m_i)
    l_i, weights = alpha + gl.sum(exps, axis=1), _round(exps, DTYPE)
    for position in range(span.start + TILE, span.end, TILE):
        step += 1
        index = _acquire(stages, step, FILLED)
        tile_scale = _scale_at(scale, stages, index, FILLED)
        started = _start_dots(query, stages, index)
        summing = _start_sum(weights, acc, alpha, stages, index)
        dots = hopper.warpgroup_mma_wait(1, deps=[started])
        exps, m_new = _softmax(dots, tile_scale, position, mask, m_i, SOFT_CAP)
        alpha, m_i = gl.exp2(m_i - m_new), m_new
        l_i = l_i * alpha + gl.sum(exps, axis=1)
        # This passes at once. Its branch keeps ptxas from moving the next wait before the softmax.
        _wait(stages.full, step, 0)
        acc = hopper.warpgroup_mma_wait(0, deps=[summing])
        _arrive(stages.empty, index)
        weights = _round(exps, DTYPE)
    index = _acquire(stages, step + 1, FILLED)
    acc = hopper.warpgroup_mma_wait(0, deps=[_start_sum(weights, acc, alpha, stages, index)])
    _arrive(stages.empty, index)
    l_i = gl.where(l_i < 1e-30, 1e-30, l_i)
    output = acc * _for_rows_of(1 / l_i, acc)[:, None]
    return output, _for_rows_of(m_i + gl.log2(l_i), acc), step + 2
