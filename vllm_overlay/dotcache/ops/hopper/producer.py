"""The producer: it dequantizes each tile once, keys to fp16 and values to bf16, still rotated.

A masked code is a subnormal number of either type, so a few multiply-adds finish two channels. That
is about the work that each consumer would have in scaling its scores and weights. Keys come out
divided by what their tile's largest scale needs to fit fp16.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from vllm_overlay.common.attention.ops.hopper import table
from vllm_overlay.common.attention.ops.hopper.pipeline import (
    ROWS,
    Span,
    Stages,
    plain_layout,
    unpair,
)
from vllm_overlay.common.attention.ops.hopper.table import Table
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN, read_header

# It leaves room for any share of any mean.
_MIN_DIVISOR = gl.constexpr(4.0)


class Pages(NamedTuple):
    ptr: gl.tensor
    block_stride: gl.tensor
    head_stride: gl.tensor
    key_gain_ptr: gl.tensor | None
    key_means_ptr: gl.tensor
    spans: gl.tensor
    scale: gl.tensor
    KV_HEADS: gl.constexpr
    D: gl.constexpr
    KEY_BITS: gl.constexpr
    BLOCK_SIZE: gl.constexpr
    SHIFTED: gl.constexpr
    TILE: gl.constexpr


class _Buffers(NamedTuple):
    """Tiles as they lie in the pages, in 32-bit words. See `_token_of` for the order of rows."""

    key_codes: gl.shared_memory_descriptor  # [slots, tokens, D / 8]
    more_codes: gl.shared_memory_descriptor  # The second half of 8-bit keys.
    value_codes: gl.shared_memory_descriptor
    key_headers: gl.shared_memory_descriptor  # [slots, tokens]
    value_headers: gl.shared_memory_descriptor
    means: gl.shared_memory_descriptor  # [slots, D / 2]


@gluon.constexpr_function
def _code_layout(pairs: int, warps: int) -> gl.BlockedLayout:
    """Of [tokens, pairs of words]. A thread takes 16 bytes of a token at a time."""
    return gl.BlockedLayout([1, 4], [128 // pairs, pairs // 4], [warps, 1], [1, 0])


@gluon.constexpr_function
def _line_layout(run: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([run], [32], [warps], [0])


@gluon.jit
def _token_of(row: gl.tensor) -> gl.tensor:
    """Neighbouring rows hold tokens 4 apart, whose stores to a stage then meet in no bank."""
    return row & ~5 | (row & 1) << 2 | row >> 2 & 1


@gluon.jit
def make_buffers(pages: Pages, DEPTH: gl.constexpr) -> _Buffers:
    CODES: gl.constexpr = [DEPTH, pages.TILE, pages.D // 8]
    keys = gl.allocate_shared_memory(gl.int32, CODES, plain_layout(2))
    more = keys
    if pages.KEY_BITS == 8:
        more = gl.allocate_shared_memory(gl.int32, CODES, plain_layout(2))
    return _Buffers(
        keys, more, gl.allocate_shared_memory(gl.int32, CODES, plain_layout(2)),
        gl.allocate_shared_memory(gl.int32, [DEPTH, pages.TILE], plain_layout(1)),
        gl.allocate_shared_memory(gl.int32, [DEPTH, pages.TILE], plain_layout(1)),
        gl.allocate_shared_memory(gl.int32, [DEPTH, pages.D // 2], plain_layout(1)),
    )  # fmt: skip


@gluon.jit
def _locate(
    pages: Pages, span: Span, blocks: Table, position: gl.tensor, layout: gl.constexpr,
    OFFSET: gl.constexpr, STRIDE: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """For each row of a tile, a word at this offset in its group, and whether it is to be read."""
    TOKEN_BYTES: gl.constexpr = pages.D * (pages.KEY_BITS + 4) // 8 + 8
    token = _token_of(gl.arange(0, pages.TILE, layout))
    block, slot, further = table.locate(blocks, position, token, pages.TILE, pages.BLOCK_SIZE)
    ptrs = pages.ptr + span.kv_head * pages.head_stride + block * pages.block_stride
    ptrs += slot * TOKEN_BYTES
    ptrs += further // GROUP_TOKENS * GROUP_TOKENS * TOKEN_BYTES + further % GROUP_TOKENS * STRIDE
    filled = (token >= span.first - position) & (token < span.end - position)
    return (ptrs + OFFSET).to(gl.pointer_type(gl.int32)), filled


@gluon.jit
def _copy_codes(
    target: gl.shared_memory_descriptor, pages: Pages, span: Span, blocks: Table,
    position: gl.tensor, OFFSET: gl.constexpr,
) -> None:  # fmt: skip
    CODE_BYTES: gl.constexpr = pages.D * (pages.KEY_BITS + 4) // 8
    layout: gl.constexpr = _code_layout(pages.D // 8, gl.num_warps())
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    ptrs, filled = _locate(pages, span, blocks, position, by_row, OFFSET, CODE_BYTES)
    ptrs = ptrs[:, None] + gl.arange(0, pages.D // 8, gl.SliceLayout(0, layout))[None, :]
    async_copy.async_copy_global_to_shared(
        target, gl.multiple_of(ptrs, [16, 16]), filled[:, None], ".cg"
    )


@gluon.jit
def _copy_headers(
    target: gl.shared_memory_descriptor, pages: Pages, span: Span, blocks: Table,
    position: gl.tensor, OF_VALUES: gl.constexpr,
) -> None:  # fmt: skip
    """Outside the span they become 0, and with a scale of 0 any codes will do."""
    OFFSET: gl.constexpr = GROUP_TOKENS * (pages.D * (pages.KEY_BITS + 4) // 8 + 4 * OF_VALUES)
    layout: gl.constexpr = _line_layout(1, gl.num_warps())
    ptrs, filled = _locate(pages, span, blocks, position, layout, OFFSET, 4)
    async_copy.async_copy_global_to_shared(target, ptrs, filled)


@gluon.jit
def _load_shifts(pages: Pages, span: Span, position: gl.tensor) -> gl.tensor:
    """In each lane, the shift of one of the 32 spans of means around a position."""
    CODE_BYTES: gl.constexpr = pages.D * (pages.KEY_BITS + 4) // 8
    token = gl.maximum((position // MEAN_SPAN // 32 * 32 + table.lane()) * MEAN_SPAN, span.start)
    block = gl.load(span.table_row_ptr + token // pages.BLOCK_SIZE, token < span.end, 0)
    group_ptr = (
        pages.ptr + span.kv_head * pages.head_stride + block.to(gl.int64) * pages.block_stride
    )
    group_ptr += token % pages.BLOCK_SIZE * (CODE_BYTES + 8)  # The token is its group's first.
    header_ptr = (group_ptr + GROUP_TOKENS * (CODE_BYTES + 4)).to(gl.pointer_type(gl.int32))
    return gl.load(header_ptr, token < span.end, 0) & 255


@gluon.jit
def begin(pages: Pages, span: Span) -> tuple[gl.tensor, ...]:
    shifts = _load_shifts(pages, span, span.start) if pages.SHIFTED else span.start
    return table.open_at(span, pages.BLOCK_SIZE), shifts


@gluon.jit
def fetch(
    pages: Pages, span: Span, position: gl.tensor, state: gl.tuple, buffers: _Buffers,
    slot: gl.tensor,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    before, shifts = position - pages.TILE, state[1]
    blocks = table.follow(state[0], span, before, pages.BLOCK_SIZE)
    VALUES: gl.constexpr = pages.D * pages.KEY_BITS // 8
    _copy_codes(buffers.value_codes.index(slot), pages, span, blocks, before, VALUES)
    _copy_headers(buffers.value_headers.index(slot), pages, span, blocks, before, 1)
    _copy_codes(buffers.key_codes.index(slot), pages, span, blocks, position, 0)
    if pages.KEY_BITS == 8:
        _copy_codes(buffers.more_codes.index(slot), pages, span, blocks, position, pages.D // 2)
    _copy_headers(buffers.key_headers.index(slot), pages, span, blocks, position, 0)

    mean_span = (position.to(gl.uint32) // MEAN_SPAN).to(gl.int32)
    if pages.SHIFTED:
        if position % (32 * MEAN_SPAN) == 0:
            shifts = _load_shifts(pages, span, position)
        mean_span = gl.maximum(mean_span - table.of_lane(shifts, mean_span % 32), 0)
    mean_span = gl.minimum(mean_span, pages.spans - 1)
    mean_ptr = pages.key_means_ptr + (mean_span * pages.KV_HEADS + span.kv_head) * pages.D
    pair = gl.arange(0, pages.D // 2, _line_layout(1, gl.num_warps()))
    mean_ptrs = mean_ptr.to(gl.pointer_type(gl.int32)) + pair
    async_copy.async_copy_global_to_shared(buffers.means.index(slot), mean_ptrs)
    return blocks, shifts


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def _twice(x: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    """Each token's number in both halves of 32 bits."""
    return gl.inline_asm_elementwise(
        f"cvt.rn.{TYPE}x2.f32 $0, $1, $1;", "=r,f", [x], gl.int32, is_pure=True, pack=1
    )[:, None]


