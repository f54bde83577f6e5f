"""The decode kernel's loop: attention of some query rows on a run of one head's codes.

Both products are transposed, scores = K q and out = V^T p. Codes are then the tensor cores' first
operand, which goes there from registers, and query rows are padded to 8 and not to 64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.attention.ops.frame import KVRange
from vllm_overlay.common.attention.ops.variants import LOWEST, soft_cap
from vllm_overlay.dotcache.ops import half_rotation, quarters, tiles
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN
from vllm_overlay.dotcache.ops.tiles import TILE, UNIT

# The bits of 7.0. A weight may grow to 2^7 before the sums so far are rescaled.
_HEADROOM = tl.constexpr(0x40E00000)


class Pages(NamedTuple):
    ptr: tl.tensor
    block_stride: tl.tensor
    head_stride: tl.tensor
    key_gain_ptr: tl.tensor
    key_means_ptr: tl.tensor
    spans: tl.tensor
    scale: tl.tensor
    KV_HEADS: tl.constexpr
    D: tl.constexpr
    KEY_BITS: tl.constexpr
    BLOCK_SIZE: tl.constexpr
    SOFT_CAP: tl.constexpr
    WARPS: tl.constexpr
    ON_GPU: tl.constexpr
    WINDOW: tl.constexpr
    SHIFTED: tl.constexpr


@triton.jit
def _log2_and_inverse(x: tl.tensor, ON_GPU: tl.constexpr) -> tuple[tl.tensor, ...]:
    """log2(x) and 1 / x, by the GPU's quick instructions. The inverse is always finite."""
    if ON_GPU:
        return tl.inline_asm_elementwise(
            "{ .reg .f32 t; max.f32 t, $2, 1e-35; lg2.approx.ftz.f32 $0, $2; "
            "rcp.approx.ftz.f32 $1, t; }",
            "=f,=f,f", [x], (tl.float32, tl.float32), is_pure=True, pack=1,
        )  # fmt: skip
    else:
        return tl.log2(tl.where(x <= 0, 1.0, x)), 1 / tl.where(x > 1e-35, x, 1e-35)


