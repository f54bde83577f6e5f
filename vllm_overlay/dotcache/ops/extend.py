"""Attention of many query rows on the codes: the cached context of a step's extends.

A program dequantizes each tile once for all its rows, and leaves it in the rotated basis. So
queries are rotated first. A last kernel merges the partials, rotates back and adds the new tokens.
For most layers, Hopper has a kernel of its own between those two.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.paging import load_blocks, slots_in_block
from vllm_overlay.common.attention.ops.softmax import add_tile
from vllm_overlay.common.attention.ops.stream_k import (
    Q_TILE_COST,
    StreamKSchedule,
    load_segment,
    take,
)
from vllm_overlay.common.attention.ops.variants import LOG2_E, LOWEST
from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.half_rotation import SHRINK
from vllm_overlay.dotcache.ops.hopper import extend as hopper_extend
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN
from vllm_overlay.dotcache.ops.tuning import choose_for_extends

_VECTORS = 16  # Of a program that rotates queries or merges partials.
# Keys are divided by at least this, which leaves room in fp16 for any share of any mean.
_KEY_DIVISOR = tl.constexpr(4.0)


@dataclass(frozen=True)
class ExtendScratch:
    queries: torch.Tensor  # [tokens, heads, D], rotated
    # A q tile's first partial lies at its places, by head. After those, each program has room for
    # the one q tile that it may have taken over halfway.
    partials: torch.Tensor  # [vectors, D], each normalised
    lse: torch.Tensor  # [vectors]

    @classmethod
    def allocate(cls, like: torch.Tensor, window: int) -> Self:
        (tokens, heads, size), limits = like.shape, gpu.gpu_limits(like.device)
        tuning = choose_for_extends(size, window, limits)
        vectors = 2 * tokens * heads + tuning.programs(size, limits) * tuning.block_q
        return cls(
            like.new_empty(like.shape, dtype=torch.float16),
            like.new_empty(vectors, size, dtype=torch.bfloat16),
            like.new_empty(vectors, dtype=torch.float32),
        )


@triton.jit
def _vectors(
    by_token_ptr: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, VECTORS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's tokens and heads, and their own and shared segments."""
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    token = vector // HEADS
    own = tl.load(by_token_ptr + token * 3, mask=token < tokens, other=-1)
    shared = tl.load(by_token_ptr + token * 3 + 1, mask=token < tokens, other=-1)
    return token, vector % HEADS, own, shared


