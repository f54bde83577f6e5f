"""The loop of `ops.read_codes`, for up to 64 query rows on Hopper's asynchronous tensor cores.

A program is one warp group, and the SM's other programs fill its gaps. Its time is the length of a
warp's instructions, so the tensor cores do all that they can. Both products are transposed: the
codes reach them from registers, and are never dequantized. With `terms`, a weight

    2 ^ (score - m) * v_scale

costs one multiply-add and one exponential. A third product adds the weights up: as they are, times
v_zero, and over v_scale.

In bf16 a weight may grow by 2^80, so m is only the first tile's maximum. Where that overflows, the
span is read again with an online softmax.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from vllm_overlay.common.attention.ops.hopper.items import Mask, Span
from vllm_overlay.common.attention.ops.hopper.layouts import (
    barrier,
    operand_layout,
    product_layout,
    shared_layout,
)
from vllm_overlay.common.attention.ops.variants import LOWEST, soft_cap
from vllm_overlay.dotcache.ops.hopper import rows, terms, tiles
from vllm_overlay.dotcache.ops.hopper.rows import columns, lines, log2, reciprocal
from vllm_overlay.dotcache.ops.hopper.terms import SPANS, Queries, Tokens
from vllm_overlay.dotcache.ops.hopper.tiles import Pages, Stages
from vllm_overlay.dotcache.ops.quarters import MEAN_SPAN
from vllm_overlay.dotcache.ops.tiles import TILE

# A row's largest weight starts at 2^32, so that its products with codes are normal numbers.
_FIRST_EXPONENT = gl.constexpr(32.0)
_LARGEST_SUM = gl.constexpr(2.0**120)
_LINES = gl.constexpr(64)  # Of any wgmma. The sums have as many, of which the first are rows.


@gluon.jit
def _start_dots(
    words: gl.tuple, tokens: Tokens, index: gl.tensor, queries: Queries, position: gl.tensor,
    BITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    N: gl.constexpr = queries.sums.shape[0]
    further = terms.of_keys(tokens, index)
    further = gl.convert_layout(further, operand_layout(N, gl.bfloat16), assert_trivial=True)
    unused = gl.zeros([TILE, N], gl.float32, product_layout(N))
    codes, rotated = tiles.as_keys(words, BITS), queries.rotated.permute((1, 0))
    dots = hopper.warpgroup_mma(codes, rotated, unused, use_acc=False, is_async=True)
    return hopper.warpgroup_mma(further, terms.of_rows(queries, position), dots, is_async=True)


@gluon.jit
def _masked(
    exponents: gl.tensor, position: gl.tensor, span: Span, mask: Mask, GROUP: gl.constexpr,
    WINDOW: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    layout: gl.constexpr = exponents.type.layout
    token, row = position + lines(TILE, layout), columns(exponents.shape[1], layout)
    first_to_see = (token + 1 - mask.seen) * GROUP - mask.first_row
    # The first part of a row is a constant for each register, and the second for each thread.
    row, first_to_see = row & ~6, gl.where(token < span.end, first_to_see, _LINES) - (row & 6)
    visible = first_to_see <= row
    if WINDOW:
        visible &= first_to_see + WINDOW * GROUP > row
    return gl.where(visible, exponents, float("-inf"))


@gluon.jit
def _offset(m_i: gl.tensor) -> gl.tensor:
    """What is taken from a row's scores. Nothing, until it has seen a token."""
    return gl.where(m_i == LOWEST, 0.0, m_i)


@gluon.jit
def _by_column(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(0, product_layout(x.shape[0])))[None, :]


@gluon.jit
def _by_line(x: gl.tensor) -> gl.tensor:
    """The rows' numbers, as a column beside the sums."""
    if x.shape[0] < _LINES:
        x = gl.reshape(gl.permute(gl.join(x, x), (1, 0)), [_LINES])
    return gl.convert_layout(x, gl.SliceLayout(1, product_layout(8)))[:, None]