@triton.jit
def _fold(x: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Add the tokens that one thread holds: [WARPS, 8, rows]. Running sums then take few
    registers, and cross threads only after the loop."""
    x = tl.reshape(x, (TILE // 16 // WARPS, WARPS, 2, 8, x.shape[1]))
    return tl.sum(tl.sum(x, axis=2), axis=0)


@triton.jit
def _unfold(x: tl.tensor) -> tl.tensor:
    WARPS: tl.constexpr = x.shape[0]
    BLOCK_M: tl.constexpr = x.shape[2]
    x = tl.broadcast_to(x[None, :, None, :, :], (TILE // 16 // WARPS, WARPS, 2, 8, BLOCK_M))
    return tl.reshape(x, (TILE, BLOCK_M))


@triton.jit
def _total(folded: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(folded, (folded.shape[0] * 8, folded.shape[2])), axis=0)


@triton.jit
def _mean_at(pages: Pages, means_ptr: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The address of a position's mean key, which is then on its way to this SM's cache."""
    span = tl.minimum(position // MEAN_SPAN, pages.spans - 1)
    mean_ptr = means_ptr + span * (pages.KV_HEADS * pages.D)
    if pages.ON_GPU:
        tl.inline_asm_elementwise(
            "prefetch.global.L1 [$1]; mov.b32 $0, 0;", "=r,l",
            [mean_ptr + 16 * tl.arange(0, pages.D // 16)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    return mean_ptr


@triton.jit
def _mean_dots(mean_ptr: tl.tensor, q: tl.tuple, ODD: tl.constexpr) -> tl.tensor:
    """The dots [tokens, rows], as if each token's key were the mean."""
    Q: tl.constexpr = q[0].shape[0]
    mean = tl.reshape(tl.load(mean_ptr + tl.arange(0, 4 * Q)), (1, 2, 2, Q))
    even, odd = tl.split(tl.permute(mean, (0, 3, 1, 2)))
    m0, m2 = tl.split(even)
    m1, m3 = tl.split(odd)
    dots = tl.dot(tl.broadcast_to(m1, (TILE, Q)), q[1])
    dots = tl.dot(tl.broadcast_to(m3, (TILE, Q)), q[3], dots) * ODD
    dots = tl.dot(tl.broadcast_to(m0, (TILE, Q)), q[0], dots)
    return tl.dot(tl.broadcast_to(m2, (TILE, Q)), q[2], dots)


@triton.jit
def attend(
    pages: Pages, head: tl.tuple, query_ptrs: tl.tensor, live: tl.tensor, kv: KVRange,
    first_row: tl.tensor, seen: tl.tensor,
    GROUP: tl.constexpr, STAGES: tl.constexpr, RELEASE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The output [query rows, D] and its lse, as the page API's `score_page` and `mix_page`:

    score = k_scale * (query . k_codes - k_zero * sum(query)) + share * (query . mean)
    out = rotate_back(sum over tokens of weight * v_scale * (v_codes - v_zero))

    The logarithm of v_scale joins the score, so weight * v_scale fits fp16 at any size of value.
    Row i sees `seen + (first_row + i) // GROUP` tokens, or the last WINDOW of them, but none from
    `kv.end` on. Whole tiles are read, whatever they hold: before a window, freed blocks.
    """
    head_ptr, gain_ptr, means_ptr = head
    table_row_ptr, start, end = kv.table_row_ptr, kv.start, kv.end
    D: tl.constexpr = pages.D
    KEY_BITS: tl.constexpr = pages.KEY_BITS
    BLOCK_SIZE: tl.constexpr = pages.BLOCK_SIZE
    WARPS: tl.constexpr = pages.WARPS
    ON_GPU: tl.constexpr = pages.ON_GPU
    Q: tl.constexpr = D // 4
    BLOCK_M: tl.constexpr = query_ptrs.shape[0]
    ODD: tl.constexpr = 16.0 if KEY_BITS == 4 else 1.0
    FOLDED: tl.constexpr = TILE // 8 // WARPS  # Tokens of each thread.
    mean_ptr = _mean_at(pages, means_ptr, start)
    blocks = tiles.load_blocks(table_row_ptr, start, end, BLOCK_SIZE)
    q = half_rotation.load_queries(query_ptrs, live, gain_ptr, Q, ODD, ON_GPU)
    even = q[0].to(tl.float32) + q[2].to(tl.float32)
    odd = q[1].to(tl.float32) + q[3].to(tl.float32)
    query_sum = tl.sum(even + ODD * odd, axis=0)[None, :] * (1 / UNIT)
    scale = pages.scale * half_rotation.SHRINK

    index, words = tl.arange(0, TILE), tl.arange(0, Q)
    m_i = tl.full([BLOCK_M], LOWEST, tl.float32)
    sums = tl.zeros([WARPS, 8, BLOCK_M], tl.float32)
    zeros, mean_dots = tl.zeros_like(sums), tl.zeros_like(sums)
    v0 = tl.zeros([Q, BLOCK_M], tl.float32)
    v1, v2, v3 = v0, v0, v0
    for position in tl.range(start, end, TILE, num_stages=STAGES):
        key_ptrs, value_ptrs, header_ptrs = tiles.locate(
            head_ptr, pages.block_stride, blocks, position, D, KEY_BITS, BLOCK_SIZE
        )
        if pages.SHIFTED:
            shifts = tl.load(header_ptrs + GROUP_TOKENS) & 255
        if (position == start) | (tl.cast(position, tl.uint32) % MEAN_SPAN == 0):
            rotary = position
            if pages.SHIFTED:
                shift = tl.max(tl.where(index == 0, shifts, 0))
                rotary = tl.maximum(position - shift * MEAN_SPAN, 0)
                mean_ptr = _mean_at(pages, means_ptr, rotary)
            mean_dots = _fold(_mean_dots(mean_ptr, q, ODD), WARPS) * (scale / FOLDED)
            mean_ptr = _mean_at(pages, means_ptr, rotary + MEAN_SPAN)

        k = tl.load(key_ptrs[:, None] + words[None, :])
        more = tl.load(key_ptrs[:, None] + Q + words[None, :]) if KEY_BITS == 8 else k
        k_scale, k_zero, share = quarters.read_header(tl.load(header_ptrs), KEY_BITS)
        v_scale, v_zero, _share = quarters.read_header(tl.load(header_ptrs + GROUP_TOKENS), 4)
        dots = tl.zeros([TILE, BLOCK_M], tl.float32)
        for quarter in tl.static_range(4):  # Each is unpacked when it is due, or they would spill.
            dots = tl.dot(tiles.unpack(k, more, quarter, KEY_BITS, ON_GPU), q[quarter], dots)
        v_log2, v_inverse = _log2_and_inverse(v_scale, ON_GPU)
        scores = (dots - k_zero[:, None] * query_sum) * (k_scale * (scale * UNIT))[:, None]
        if pages.SOFT_CAP > 0:
            scores += share[:, None] * _unfold(mean_dots)
            scores = soft_cap(scores, pages.SOFT_CAP) + v_log2[:, None]
        else:
            scores += share[:, None] * _unfold(mean_dots) + v_log2[:, None]

        # A maximum for each row crosses the warps, so most tiles only check that none is due.
        excess = scores - m_i[None, :]
        masked = position + TILE > tl.minimum(seen, end)
        if pages.WINDOW:
            masked |= position + pages.WINDOW < kv.seq_len
        if (tl.max(excess.to(tl.int32, bitcast=True)) > _HEADROOM) | masked:
            first_to_see = (position + index + 1 - seen) * GROUP - first_row
            first_to_see = tl.where(position + index < end, first_to_see, BLOCK_M)[:, None]
            row = tl.arange(0, BLOCK_M)[None, :]
            visible = first_to_see <= row
            if pages.WINDOW:
                visible &= row < first_to_see + pages.WINDOW * GROUP
            scores = tl.where(visible, scores, float("-inf"))
            m_new = tl.maximum(m_i, tl.max(scores, axis=0))
            alpha, m_i = tl.exp2(m_i - m_new)[None, :], m_new
            v0, v1, v2, v3 = v0 * alpha, v1 * alpha, v2 * alpha, v3 * alpha
            folded_alpha = _fold(tl.broadcast_to(alpha * (1 / FOLDED), (TILE, BLOCK_M)), WARPS)
            sums, zeros = sums * folded_alpha, zeros * folded_alpha
            excess = scores - m_i[None, :]
        weights = tl.exp2(excess)
        sums += _fold(weights * v_inverse[:, None], WARPS)
        weights = weights.to(tl.float16)
        # From the rounded weights, so that a token's zero cancels its codes exactly.
        zeros += _fold(weights.to(tl.float32) * v_zero[:, None], WARPS)
        v = tl.load(value_ptrs[None, :] + words[:, None])
        v0 = tl.dot(tiles.unpack(v, v, 0, 4, ON_GPU), weights, v0)
        v1 = tl.dot(tiles.unpack(v, v, 1, 4, ON_GPU), weights, v1)
        v2 = tl.dot(tiles.unpack(v, v, 2, 4, ON_GPU), weights, v2)
        v3 = tl.dot(tiles.unpack(v, v, 3, 4, ON_GPU), weights, v3)
        # Read one iteration ahead, so that the table costs no stage of the pipeline.
        blocks = tiles.load_blocks(table_row_ptr, position + TILE, end, BLOCK_SIZE)
    dependent_launch.release(RELEASE)

    l_i = tl.maximum(_total(sums), 1e-35, propagate_nan=tl.PropagateNan.ALL)
    log_l, inverse = _log2_and_inverse(l_i, ON_GPU)
    # Four channels add up to at most 4 * 15 * 2^7 a token, and some token has a weight of 1.
    tokens = tl.maximum(end - start, 1).to(tl.float32)
    room = 8 / tokens
    output = half_rotation.rotate_back(v0, v1, v2, v3, room * UNIT, _total(zeros) * room, end >> 31)
    output, lse = output * (tokens / 8 * inverse)[:, None], m_i + log_l
    return quarters.saturate(output, query_ptrs), lse