@triton.jit(do_not_specialize=["tokens"])
def _rotate_queries_kernel(
    query_ptr: tl.tensor, rotated_ptr: tl.tensor, by_token_ptr: tl.tensor, key_gain_ptr: tl.tensor,
    tokens: tl.tensor, query_row_stride: tl.tensor, query_head_stride: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    token, head, own, shared = _vectors(by_token_ptr, tokens, KV_HEADS * GROUP, VECTORS)
    live = (own >= 0) | (shared >= 0)
    if tl.max(live.to(tl.int32)) == 0:
        return
    query_ptrs = query_ptr + token * query_row_stride + head * query_head_stride
    q0, q1, q2, q3 = quarters.load(query_ptrs, live, D // 4)
    g0, g1, g2, g3 = quarters.load(key_gain_ptr + head // GROUP * D, head >= 0, D // 4)
    q0, q1, q2, q3 = quarters.rotate(q0 / g0, q1 / g1, q2 / g2, q3 / g3)
    target = ((token * KV_HEADS * GROUP + head) * D)[:, None] + tl.arange(0, D)[None, :]
    rotated = quarters.join(q0, q1, q2, q3) * (1 / SHRINK)
    tl.store(rotated_ptr + target, rotated, mask=live[:, None])


@triton.jit
def _key_quarter(
    words: tl.tensor, step: tl.tensor, base: tl.tensor, share: tl.tensor, mean_ptr: tl.tensor,
    SHIFT: tl.constexpr, BITS: tl.constexpr, ON_GPU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(codes - middle) * step + base + share * mean, in fp16.

    0x6400 | c is 1024 + c, and 0x5400 | c << 4 is 64 + c, so a high nibble needs no shift.
    """
    TOP: tl.constexpr = 2**BITS - 1
    MIDDLE: tl.constexpr = 2 ** (BITS - 1)
    PLACE: tl.constexpr = SHIFT % 8
    EXPONENT: tl.constexpr = 0x5400 if PLACE else 0x6400
    mean = tl.load(mean_ptr + tl.arange(0, words.shape[1])[None, :])
    if ON_GPU:
        return tl.inline_asm_elementwise(
            f"{{ .reg .b32 c, b; shr.u32 c, $1, {SHIFT - PLACE}; "
            f"lop3.b32 c, c, {(TOP << PLACE) * 0x10001}, {EXPONENT * 0x10001}, 0xEA; "
            f"mov.b32 b, {(EXPONENT + (MIDDLE << PLACE)) * 0x10001}; sub.f16x2 c, c, b; "
            "fma.rn.f16x2 b, $4, $5, $3; fma.rn.f16x2 $0, c, $2, b; }",
            "=r,r,r,r,r,r", [words, step, base, share, mean], tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        base = (share.to(tl.float32) * mean + base).to(tl.float16)
        return (((words >> SHIFT & TOP) - MIDDLE).to(tl.float32) * step + base).to(tl.float16)


@triton.jit
def _value_quarter(
    words: tl.tensor, step: tl.tensor, base: tl.tensor,
    SHIFT: tl.constexpr, ON_GPU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(codes - 8) * step + base, in bf16, where 0x4300 | c is 128 + c."""
    if ON_GPU:
        return tl.inline_asm_elementwise(
            f"{{ .reg .b32 c, one, b; shr.u32 c, $1, {SHIFT}; "
            "lop3.b32 c, c, 0x000F000F, 0x43004300, 0xEA; "
            "mov.b32 one, 0x3F803F80; mov.b32 b, 0xC308C308; "
            "fma.rn.bf16x2 c, c, one, b; fma.rn.bf16x2 $0, c, $2, $3; }",
            "=r,r,r,r", [words, step, base], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return (((words >> SHIFT & 15) - 8).to(tl.float32) * step + base).to(tl.bfloat16)


@triton.jit
def _side_by_side(x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor) -> tl.tensor:
    """Join four quarters, in the order of `_channels`."""
    TOKENS: tl.constexpr = x0.shape[0]
    WORDS: tl.constexpr = x0.shape[1]
    RUN: tl.constexpr = 8 if WORDS == 32 else WORDS
    stacked = tl.reshape(
        tl.join(tl.join(x0, x2), tl.join(x1, x3)), (TOKENS, WORDS // RUN, RUN, 2, 2)
    )
    return tl.reshape(tl.permute(stacked, (0, 3, 1, 4, 2)), (TOKENS, 4 * WORDS))


@triton.jit
def _channels(WORDS: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    """The channel in each column of a dequantized tile, for so many words of each quarter.

    At 32 words, two quarters alternate in runs of 8. Their stores then meet in no bank.
    """
    RUN: tl.constexpr = 8 if WORDS == 32 else WORDS
    column = tl.arange(0, 4 * WORDS)
    quarter, run = column // (2 * WORDS) * 2 + column // RUN % 2, column % (2 * WORDS) // (2 * RUN)
    return tl.max_contiguous(tl.multiple_of(quarter * Q + run * RUN + column % RUN, 8), 8)


@triton.jit
def _dequantize_keys(
    key_ptrs: tl.tensor, header: tl.tensor, mean_ptr: tl.tensor, factor: tl.tensor,
    Q: tl.constexpr, BITS: tl.constexpr, ON_GPU: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The keys times a factor, and their scales."""
    word_ptrs = key_ptrs[:, None] + tl.arange(0, Q)[None, :]
    words = tl.load(word_ptrs)
    more = words if BITS == 4 else tl.load(word_ptrs + Q)
    scale, zero, share = quarters.read_header(header, BITS)
    step, share = (scale * factor).to(tl.float16)[:, None], (share * factor).to(tl.float16)[:, None]
    base = ((2 ** (BITS - 1) - zero) * (scale * factor)).to(tl.float16)[:, None]
    keys = _side_by_side(
        _key_quarter(words, step, base, share, mean_ptr, 0, BITS, ON_GPU),
        _key_quarter(more, step, base, share, mean_ptr + Q, BITS % 8, BITS, ON_GPU),
        _key_quarter(words, step, base, share, mean_ptr + 2 * Q, 8, BITS, ON_GPU),
        _key_quarter(more, step, base, share, mean_ptr + 3 * Q, 8 + BITS % 8, BITS, ON_GPU),
    )
    return keys, scale


@triton.jit
def _dequantize_values(
    value_ptrs: tl.tensor, header: tl.tensor,
    WORDS: tl.constexpr, ON_GPU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    words = tl.load(value_ptrs[:, None] + tl.arange(0, WORDS)[None, :])
    scale, zero, _ = quarters.read_header(header[:, None], 4)
    step, base = scale.to(tl.bfloat16), ((8 - zero) * scale).to(tl.bfloat16)
    return _side_by_side(
        _value_quarter(words, step, base, 0, ON_GPU),
        _value_quarter(words, step, base, 4, ON_GPU),
        _value_quarter(words, step, base, 8, ON_GPU),
        _value_quarter(words, step, base, 12, ON_GPU),
    )


@triton.jit
def _load_shift(
    kv: tl.tuple, position: tl.tensor,
    D: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    _, end, table_ptr, head_ptr, block_stride, _, _, _ = kv
    position = tl.cast(position, tl.int32)  # In the interpreter, a loop gives a plain int.
    block = tl.load(table_ptr + position // BLOCK_SIZE, mask=position < end, other=0)
    page_ptr = head_ptr + block.to(tl.int64) * block_stride
    _, _, header_ptr = quarters.locate(page_ptr, position % BLOCK_SIZE, D, KEY_BITS)
    return tl.load(header_ptr + GROUP_TOKENS) & 255


@triton.jit
def _attend_to_range(
    query: tl.tensor, m_i: tl.tensor, divisor: tl.tensor, kv: tl.tuple,
    window_starts: tl.tensor | None,
    KV_HEADS: tl.constexpr, TILE: tl.constexpr, CHANNELS: tl.constexpr, KEY_BITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SOFT_CAP: tl.constexpr, STAGES: tl.constexpr, ON_GPU: tl.constexpr,
    SHIFTED: tl.constexpr, ONLINE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The softmax's three results, and the smallest divisor that these keys need.

    With a window, `window_starts` has each row's first token. Those before all may be freed.
    """
    D: tl.constexpr = query.shape[1]
    WORDS: tl.constexpr = CHANNELS // 4
    start, end, table_ptr, head_ptr, block_stride, means_ptr, spans, scale = kv
    if window_starts is not None:
        earliest, latest = tl.min(window_starts), tl.max(window_starts)
        start = tl.maximum(start, earliest // TILE * TILE)
    l_i, max_scale = tl.zeros_like(m_i), tl.zeros([TILE], tl.float32)
    output = tl.zeros([query.shape[0], CHANNELS], tl.float32)
    blocks = load_blocks(table_ptr, start, end, TILE, BLOCK_SIZE)
    shift = _load_shift(kv, start, D, KEY_BITS, BLOCK_SIZE) if SHIFTED else 0
    for position in tl.range(start, end, TILE, num_stages=STAGES):
        # Tiles of whole blocks all have the same slots, which the compiler does not find.
        slots = slots_in_block(position if TILE % BLOCK_SIZE else 0 * start, TILE, BLOCK_SIZE)
        key_ptrs, value_ptrs, header_ptrs = quarters.locate(
            head_ptr + blocks.to(tl.int64) * block_stride, slots, D, KEY_BITS
        )
        blocks = load_blocks(table_ptr, position + TILE, end, TILE, BLOCK_SIZE)
        mask = position + tl.arange(0, TILE) < end  # With a scale of 0, any codes will do.
        masked, unseen = position + TILE > end, None
        if window_starts is not None:
            mask &= position + tl.arange(0, TILE) >= earliest
            masked, unseen = masked | (position < latest), window_starts[:, None] - position
        key_header = tl.load(header_ptrs, mask=mask, other=0)
        value_header = tl.load(header_ptrs + GROUP_TOKENS, mask=mask, other=0)
        span = position // MEAN_SPAN
        if SHIFTED:
            span = tl.maximum(span - shift, 0)
            shift = _load_shift(kv, position + TILE, D, KEY_BITS, BLOCK_SIZE)
        mean_ptr = means_ptr + tl.minimum(span, spans - 1) * (KV_HEADS * D)
        keys, key_scale = _dequantize_keys(
            key_ptrs, key_header, mean_ptr, 1 / divisor, D // 4, KEY_BITS, ON_GPU
        )
        max_scale = tl.maximum(max_scale, key_scale)
        values = _dequantize_values(
            value_ptrs + tl.program_id(1) * WORDS, value_header, WORDS, ON_GPU
        )
        m_i, l_i, output = add_tile(
            tl.dot(query, tl.trans(keys)), scale * SHRINK * divisor, end - position, masked,
            values, m_i, l_i, output, SOFT_CAP, ONLINE, unseen,
        )  # fmt: skip
    return m_i, l_i, output, tl.max(max_scale) * 2.0 ** (KEY_BITS - 14)


@triton.jit(
    do_not_specialize=["tokens", "spans", "block_table_row_stride", "lse_stride"],
    do_not_specialize_on_alignment=["positions_ptr"],
)
def _extend_kernel(
    rotated_ptr: tl.tensor, partials_ptr: tl.tensor, partial_lse_ptr: tl.tensor,
    cache_ptr: tl.tensor, block_table_ptr: tl.tensor, key_means_ptr: tl.tensor,
    segments_ptr: tl.tensor, totals_ptr: tl.tensor, listed_ptr: tl.tensor, scale: tl.tensor,
    tokens: tl.tensor, spans: tl.tensor, cache_block_stride: tl.tensor,
    cache_head_stride: tl.tensor, block_table_row_stride: tl.tensor, lse_ptr: tl.tensor,
    lse_stride: tl.tensor, positions_ptr: tl.tensor | None,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr, TILE: tl.constexpr,
    D: tl.constexpr, CHANNELS: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    SOFT_CAP: tl.constexpr, STAGES: tl.constexpr, ON_GPU: tl.constexpr, WINDOW: tl.constexpr,
    SHIFTED: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (shares of the work, slices of the value's channels).

    Weights are taken against the sum over the new tokens, which saves the online softmax.
    Where that overflows, or a key outgrows fp16, the range is done again with care.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    WORDS: tl.constexpr = CHANNELS // 4
    share, count = tl.load(totals_ptr + 1), tl.load(totals_ptr + 2)
    work, segment = tl.program_id(0) * share, tl.full([], -1, tl.int32)
    stop = tl.minimum(work + share, tl.load(totals_ptr))
    for first in range(0, count, 256):
        index = first + tl.arange(0, 256)
        starts = tl.load(segments_ptr + index * 8 + 2, mask=index < count, other=2**31 - 1)
        segment += tl.sum((starts <= work).to(tl.int32))

    while work < stop:
        part, work, segment = take(
            segments_ptr, work, segment, stop, KV_HEADS, GROUP, BLOCK_Q, TILE
        )
        start, end, kv_head = part.start, part.end, part.kv_head
        table_ptr = block_table_ptr + part.table_row * block_table_row_stride

        row = part.first_row + tl.arange(0, BLOCK_Q)
        place, head = part.first_place + row // GROUP, kv_head * GROUP + row % GROUP
        live = (row < part.rows) & (start < end)
        token = tl.load(listed_ptr + place - tokens, mask=live & (place >= tokens), other=0)
        token = tl.where(place >= tokens, token, place)
        query_ptrs = rotated_ptr + (token * HEADS + head) * D
        channel = _channels(D // 4, D // 4)[None, :]
        query = tl.load(query_ptrs[:, None] + channel, mask=live[:, None], other=0.0)
        new_lse = tl.load(lse_ptr + head * lse_stride + token, mask=live, other=0.0)
        window_starts = None
        if WINDOW:
            # Dead rows follow the last live one, so that they make no tile masked.
            window_starts = tl.load(positions_ptr + token, mask=live, other=0) + 1 - WINDOW
            window_starts = tl.where(live, window_starts, tl.max(window_starts))

        kv = (
            start, end, table_ptr, cache_ptr + kv_head * cache_head_stride, cache_block_stride,
            key_means_ptr + kv_head * D, spans, scale,
        )  # fmt: skip
        m_i, l_i, output, divisor = _attend_to_range(
            query, new_lse * LOG2_E, _KEY_DIVISOR, kv, window_starts,
            KV_HEADS, TILE, CHANNELS, KEY_BITS, BLOCK_SIZE, SOFT_CAP, STAGES, ON_GPU, SHIFTED,
            False,
        )  # fmt: skip
        fits = (l_i < 1e30) & (tl.abs(tl.sum(output, axis=1)) < float("inf"))
        if (tl.min(fits.to(tl.int32)) == 0) | (divisor > _KEY_DIVISOR):
            m_i, l_i, output, divisor = _attend_to_range(
                query, tl.full([BLOCK_Q], LOWEST, tl.float32), tl.maximum(divisor, _KEY_DIVISOR),
                kv, window_starts,
                KV_HEADS, TILE, CHANNELS, KEY_BITS, BLOCK_SIZE, SOFT_CAP, 1, ON_GPU, SHIFTED, True,
            )  # fmt: skip

        spare = 2 * tokens * HEADS + tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
        partial = tl.where(part.is_taken_over, spare, place * HEADS + head)
        channel = tl.program_id(1) * WORDS + _channels(WORDS, D // 4)[None, :]
        l_i = tl.where(l_i < 1e-30, 1e-30, l_i)  # Beside the new tokens, that is nothing.
        partial_ptrs = partials_ptr + (partial * D)[:, None] + channel
        tl.store(partial_ptrs, output * (1 / l_i)[:, None], mask=live[:, None])
        tl.store(partial_lse_ptr + partial, m_i + tl.log2(l_i), mask=live)


@triton.jit(do_not_specialize=["tokens", "lse_stride"])
def _merge_extends_kernel(
    out_ptr: tl.tensor, lse_ptr: tl.tensor, partials_ptr: tl.tensor, partial_lse_ptr: tl.tensor,
    segments_ptr: tl.tensor, totals_ptr: tl.tensor, by_token_ptr: tl.tensor, tokens: tl.tensor,
    out_row_stride: tl.tensor, lse_stride: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr, D: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    token, head, own, shared = _vectors(by_token_ptr, tokens, HEADS, VECTORS)
    live = (own >= 0) | (shared >= 0)
    if tl.max(live.to(tl.int32)) == 0:
        return
    lse_ptrs, share = lse_ptr + head * lse_stride + token, tl.load(totals_ptr + 1)
    new_lse = tl.load(lse_ptrs, mask=live, other=0.0) * LOG2_E
    m_i, l_i = new_lse, tl.full([VECTORS], 1.0, tl.float32)
    x0 = tl.zeros([D // 4, VECTORS], tl.float32)
    x1, x2, x3 = x0, x0, x0
    for is_shared in tl.static_range(2):
        segment = shared if is_shared else own
        place = tl.load(by_token_ptr + token * 3 + 2, mask=live, other=0) if is_shared else token
        first_place, places, work, tiles = load_segment(segments_ptr + tl.maximum(segment, 0) * 8)
        row = tl.where(segment >= 0, (place - first_place) * GROUP + head % GROUP, 0).to(tl.int32)
        q_tile = (head // GROUP).to(tl.int32) * tl.cdiv(places * GROUP, BLOCK_Q) + row // BLOCK_Q
        work += q_tile * (tiles + Q_TILE_COST)
        splits = tl.where(segment >= 0, (work + tiles - 1) // share - work // share + 1, 0)
        spare = 2 * tokens * HEADS + work // share * BLOCK_Q + row % BLOCK_Q
        for index in range(tl.max(splits)):
            partial = tl.where(index == 0, place * HEADS + head, spare + index * BLOCK_Q)
            lse = tl.load(partial_lse_ptr + partial, mask=index < splits, other=float("-inf"))
            p0, p1, p2, p3 = quarters.load(partials_ptr + partial * D, index < splits, D // 4)
            m_new = tl.maximum(m_i, lse)
            weight, alpha = tl.exp2(lse - m_new), tl.exp2(m_i - m_new)
            m_i, l_i = m_new, l_i * alpha + weight
            weight, alpha = weight[None, :], alpha[None, :]
            x0, x1 = x0 * alpha + p0 * weight, x1 * alpha + p1 * weight
            x2, x3 = x2 * alpha + p2 * weight, x3 * alpha + p3 * weight

    x0, x1, x2, x3 = quarters.rotate_back(x0, x1, x2, x3)
    out_ptrs = (out_ptr + token * out_row_stride + head * D)[:, None] + tl.arange(0, D)[None, :]
    chunk = tl.load(out_ptrs, mask=live[:, None], other=0.0).to(tl.float32)
    output = quarters.join(x0, x1, x2, x3) + chunk * tl.exp2(new_lse - m_i)[:, None]
    output = quarters.saturate(output * (1 / l_i)[:, None], out_ptr)
    tl.store(out_ptrs, output, mask=live[:, None])
    tl.debug_barrier()  # Every thread has read the old sums.
    tl.store(lse_ptrs, (m_i + tl.log2(l_i)) * (1 / LOG2_E), mask=live)


def make_schedule(
    geometry: Geometry, max_num_seqs: int, max_num_tokens: int, device: torch.device,
    block_size: int,
) -> StreamKSchedule:  # fmt: skip
    size, limits = geometry.head_size, gpu.gpu_limits(device)
    tuning = choose_for_extends(size, geometry.sliding_window, limits)
    return StreamKSchedule(
        geometry, tuning.block_q, tuning.tile, tuning.programs(size, limits), max_num_seqs,
        max_num_tokens, device, block_size,
    )  # fmt: skip


def add_context(
    query: torch.Tensor,  # [tokens, heads, D], as many as the schedule was told
    cache: CodedCache,
    block_table: torch.Tensor,
    schedule: StreamKSchedule,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor,  # [heads, tokens], natural
    *,
    soft_cap: float = 0.0,
    positions: torch.Tensor | None = None,  # [tokens], if the schedule has a window
) -> None:
    """Add the cached tokens to `out` and `lse`, which hold attention on the new ones."""
    (tokens, heads, size), pages, basis = query.shape, cache.pages, cache.basis
    assert query.stride(2) == lse.stride(1) == 1 and out.stride()[1:] == (size, 1)
    tuning = choose_for_extends(size, schedule.window, gpu.gpu_limits(query.device))
    scratch, on_gpu = ExtendScratch.allocate(query, schedule.window), gpu.capability() > 0
    vectors = _VECTORS if on_gpu else 512  # The interpreter's time goes by the program.
    by_vector = (triton.cdiv(tokens * heads, vectors),)
    small = {"D": size, "VECTORS": vectors, "num_warps": tuning.vector_warps}
    _rotate_queries_kernel[by_vector](
        query, scratch.queries, schedule.by_token, basis.key_gain, tokens, query.stride(0),
        query.stride(1), KV_HEADS=pages.shape[1], GROUP=heads // pages.shape[1], **small,
    )  # fmt: skip
    if tuning.registers:
        hopper_extend.launch(
            (scratch.queries, scratch.partials, scratch.lse), cache, block_table, schedule, scale,
            soft_cap, positions, tuning.registers,
        )  # fmt: skip
    else:
        _extend_kernel[schedule.programs if tokens else 0, size // tuning.channels](
            scratch.queries, scratch.partials, scratch.lse, pages, block_table, basis.key_means,
            schedule.segments, schedule.totals, schedule.listed, scale * LOG2_E.value, tokens,
            len(basis.key_means), pages.stride(0), pages.stride(1), block_table.stride(0), lse,
            lse.stride(0), positions if schedule.window else None, **schedule.constants,
            WINDOW=schedule.window, SHIFTED=cache.shifted, TILE=tuning.tile, D=size,
            CHANNELS=tuning.channels, KEY_BITS=cache.form.key_bits, BLOCK_SIZE=pages.shape[2],
            SOFT_CAP=soft_cap * LOG2_E.value, STAGES=tuning.stages, ON_GPU=on_gpu,
            num_warps=tuning.warps,
        )  # fmt: skip
    _merge_extends_kernel[by_vector](
        out, lse, scratch.partials, scratch.lse, schedule.segments, schedule.totals,
        schedule.by_token, tokens, out.stride(0), lse.stride(0), **schedule.constants, **small,
    )  # fmt: skip
