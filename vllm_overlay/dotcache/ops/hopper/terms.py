"""What the headers add to a score, as 16 further channels of the keys' product.

    score - m = k_scale * (codes . q - k_zero * sum(q) + share / k_scale * mean . q - m / k_scale)

Each of the last three terms is a token's number times a query row's. Both are held as the sum of
two bf16, and the four products of their parts take four channels. The last four channels are spare.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_overlay.common.attention.ops.hopper.items import Span
from vllm_overlay.common.attention.ops.hopper.layouts import (
    barrier,
    plain_layout,
    product_layout,
    shared_layout,
)
from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.hopper import rows
from vllm_overlay.dotcache.ops.hopper.rows import columns, lines, log2, reciprocal
from vllm_overlay.dotcache.ops.hopper.tiles import STAGES, Pages
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN, SHARE_STEPS, SHARE_ZERO
from vllm_overlay.dotcache.ops.tiles import TILE, UNIT

SPANS = gl.constexpr(8)  # Whose mean keys meet the queries at one time.
_LEAST_SCALE = gl.constexpr(2.0**-67)  # Below any that is stored. It keeps a blank page finite.


class Tokens(NamedTuple):
    """For each stage, the keys' and then the values'."""

    # [stages, 2 * tokens, 8], in pairs: the zero's byte, share / scale, 1 / scale, and 1.
    terms: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor  # [stages, 2 * tokens]: a key's factor, a value's log2


class Queries(NamedTuple):
    rotated: gl.shared_memory_descriptor  # [N, D], less the factor of a high nibble
    sums: gl.tensor  # [N]: what a zero's byte is multiplied by
    mean_dots: gl.shared_memory_descriptor  # [N, SPANS]
    terms: gl.shared_memory_descriptor  # [SPANS, N, 16]


@gluon.jit
def _parts(x: gl.tensor) -> tuple[gl.tensor, ...]:
    high = (x.to(gl.int32, bitcast=True) & -0x10000).to(gl.float32, bitcast=True)
    return high, x - high


@gluon.jit
def _side_by_side(x0: gl.tensor, x1: gl.tensor, x2: gl.tensor, x3: gl.tensor) -> gl.tensor:
    """In two further dimensions."""
    return gl.join(gl.join(x0, x2), gl.join(x1, x3))


@gluon.jit
def allocate_tokens() -> Tokens:
    return Tokens(
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, 2 * TILE, 8], gl.NVMMASharedLayout(0, 16)),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * TILE], plain_layout(1)),
    )


@gluon.jit
def share_headers(tokens: Tokens, index: gl.tensor, headers: gl.tensor, scale: gl.tensor) -> None:
    """Each thread works out one header's numbers. The terms are finite whatever it holds."""
    stored = (headers & -0x10000).to(gl.float32, bitcast=True)
    own_scale = gl.where(stored < _LEAST_SCALE, _LEAST_SCALE, stored)
    inverse = reciprocal(gl.maximum(stored, _LEAST_SCALE))
    # Below the bits of 2^23, a byte is a float already.
    zero = (headers >> 8 & 255 | 0x4B000000).to(gl.float32, bitcast=True) - 2.0**23
    share = (headers & 255 | 0x4B000000).to(gl.float32, bitcast=True) - (2.0**23 + SHARE_ZERO)
    share_high, share_low = _parts(share * inverse)
    inverse_high, inverse_low = _parts(inverse)
    nought = gl.zeros_like(zero)
    terms = gl.join(
        _side_by_side(zero, share_high, inverse_high, nought + 1),
        _side_by_side(nought, share_low, inverse_low, nought),
    )
    tokens.terms.index(index).store(gl.reshape(terms, [2 * TILE, 8]).to(gl.bfloat16))
    is_key = gl.arange(0, 2 * TILE, headers.type.layout) < TILE
    tokens.scales.index(index).store(gl.where(is_key, own_scale * (scale * UNIT), log2(own_scale)))


