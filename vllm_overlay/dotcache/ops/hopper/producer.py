"""The producer: it dequantizes each tile once, keys to fp16 and values to bf16, still rotated.

A masked code is a subnormal number of either type, so two multiply-adds finish two channels. That is
no more work than each consumer would have in scaling its scores and weights. Keys come out divided
by a multiple of their tile's largest scale, so that any size fits fp16.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from vllm_overlay.common.attention.ops.hopper.pipeline import ROWS, Span, Stages, unpair
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN, read_header
from vllm_overlay.dotcache.ops.tiles import UNIT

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
    PREFETCH: gl.constexpr


@gluon.constexpr_function
def _layout(tokens: int, pairs: int, warps: int) -> gl.DistributedLinearLayout:
    """Of [tokens, pairs of words]. A thread takes 16 bytes of a token at a time.

    Neighbouring threads take tokens 4 apart, and their stores then meet in no bank.
    """
    bases = [[0, 1 << bit] for bit in range(2, pairs.bit_length() - 1)]
    bases += [[n, 0] for n in (4, 2, 1, 8, 16, 32, 64) if n < tokens]
    threads = 4 + warps.bit_length()
    bases += [[0, 0]] * (threads - len(bases))
    registers = [[0, 1], [0, 2], *bases[threads:]]
    return gl.DistributedLinearLayout(registers, bases[:5], bases[5:threads], [], [tokens, pairs])


@gluon.jit
def _groups(
    pages: Pages, span: Span, position: gl.tensor, token: gl.tensor
) -> tuple[gl.tensor, ...]:
    """Where the groups of a tile's tokens begin, as pointers and offsets that no tile changes.

    Outside the span, that is somewhere in block 0.
    """
    GROUP_BYTES: gl.constexpr = GROUP_TOKENS * (pages.D * (pages.KEY_BITS + 4) // 8 + 8)
    GROUPS: gl.constexpr = pages.BLOCK_SIZE // GROUP_TOKENS
    group = position.to(gl.uint32) // pages.TILE * (pages.TILE // GROUP_TOKENS)
    if pages.BLOCK_SIZE % pages.TILE == 0:
        exists, offset = position < span.end, token // GROUP_TOKENS * GROUP_BYTES
    else:
        group += token.to(gl.uint32) // GROUP_TOKENS
        exists, offset = (token & -GROUP_TOKENS) < span.end - position, token * 0
    block = gl.load(span.table_row_ptr + group // GROUPS, exists & (position >= span.start), 0)
    page_ptr = pages.ptr + span.kv_head * pages.head_stride
    page_ptr += block.to(gl.uint32).to(gl.int64) * pages.block_stride
    return page_ptr + group % GROUPS * GROUP_BYTES, offset


@gluon.jit
def _load_headers(
    pages: Pages, span: Span, position: gl.tensor, token: gl.tensor, OF_VALUES: gl.constexpr
) -> gl.tensor:
    """Outside the span they are 0, and with a scale of 0 any codes will do."""
    FIRST: gl.constexpr = GROUP_TOKENS * (pages.D * (pages.KEY_BITS + 4) // 8 + 4 * OF_VALUES)
    group_ptrs, offset = _groups(pages, span, position, token)
    header_ptrs = group_ptrs + (offset + token % GROUP_TOKENS * 4).to(gl.uint32) + FIRST
    filled = (token >= span.first - position) & (token < span.end - position)
    return gl.load(header_ptrs.to(gl.pointer_type(gl.int32)), filled, 0)


@gluon.jit
def _load_codes(
    pages: Pages, span: Span, position: gl.tensor, token: gl.tensor, OFFSET: gl.constexpr
) -> gl.tensor:
    """D / 4 words of each token, in pairs."""
    CODE_BYTES: gl.constexpr = pages.D * (pages.KEY_BITS + 4) // 8
    group_ptrs, offset = _groups(pages, span, position, token)
    token_ptrs = group_ptrs + (offset + token % GROUP_TOKENS * CODE_BYTES).to(gl.uint32) + OFFSET
    pair = gl.arange(0, pages.D // 8, gl.SliceLayout(0, token.type.layout.parent))
    ptrs = token_ptrs.to(gl.pointer_type(gl.int32))[:, None] + pair[None, :]
    return gl.load(gl.multiple_of(ptrs, [16, 16]), eviction_policy="evict_first")


@gluon.jit
def _prefetch(pages: Pages, span: Span, position: gl.tensor) -> None:
    """Ask for a tile in L2, a group from each warp."""
    GROUP_BYTES: gl.constexpr = GROUP_TOKENS * (pages.D * (pages.KEY_BITS + 4) // 8 + 8)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    if position < span.end:
        token = gl.arange(0, pages.TILE // GROUP_TOKENS, gl.SliceLayout(1, layout)) * GROUP_TOKENS
        group_ptrs, offset = _groups(pages, span, position, token)
        gl.inline_asm_elementwise(
            "{ .reg .pred p; elect.sync _|p, 0xffffffff; "
            f"@p cp.async.bulk.prefetch.L2.global [$1], {GROUP_BYTES}; mov.b32 $0, 0; }}",
            "=r,l", [group_ptrs + offset], gl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@gluon.jit
def fetch(pages: Pages, span: Span, position: gl.tensor) -> tuple[gl.tensor, ...]:
    TILE: gl.constexpr = pages.TILE
    if pages.PREFETCH:
        _prefetch(pages, span, position + pages.PREFETCH * TILE)
    token = gl.arange(0, TILE, gl.SliceLayout(1, _layout(TILE, pages.D // 8, gl.num_warps())))
    value_headers = _load_headers(pages, span, position - TILE, token, 1)
    values = _load_codes(pages, span, position - TILE, token, pages.D * pages.KEY_BITS // 8)
    # Each warp reads the keys' headers once more, and so finds the largest scale by itself.
    whole: gl.constexpr = gl.BlockedLayout([1, TILE // 32], [1, 32], [gl.num_warps(), 1], [1, 0])
    every = gl.arange(0, TILE, gl.SliceLayout(0, whole))
    all_headers = _load_headers(pages, span, position, every, 0)
    shifts = _load_headers(pages, span, position, every, 1) if pages.SHIFTED else position
    key_headers = _load_headers(pages, span, position, token, 0)
    keys, more = _load_codes(pages, span, position, token, 0), position
    if pages.KEY_BITS == 8:
        more = _load_codes(pages, span, position, token, pages.D // 2)
    return keys, more, key_headers, all_headers, shifts, values, value_headers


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
    """As bf16 a code is 2^-133, so the first factor is 2^127 or 2^123. It leaves (code - 8) / 64."""
    factor = gl.full_like(codes, 0x7D007D00 if IS_HIGH else 0x7F007F00)
    centred = _fma(codes, factor, gl.full_like(codes, 0xBE00BE00 - 2**32), "bf16")
    return _fma(centred, step, base, "bf16")


@gluon.jit
def _store(
    target: gl.shared_memory_descriptor, x0: gl.tensor, x1: gl.tensor, x2: gl.tensor, x3: gl.tensor
) -> None:
    """Store the four quarters of a tile, which hold their channels in pairs."""
    pairs = gl.permute(gl.join(gl.join(x0, x2), gl.join(x1, x3)), (0, 2, 3, 1))
    target.store(gl.reshape(unpair(pairs, target.dtype), target.shape))


@gluon.jit
def fill(
    pages: Pages, span: Span, position: gl.tensor, held: gl.tuple, stages: Stages, index: gl.tensor
) -> None:
    BITS: gl.constexpr = pages.KEY_BITS
    PAIRS: gl.constexpr = pages.D // 8
    keys, more, key_headers, all_headers, shifts, values, value_headers = held
    mean_span = position // MEAN_SPAN
    if pages.SHIFTED:
        mean_span = gl.maximum(mean_span - gl.max(shifts & 255), 0)
    mean_span = gl.minimum(mean_span, pages.spans - 1)
    mean_ptr = pages.key_means_ptr + (mean_span * pages.KV_HEADS + span.kv_head) * pages.D
    pair = gl.arange(0, PAIRS, gl.SliceLayout(0, keys.type.layout))[None, :]
    mean_ptrs = mean_ptr.to(gl.pointer_type(gl.int32)) + pair
    m0, m1 = gl.load(mean_ptrs), gl.load(mean_ptrs + PAIRS)
    m2, m3 = gl.load(mean_ptrs + 2 * PAIRS), gl.load(mean_ptrs + 3 * PAIRS)

    scale, zero, share = read_header(value_headers, 4)
    step, base = _twice(scale * 64, "bf16"), _twice((8 - zero) * scale, "bf16")
    c0, c1, c2, c3 = _codes(values, values, 4)
    _store(
        stages.value_tiles.index(index), _value_quarter(c0, step, base, False),
        _value_quarter(c1, step, base, True), _value_quarter(c2, step, base, False),
        _value_quarter(c3, step, base, True),
    )  # fmt: skip

    # A scale is never negative and lies in the highest bits, so headers compare as their scales do.
    divisor = gl.maximum(read_header(gl.max(all_headers), BITS)[0] * 2**9, _MIN_DIVISOR)
    inverse = gl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], gl.float32, is_pure=True, pack=1
    )
    scale, zero, share = read_header(key_headers, BITS)
    base, share = _twice(zero * (scale * -inverse), "f16"), _twice(share * inverse, "f16")
    even = _twice(scale * (inverse * UNIT), "f16")
    odd = _twice(scale * (inverse * (UNIT / 16)), "f16") if BITS == 4 else even
    c0, c1, c2, c3 = _codes(keys, more, BITS)
    _store(
        stages.key_tiles.index(index), _fma(c0, even, _fma(share, m0, base, "f16"), "f16"),
        _fma(c1, odd, _fma(share, m1, base, "f16"), "f16"),
        _fma(c2, even, _fma(share, m2, base, "f16"), "f16"),
        _fma(c3, odd, _fma(share, m3, base, "f16"), "f16"),
    )  # fmt: skip
    plain: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    stages.divisors.index(index).store(gl.full([ROWS], 1.0, gl.float32, plain) * divisor)
    hopper.fence_async_shared()