@gluon.jit
def _totals(sums: gl.tensor, N: gl.constexpr) -> tuple[gl.tensor, ...]:
    """For each row, its weights' sum: times the zero's byte, over the scale, and as they are."""
    high, low = gl.split(gl.reshape(sums, [_LINES, 4, 2]))
    x = high + low
    if N < _LINES:
        layout: gl.constexpr = gl.BlockedLayout([2, 1, 4], [1, 32, 1], [1, 4, 1], [2, 1, 0])
        x = gl.split(gl.permute(gl.convert_layout(gl.reshape(x, [2, N, 4]), layout), (1, 2, 0)))[0]
    even, odd = gl.split(gl.convert_layout(gl.reshape(x, [N, 2, 2]), rows.with_pairs(N)))
    zeros, l_i = gl.split(even)
    by_row: gl.constexpr = gl.SliceLayout(1, rows.layout(N))
    return (
        gl.convert_layout(zeros, by_row, assert_trivial=True),
        gl.convert_layout(l_i, by_row, assert_trivial=True),
        gl.convert_layout(gl.split(odd)[1], by_row, assert_trivial=True),
    )


@gluon.jit
def begin(pages: Pages, span: Span, stages: Stages, N: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Start the first loads, for N rows. The span may end later than that of `attend`."""
    headers, ahead = tiles.begin(pages, span, stages)
    return headers, ahead, terms.load_means(pages, span, span.start, N)


@gluon.jit
def _read(
    pages: Pages, span: Span, stages: Stages, begun: gl.tuple, queries: Queries, scale: gl.tensor,
    mask: Mask, online_until: gl.tensor, GROUP: gl.constexpr, WINDOW: gl.constexpr,
    SOFT_CAP: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """The weighted codes [D, N], the sums and m, which follows the tiles up to a position."""
    N: gl.constexpr = queries.sums.shape[0]
    BITS: gl.constexpr = pages.KEY_BITS
    headers, ahead, means = begun
    m_i = gl.full([N], LOWEST, gl.float32, gl.SliceLayout(1, rows.layout(N)))
    terms.meet_means(queries, means, BITS)
    terms.share_rows(queries, gl.zeros_like(m_i))
    tokens, index = terms.allocate_tokens(), gl.to_tensor(0)
    terms.share_headers(tokens, 0, headers[0], scale)
    terms.share_headers(tokens, 1, headers[1], scale)
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    barrier()
    before = span.start - TILE
    ahead = tiles.refill(pages, span, tiles.prefetch(pages, span, ahead, before), before, stages, 2)
    first_words = tiles.load_key_words(stages, 0, BITS, N)
    first_dots = _start_dots(first_words, tokens, 0, queries, span.start, BITS)
    dots = hopper.warpgroup_mma_wait(0, deps=[first_dots])
    weights = gl.allocate_shared_memory(
        gl.bfloat16, [_LINES, TILE], shared_layout(TILE, gl.bfloat16)
    )
    acc = gl.zeros([pages.D, N], gl.float32, product_layout(N))
    sums = gl.zeros([_LINES, 8], gl.float32, product_layout(8))
    k_scale, v_log2 = terms.load_scales(tokens, 0, N)
    for position in range(span.start, span.end, TILE):
        async_copy.wait_group(1)
        barrier()
        upcoming, following = position + TILE, gl.where(index == tiles.STAGES - 1, 0, index + 1)
        key_words = tiles.load_key_words(stages, following, BITS, N)
        value_words, scores = tiles.load_value_words(stages, index), dots * k_scale
        if SOFT_CAP > 0:
            scores = soft_cap(scores, SOFT_CAP) - _by_column(_offset(m_i))
        exponents, is_masked = scores + v_log2, upcoming > gl.minimum(mask.seen, span.end)
        if WINDOW:
            is_masked |= position + WINDOW < mask.seq_len
        needs_means = upcoming.to(gl.uint32) % (SPANS * MEAN_SPAN) == 0
        if is_masked | needs_means | (position <= online_until):
            if is_masked:
                exponents = _masked(exponents, position, span, mask, GROUP, WINDOW)
            if position <= online_until:
                excess = gl.convert_layout(gl.max(exponents, axis=0), m_i.type.layout)
                m_new = gl.maximum(m_i, _offset(m_i) + excess - _FIRST_EXPONENT)
                shift, m_i = _offset(m_new) - _offset(m_i), m_new
                shifts = _by_column(shift)
                exponents -= shifts
                if position > span.start:
                    sums *= gl.exp2(-gl.maximum(_by_line(shift), 0.0))
                    acc *= gl.exp2(-gl.maximum(shifts, 0.0))
            if needs_means:
                terms.meet_means(queries, terms.load_means(pages, span, upcoming, N), BITS)
            if needs_means | (position <= online_until):
                taken = _offset(m_i) if SOFT_CAP == 0 else gl.zeros_like(m_i)
                terms.share_rows(queries, taken * reciprocal(-scale))
        group_ptrs = tiles.prefetch(pages, span, ahead, position)
        weights.slice(0, N).store(gl.permute(gl.exp2(exponents).to(gl.bfloat16), (1, 0)))
        terms.share_headers(tokens, 3 - index - following, ahead.headers, scale)
        hopper.fence_async_shared()
        barrier()
        summing = hopper.warpgroup_mma(weights, terms.of_values(tokens, index), sums, is_async=True)
        # After the last tile, this one is in vain.
        started = _start_dots(key_words, tokens, following, queries, upcoming, BITS)
        if pages.D == 256:  # The values need the keys' registers.
            started, summing = hopper.warpgroup_mma_wait(0, deps=[started, summing])
        values, of_rows = tiles.as_values(value_words, N), weights.slice(0, N).permute((1, 0))
        mixing = hopper.warpgroup_mma(values, of_rows, acc, is_async=True)
        k_scale, v_log2 = terms.load_scales(tokens, following, N)
        ahead = tiles.refill(pages, span, group_ptrs, position, stages, index)
        dots, acc, sums = hopper.warpgroup_mma_wait(0, deps=[started, mixing, summing])
        index = following
    async_copy.wait_group(0)
    return acc, sums, m_i


@gluon.jit
def attend(
    pages: Pages, span: Span, stages: Stages, begun: gl.tuple, rotated: gl.tensor, scale: gl.tensor,
    mask: Mask, GROUP: gl.constexpr, WINDOW: gl.constexpr, SOFT_CAP: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """The rotated output [N, D] in fp16, a factor for each of its rows, and their lse in base 2.

    The queries [N, D] must fit fp16. `begun` is what `begin` gave.
    """
    N: gl.constexpr = rotated.shape[0]
    queries = terms.share_queries(rotated, pages.KEY_BITS)
    # Up to there, a tile may hold a row's first token.
    online_until = gl.maximum(span.start, mask.seq_len - WINDOW) if WINDOW else span.start
    acc = gl.zeros([pages.D, N], gl.float32, product_layout(N))
    m_i = gl.zeros([N], gl.float32, gl.SliceLayout(1, rows.layout(N)))
    zeros, l_i, total, is_due = m_i, m_i, m_i, gl.to_tensor(True)
    while is_due:
        acc, sums, m_i = _read(
            pages, span, stages, begun, queries, scale, mask, online_until, GROUP, WINDOW, SOFT_CAP
        )
        zeros, l_i, total = _totals(sums, N)
        fits = (l_i < _LARGEST_SUM) & (total < _LARGEST_SUM)  # An overflow may leave NaN.
        is_due = (gl.min(fits.to(gl.int32)) == 0) & (online_until < span.end)
        if is_due:
            begun, online_until = begin(pages, span, stages, N), span.end

    # Over the sum of the weights, the output lies among the codes.
    inverse = reciprocal(gl.where(total < 2.0**20, 2.0**20, total))
    unit = gl.where(tiles.is_high_value(pages.D, N), 2.0**9, 2.0**13)
    output = acc * (_by_column(inverse * 2.0**120) * unit)
    output -= _by_column(zeros * inverse * (15 / 255))
    l_i = gl.where(l_i < 1e-35, 1e-35, l_i)
    return tiles.from_value_order(output.to(gl.float16)), total * reciprocal(l_i), m_i + log2(l_i)