@gluon.jit
def _fma(a: gl.tensor, b: gl.tensor, c: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(
        f"fma.rn.{TYPE}x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def _codes(pairs: gl.tensor, more: gl.tensor, BITS: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Each quarter's codes. A high nibble stays in place, and so counts 16 times."""
    LOW: gl.constexpr = (2**BITS - 1) * 0x10001
    if BITS == 4:
        return pairs & LOW, pairs & LOW << 4, pairs >> 8 & LOW, pairs >> 8 & LOW << 4
    else:
        return pairs & LOW, more & LOW, pairs >> 8 & LOW, more >> 8 & LOW


@gluon.jit
def _value_quarter(
    codes: gl.tensor, step: gl.tensor, base: gl.tensor, IS_HIGH: gl.constexpr
) -> gl.tensor:
    """In bf16 a code counts 2^-133. A first factor of 2^127 or 2^123 leaves (code - 8) / 64."""
    factor = gl.full_like(codes, 0x7D007D00 if IS_HIGH else 0x7F007F00)
    centred = _fma(codes, factor, gl.full_like(codes, 0xBE00BE00 - 2**32), "bf16")
    return _fma(centred, step, base, "bf16")


@gluon.jit
def _store(
    target: gl.shared_memory_descriptor, x0: gl.tensor, x1: gl.tensor, x2: gl.tensor, x3: gl.tensor
) -> None:
    """Store the four quarters of a tile, which hold their channels in pairs."""
    pairs = gl.permute(gl.join(gl.join(x0, x2), gl.join(x1, x3)), (0, 2, 3, 1))
    rows = gl.reshape(unpair(pairs, target.dtype), [target.shape[0] // 8, 2, 2, 2, target.shape[1]])
    target.store(gl.reshape(gl.permute(rows, (0, 3, 2, 1, 4)), target.shape))


@gluon.constexpr_function
def _part_len(tile: int, size: int, warps: int) -> int:
    """The tokens that are dequantized at one time. With more than 64 words, a thread spills."""
    return min(tile, 2048 * warps // size)


@gluon.jit
def _load_part(
    buffer: gl.shared_memory_descriptor, slot: gl.tensor, FIRST: gl.constexpr, LEN: gl.constexpr,
    PAIRS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The codes or headers of so many rows."""
    layout: gl.constexpr = _code_layout(PAIRS, gl.num_warps())
    rows = buffer.index(slot).slice(FIRST, LEN)
    return rows.load(layout if len(buffer.shape) == 3 else gl.SliceLayout(1, layout))


@gluon.jit
def _fill_values(target: gl.shared_memory_descriptor, buffers: _Buffers, slot: gl.tensor) -> None:
    TILE: gl.constexpr = target.shape[0]
    PAIRS: gl.constexpr = target.shape[1] // 8
    LEN: gl.constexpr = _part_len(TILE, target.shape[1], gl.num_warps())
    for first in gl.static_range(0, TILE, LEN):
        codes = _load_part(buffers.value_codes, slot, first, LEN, PAIRS)
        headers = _load_part(buffers.value_headers, slot, first, LEN, PAIRS)
        scale, zero, _share = read_header(headers, 4)
        step, base = _twice(scale * 64, "bf16"), _twice((8 - zero) * scale, "bf16")
        c0, c1, c2, c3 = _codes(codes, codes, 4)
        _store(
            target.slice(first, LEN), _value_quarter(c0, step, base, False),
            _value_quarter(c1, step, base, True), _value_quarter(c2, step, base, False),
            _value_quarter(c3, step, base, True),
        )  # fmt: skip


@gluon.jit
def _key_quarter(
    codes: gl.tensor, factors: gl.tuple, means: gl.shared_memory_descriptor, QUARTER: gl.constexpr,
    BITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """In fp16 a code counts 2^-24. A first factor of 2^15 or 2^11 leaves (code - middle) / 512."""
    PAIRS: gl.constexpr = codes.shape[1]
    FACTOR: gl.constexpr = 0x68006800 if BITS == 4 and QUARTER % 2 == 1 else 0x78007800
    MINUS_MIDDLE: gl.constexpr = (0xA400A400 if BITS == 4 else 0xB400B400) - 2**32
    step, base, share = factors
    mean = means.slice(QUARTER * PAIRS, PAIRS).load(gl.SliceLayout(0, codes.type.layout))
    centred = _fma(codes, gl.full_like(codes, FACTOR), gl.full_like(codes, MINUS_MIDDLE), "f16")
    return _fma(centred, step, _fma(share, mean[None, :], base, "f16"), "f16")


@gluon.jit
def _fill_keys(
    target: gl.shared_memory_descriptor, buffers: _Buffers, slot: gl.tensor, BITS: gl.constexpr
) -> gl.tensor:
    """Returns the keys' divisor."""
    TILE: gl.constexpr = target.shape[0]
    PAIRS: gl.constexpr = target.shape[1] // 8
    LEN: gl.constexpr = _part_len(TILE, target.shape[1], gl.num_warps())
    # Each warp reads all headers. A scale is not negative and lies in the highest bits, so they
    # compare as their scales do.
    whole: gl.constexpr = gl.BlockedLayout([1, TILE // 32], [1, 32], [gl.num_warps(), 1], [1, 0])
    largest = gl.max(buffers.key_headers.index(slot).load(gl.SliceLayout(0, whole)))
    # A power of two, so that steps and shares stay exact. A step times 512 then fits fp16.
    divisor = gl.maximum((largest & 0x7F800000).to(gl.float32, bitcast=True) * 2**-5, _MIN_DIVISOR)
    inverse, means = reciprocal(divisor), buffers.means.index(slot)
    for first in gl.static_range(0, TILE, LEN):
        headers = _load_part(buffers.key_headers, slot, first, LEN, PAIRS)
        scale, zero, share = read_header(headers, BITS)
        factors = (
            _twice(scale * (inverse * 512), "f16"),
            _twice((2 ** (BITS - 1) - zero) * (scale * inverse), "f16"),
            _twice(share * inverse, "f16"),
        )
        codes = _load_part(buffers.key_codes, slot, first, LEN, PAIRS)
        c0, c1, c2, c3 = _codes(
            codes, _load_part(buffers.more_codes, slot, first, LEN, PAIRS), BITS
        )
        _store(
            target.slice(first, LEN), _key_quarter(c0, factors, means, 0, BITS),
            _key_quarter(c1, factors, means, 1, BITS), _key_quarter(c2, factors, means, 2, BITS),
            _key_quarter(c3, factors, means, 3, BITS),
        )  # fmt: skip
    return divisor


@gluon.jit
def fill(
    pages: Pages, span: Span, position: gl.tensor, state: gl.tuple, buffers: _Buffers,
    slot: gl.tensor, stages: Stages, index: gl.tensor,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    if position > span.start:  # The first stage has no values, and the last no keys.
        _fill_values(stages.value_tiles.index(index), buffers, slot)
    if position < gl.maximum(span.end, span.start + 1):
        divisor = _fill_keys(stages.key_tiles.index(index), buffers, slot, pages.KEY_BITS)
        ones = gl.full([ROWS], 1.0, gl.float32, _line_layout(1, gl.num_warps()))
        stages.divisors.index(index).store(ones * divisor)
    return state
