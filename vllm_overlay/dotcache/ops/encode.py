"""One launch that rotates, rounds, packs and writes new tokens."""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch, gpu
from vllm_overlay.dotcache.ops import quarters, reference, tail
from vllm_overlay.dotcache.ops.basis import FEEDBACK_STEPS
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN, SHARE_STEPS, SHARE_ZERO
from vllm_overlay.dotcache.ops.tail import Tails

(_KEY_CLIP,) = map(tl.constexpr, reference.KEY_CLIPS)
_MIN_VALUE_CLIP, _MAX_VALUE_CLIP = map(tl.constexpr, reference.VALUE_CLIPS)
_STEPS = tl.constexpr(len(FEEDBACK_STEPS))
# In a sum with this, fp32 keeps no fraction, and the whole number stands in the lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def _nearest(numbers: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """Round by addition: the GPU's conversions have an eighth of its rate."""
    return (tl.minimum(tl.maximum(numbers, 0.0), 1.0 * TOP) + _ROUNDER) - _ROUNDER


@triton.jit
def _whole(numbers: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    return (numbers + _ROUNDER).to(tl.int32, bitcast=True) & TOP


@triton.jit
def _error(wanted: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    return _nearest(wanted, TOP) - wanted


@triton.jit
def _rotate_exactly(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """As `quarters.rotate`. But 16-bit numbers are exact as they are, so one product will do."""
    Q: tl.constexpr = x0.shape[0]
    if DTYPE.is_fp32():
        return quarters.rotate(x0, x1, x2, x3)
    else:
        x0, x1, x2, x3 = quarters._scramble(x0, x1, x2, x3)
        matrix = quarters._sign(tl.arange(0, Q)[:, None] & tl.arange(0, Q)[None, :]).to(DTYPE)
        x0, x1 = tl.dot(matrix, x0.to(DTYPE)), tl.dot(matrix, x1.to(DTYPE))
        x2, x3 = tl.dot(matrix, x2.to(DTYPE)), tl.dot(matrix, x3.to(DTYPE))
        a, b, c, d = x0 + x1, x0 - x1, x2 + x3, x2 - x3
        NORM: tl.constexpr = (4 * Q) ** -0.5
        return (a + c) * NORM, (b + d) * NORM, (a - c) * NORM, (b - d) * NORM


@triton.jit
def _best_range(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    TOP: tl.constexpr, MIN_CLIP: tl.constexpr, MAX_CLIP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The scale and the zero byte of the range with the least error."""
    low = tl.minimum(tl.min(tl.minimum(tl.minimum(x0, x1), tl.minimum(x2, x3)), axis=0), 0.0)
    high = tl.max(tl.maximum(tl.maximum(x0, x1), tl.maximum(x2, x3)), axis=0)
    # The rotation spreads a NaN or an infinity over all channels, and the scale must keep it.
    step = (tl.maximum(high, 0.0, propagate_nan=tl.PropagateNan.ALL) - low) / TOP
    best_scale, best_zero_byte, least = step, step, step
    # Not unrolled: a decode step waits for instructions more than for data.
    for i in range(1 if MIN_CLIP == MAX_CLIP else 4):
        below = tl.where(i < 2, MIN_CLIP, MAX_CLIP)
        kept = 1 - (below + tl.where(i % 2 == 0, MIN_CLIP, MAX_CLIP)) / TOP
        scale = tl.maximum(step * kept, 1e-20, propagate_nan=tl.PropagateNan.ALL)
        scale = scale.to(tl.bfloat16).to(tl.float32)
        zero_byte = _nearest(-(low + below * step) / scale * (255 / TOP), 255)
        if MIN_CLIP == MAX_CLIP:
            best_scale, best_zero_byte = scale, zero_byte
        else:
            inverse, zero = (1 / scale)[None, :], (zero_byte * (TOP / 255))[None, :]
            e0, e1 = _error(x0 * inverse + zero, TOP), _error(x1 * inverse + zero, TOP)
            e2, e3 = _error(x2 * inverse + zero, TOP), _error(x3 * inverse + zero, TOP)
            error = tl.sum(e0 * e0 + e1 * e1 + e2 * e2 + e3 * e3, axis=0) * (kept * kept)
            better = (error < least) | (i == 0)
            best_scale, least = tl.where(better, scale, best_scale), tl.where(better, error, least)
            best_zero_byte = tl.where(better, zero_byte, best_zero_byte)
    return best_scale, best_zero_byte


@triton.jit
def _feed(
    feedback_ptr: tl.tensor, STEP: tl.constexpr, source: tl.tensor, target: tl.tensor,
    TOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    Q: tl.constexpr = source.shape[0]
    channel = tl.arange(0, Q)
    matrix = tl.load(feedback_ptr + (STEP * Q + channel[:, None]) * Q + channel[None, :])
    return tl.dot(matrix, _error(source, TOP).to(tl.float16), target)


@triton.jit
def _prefetch(feedback_ptr: tl.tensor, Q: tl.constexpr) -> None:
    """Prefetch into L2. A decode step would otherwise wait for the memory at each quarter."""
    LINES: tl.constexpr = _STEPS * Q * Q // 64
    line = tl.minimum(tl.arange(0, Q * Q // 8), LINES - 1)
    tl.inline_asm_elementwise(
        "{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }", "=r,l", [feedback_ptr + 64 * line], tl.int32,
        is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def _round_and_store(
    word_ptrs: tl.tensor, header_ptrs: tl.tensor, mask: tl.tensor, x0: tl.tensor, x1: tl.tensor,
    x2: tl.tensor, x3: tl.tensor, share_byte: tl.tensor, feedback_ptr: tl.tensor | None,
    BITS: tl.constexpr, MIN_CLIP: tl.constexpr, MAX_CLIP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As the reference's `Codes.round`: x = scale * (codes - zero). Returns the headers."""
    TOP: tl.constexpr = 2**BITS - 1
    scale, zero_byte = _best_range(x0, x1, x2, x3, TOP, MIN_CLIP, MAX_CLIP)
    inverse, zero = (1 / scale)[None, :], (zero_byte * (TOP / 255))[None, :]
    x0, x1, x2, x3 = x0 * inverse, x1 * inverse, x2 * inverse, x3 * inverse
    c0, c1, c2, c3 = x0 + zero, x1 + zero, x2 + zero, x3 + zero
    if feedback_ptr is not None:
        c1 = _feed(feedback_ptr, 0, c0, c1, TOP)
        c2 = _feed(feedback_ptr, 1, c0, c2, TOP)
        c3 = _feed(feedback_ptr, 2, c0, c3, TOP)
        c2 = _feed(feedback_ptr, 3, c1, c2, TOP)
        c3 = _feed(feedback_ptr, 4, c1, c3, TOP)
        c3 = _feed(feedback_ptr, 5, c2, c3, TOP)
    c0, c1, c2, c3 = _nearest(c0, TOP), _nearest(c1, TOP), _nearest(c2, TOP), _nearest(c3, TOP)
    if BITS == 4:
        along = x0 * (c0 - zero) + x1 * (c1 - zero) + x2 * (c2 - zero) + x3 * (c3 - zero)
        square = tl.sum(x0 * x0 + x1 * x1 + x2 * x2 + x3 * x3, axis=0)
        scale *= (square + 1) / (tl.abs(tl.sum(along, axis=0)) + 1)
        scale = scale.to(tl.bfloat16).to(tl.float32)
    header = scale.to(tl.int32, bitcast=True) | _whole(zero_byte, 255) << 8 | share_byte
    tl.store(header_ptrs, header, mask=mask)

    c0, c1, c2, c3 = _whole(c0, TOP), _whole(c1, TOP), _whole(c2, TOP), _whole(c3, TOP)
    word_ptrs = word_ptrs[None, :] + tl.arange(0, x0.shape[0])[:, None]
    if BITS == 4:
        words = (c0 | c1 << 4 | c2 << 8 | c3 << 12).to(tl.int16)
    else:
        words = (c0 | c2 << 8).to(tl.int16)
        tl.store(word_ptrs, words, mask=mask[None, :])
        word_ptrs, words = word_ptrs + x0.shape[0], (c1 | c3 << 8).to(tl.int16)
    tl.store(word_ptrs, words, mask=mask[None, :])
    return header


@triton.jit(do_not_specialize=["tokens", "places"])
def _encode_kernel(
    keys_ptr: tl.tensor, values_ptr: tl.tensor, cache_ptr: tl.tensor, slots_ptr: tl.tensor,
    positions_ptr: tl.tensor, key_gain_ptr: tl.tensor, key_means_ptr: tl.tensor,
    feedback_ptr: tl.tensor | None, tokens: tl.tensor, spans: tl.tensor,
    keys_row_stride: tl.tensor, values_row_stride: tl.tensor, cache_block_stride: tl.tensor,
    cache_head_stride: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr, shifts_ptr: tl.tensor | None,
    vectors_ptr: tl.tensor | None = None, headers_ptr: tl.tensor | None = None,
    lengths_ptr: tl.tensor | None = None, entries_ptr: tl.tensor | None = None,
    tail_slots_ptr: tl.tensor | None = None, targets_ptr: tl.tensor | None = None,
    places: tl.tensor = 0, WIDTH: tl.constexpr = 0,
) -> None:  # fmt: skip
    """The grid is (tiles of tokens and then of the tails' places, KV heads, keys and values)."""
    Q: tl.constexpr = D // 4
    CLIP: tl.constexpr = _KEY_CLIP if KEY_BITS == 4 else 0.0
    token = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    head = tl.program_id(1).to(tl.int64)
    if feedback_ptr is not None:
        feedback_ptr += head * (_STEPS * Q * Q)
        if PDL and tl.program_id(0) == 0:
            _prefetch(feedback_ptr, Q)
    dependent_launch.wait(PDL)
    if WIDTH:
        first_place = (tl.program_id(0) - tl.cdiv(tokens, TILE)) * tail.CHECKED
        if first_place >= 0:
            tail.check(
                tail.Tail(vectors_ptr, lengths_ptr, entries_ptr, WIDTH, HEADS), headers_ptr,
                tail_slots_ptr, first_place, places, head, tl.program_id(2),
                cache_ptr + head * cache_head_stride, cache_block_stride, D, KEY_BITS, BLOCK_SIZE,
            )  # fmt: skip
            return
        entry = tl.load(targets_ptr + token, mask=token < tokens, other=-1)
        vector = (entry * HEADS + head) * 2 + tl.program_id(2)
    shift = 0 if shifts_ptr is None else tl.load(shifts_ptr + token, mask=token < tokens, other=0)
    slot_ptrs = slots_ptr + token
    slot = tl.load(slot_ptrs, mask=token < tokens, other=-1).to(tl.int64)
    mask = slot >= 0
    page_ptrs = cache_ptr + slot // BLOCK_SIZE * cache_block_stride + head * cache_head_stride
    key_ptrs, value_ptrs, header_ptrs = quarters.locate(page_ptrs, slot % BLOCK_SIZE, D, KEY_BITS)

    if tl.program_id(2) == 0:
        # No load waits for the slots, so padding's position, which may be anything, is read too.
        span = tl.load(positions_ptr + token, mask=token < tokens, other=0) // MEAN_SPAN
        span = tl.minimum(tl.maximum(span - shift, 0), spans - 1)
        x_ptrs = keys_ptr + token * keys_row_stride + head * D
        x0, x1, x2, x3 = quarters.load(x_ptrs, token < tokens, Q)
        m0, m1, m2, m3 = quarters.load(key_means_ptr + (span * HEADS + head) * D, token < tokens, Q)
        g0, g1, g2, g3 = quarters.load_one(key_gain_ptr + head * D, Q)
        if WIDTH:
            quarters.store(vectors_ptr + vector * D, mask & (entry >= 0), x0, x1, x2, x3)
        x0, x1, x2, x3 = quarters.rotate(x0 * g0, x1 * g1, x2 * g2, x3 * g3)
        share = tl.sum(x0 * m0 + x1 * m1 + x2 * m2 + x3 * m3, axis=0)
        share /= tl.maximum(tl.sum(m0 * m0 + m1 * m1 + m2 * m2 + m3 * m3, axis=0), 1e-20)
        share_byte = _nearest(share * SHARE_STEPS + SHARE_ZERO, 255)
        share = ((share_byte - SHARE_ZERO) * (1 / SHARE_STEPS))[None, :]
        x0, x1, x2, x3 = x0 - share * m0, x1 - share * m1, x2 - share * m2, x3 - share * m3
        header = _round_and_store(
            key_ptrs, header_ptrs, mask, x0, x1, x2, x3, _whole(share_byte, 255), feedback_ptr,
            KEY_BITS, CLIP, CLIP,
        )  # fmt: skip
    else:
        x_ptrs = values_ptr + token * values_row_stride + head * D
        x0, x1, x2, x3 = quarters.load(x_ptrs, token < tokens, Q)
        if WIDTH:
            quarters.store(vectors_ptr + vector * D, mask & (entry >= 0), x0, x1, x2, x3)
        x0, x1, x2, x3 = _rotate_exactly(x0, x1, x2, x3, values_ptr.dtype.element_ty)
        header = _round_and_store(
            value_ptrs, header_ptrs + GROUP_TOKENS, mask, x0, x1, x2, x3, shift, None, 4,
            _MIN_VALUE_CLIP, _MAX_VALUE_CLIP,
        )  # fmt: skip
    if WIDTH:
        tl.store(headers_ptr + vector, header, mask=mask & (entry >= 0))


def encode(
    keys: torch.Tensor,  # [tokens, KV heads, D]
    values: torch.Tensor,
    cache: CodedCache,
    slots: torch.Tensor,  # [tokens]; -1 for padding
    positions: torch.Tensor,  # [tokens], within their sequences
    *,
    shifts: torch.Tensor | None = None,  # [tokens], for a cache that is `shifted`
    tails: Tails | None = None,
) -> None:
    """With `tails`, it also writes the new tokens' entries, and checks the others."""
    assert cache.shifted == (shifts is not None)
    (_, heads, size), pdl = keys.shape, dependent_launch.is_available()
    # Hopper multiplies larger heads by warpgroups, which fault on fewer tokens.
    tile, warps = (16, size // 64) if size > 128 else (8, 1)
    tile = tile if gpu.capability() else 256  # The interpreter's time goes by the program.
    tokens = min(len(slots), len(keys))
    assert keys.stride()[1:] == values.stride()[1:] == (size, 1) or heads == 1
    programs, arguments = triton.cdiv(tokens, tile), cache.arguments
    if tails is not None:
        pool, places = cache.tail, tails.entries.numel()
        assert pool is not None
        programs += triton.cdiv(places, tail.CHECKED.value)
        arguments |= {
            "vectors_ptr": pool.vectors, "headers_ptr": pool.headers, "lengths_ptr": tails.lengths,
            "entries_ptr": tails.entries, "tail_slots_ptr": tails.slots,
            "targets_ptr": tails.targets, "places": places, "WIDTH": tails.entries.shape[1],
        }  # fmt: skip
    _encode_kernel[programs, heads, 2](
        keys_ptr=keys, values_ptr=values, slots_ptr=slots, positions_ptr=positions,
        feedback_ptr=cache.basis.key_feedback if cache.form.key_bits == 4 else None, tokens=tokens,
        keys_row_stride=keys.stride(0), values_row_stride=values.stride(0), shifts_ptr=shifts,
        **arguments, TILE=tile, PDL=pdl, launch_pdl=pdl, num_warps=warps,
    )  # fmt: skip