@gluon.jit
def load_scales(tokens: Tokens, index: gl.tensor, N: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The keys' and the values', as columns beside a product."""
    layout: gl.constexpr = gl.SliceLayout(1, product_layout(N))
    both = tokens.scales.index(index)
    return both.slice(0, TILE).load(layout)[:, None], both.slice(TILE, TILE).load(layout)[:, None]


@gluon.jit
def of_keys(tokens: Tokens, index: gl.tensor) -> gl.tensor:
    """The tokens' side [tokens, 16]."""
    terms = tokens.terms.index(index).slice(0, TILE).load(product_layout(8))
    return gl.reshape(gl.permute(gl.join(terms, terms), (0, 2, 1)), [TILE, 16])


@gluon.jit
def of_values(tokens: Tokens, index: gl.tensor) -> gl.shared_memory_descriptor:
    return tokens.terms.index(index).slice(TILE, TILE)


@gluon.jit
def _dots_with(
    rotated: gl.shared_memory_descriptor, vectors: gl.tensor, BITS: gl.constexpr
) -> gl.tensor:
    """The queries' dots [N, SPANS] with so many vectors."""
    N: gl.constexpr = rotated.shape[0]
    D: gl.constexpr = rotated.shape[1]
    if BITS == 4:  # The odd quarters cannot grow, as a mean may fill fp16. So the even ones shrink.
        vectors *= gl.where((lines(D, rows.factor(1, N)) & D // 4) == 0, 1 / 16, 1.0).to(gl.float16)
    return rows.times(rotated.load(rows.factor(0, N)), vectors) * (16.0 if BITS == 4 else 1.0)


@gluon.jit
def share_queries(rotated: gl.tensor, BITS: gl.constexpr) -> Queries:
    N: gl.constexpr = rotated.shape[0]
    Q: gl.constexpr = rotated.shape[1] // 4
    layout: gl.constexpr = rotated.type.layout
    if BITS == 4:
        rotated *= gl.where((columns(4 * Q, layout) & Q) != 0, 1 / 16, 1.0)
    shared = gl.allocate_shared_memory(
        gl.float16, rotated.shape, shared_layout(4 * Q, gl.float16), rotated.to(gl.float16)
    )
    # From the rounded queries, so that a token's zero cancels its codes.
    ones = gl.full([4 * Q, SPANS], 1.0, gl.float16, rows.factor(1, N))
    sums = _dots_with(shared, ones, BITS) * ((1 - 2**BITS) / 255)
    return Queries(
        shared, gl.max(sums, axis=1),
        gl.allocate_shared_memory(gl.float32, [N, SPANS], plain_layout(2)),
        gl.allocate_shared_memory(gl.bfloat16, [SPANS, N, 16], shared_layout(16, gl.bfloat16)),
    )  # fmt: skip


@gluon.jit
def load_means(pages: Pages, span: Span, position: gl.tensor, N: gl.constexpr) -> gl.tensor:
    """The mean keys [D, SPANS] of the spans around a position."""
    layout: gl.constexpr = rows.factor(1, N)
    index = (position & -SPANS * MEAN_SPAN) // MEAN_SPAN + columns(SPANS, layout)
    if pages.SHIFTED:
        token = gl.maximum(index * MEAN_SPAN, span.first)
        block = gl.load(span.table_row_ptr + token // pages.BLOCK_SIZE, token < span.end, 0)
        page_ptrs = pages.ptr + span.kv_head * pages.head_stride
        page_ptrs += block.to(gl.int64) * pages.block_stride
        header_ptrs = quarters.locate(page_ptrs, token % pages.BLOCK_SIZE, pages.D, pages.KEY_BITS)
        shift = gl.load(header_ptrs[2] + GROUP_TOKENS, token < span.end, 0) & 255
        index = gl.maximum(index - shift, 0)
    index = gl.minimum(index, pages.spans - 1) * pages.KV_HEADS + span.kv_head
    return gl.load(pages.key_means_ptr + index * pages.D + lines(pages.D, layout))


@gluon.jit
def meet_means(queries: Queries, means: gl.tensor, BITS: gl.constexpr) -> None:
    queries.mean_dots.store(_dots_with(queries.rotated, means, BITS) * (1 / SHARE_STEPS))


@gluon.jit
def share_rows(queries: Queries, offset: gl.tensor) -> None:
    """Write the rows' side. `offset` [N] is what is added to their dots."""
    N: gl.constexpr = queries.sums.shape[0]
    mean_dots = queries.mean_dots.load(rows.layout(N))
    sums = queries.sums[:, None].broadcast_to(mean_dots.shape)
    offsets = offset[:, None].broadcast_to(mean_dots.shape)
    x = _side_by_side(sums, mean_dots, offsets, gl.zeros_like(sums)) * (1 / UNIT)
    high, low = _parts(x)
    terms = gl.join(gl.join(high, low), gl.join(high, low)).to(gl.bfloat16)
    terms = gl.reshape(gl.permute(terms, (1, 0, 4, 2, 3, 5)), [SPANS * N, 16])
    whole = queries.terms._reinterpret(gl.bfloat16, terms.shape, shared_layout(16, gl.bfloat16))
    barrier()  # Every warp's product has read the last ones.
    whole.store(terms)


@gluon.jit
def of_rows(queries: Queries, position: gl.tensor) -> gl.shared_memory_descriptor:
    """The rows' side [16, N], for the tile at a position."""
    span = (position.to(gl.uint32) // MEAN_SPAN % SPANS).to(gl.int32)
    return queries.terms.index(span).permute((1, 0))
