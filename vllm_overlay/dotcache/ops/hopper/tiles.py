"""A tile's way from the pages to the tensor cores, whose first factor its codes become.

Each warp copies one group to shared memory as it is. Codes are masked out of their words in
registers, which leaves subnormal numbers. A high nibble stays in place, and so counts 16 times.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from vllm_overlay.common.attention.ops.hopper.items import Span
from vllm_overlay.common.attention.ops.hopper.layouts import (
    lane,
    operand_layout,
    product_layout,
    shared_layout,
)
from vllm_overlay.dotcache.ops.hopper.rows import columns, lines
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, code_bytes, token_bytes
from vllm_overlay.dotcache.ops.tiles import TILE

STAGES = gl.constexpr(3)


class Pages(NamedTuple):
    ptr: gl.tensor
    block_stride: gl.tensor
    head_stride: gl.tensor
    key_means_ptr: gl.tensor
    spans: gl.tensor
    KV_HEADS: gl.constexpr
    D: gl.constexpr
    KEY_BITS: gl.constexpr
    BLOCK_SIZE: gl.constexpr
    SHIFTED: gl.constexpr


class Stages(NamedTuple):
    key_codes: gl.shared_memory_descriptor  # [stages, tokens, D / 4] words of 16 bits
    more_codes: gl.shared_memory_descriptor  # The second half of 8-bit keys.
    value_codes: gl.shared_memory_descriptor


class Ahead(NamedTuple):
    headers: gl.tensor  # [2 * tokens] of the last tile copied: the keys', then the values'.
    # To Triton these are scalars, but each warp has its own.
    group_ptr: gl.tensor  # Of the next tile to copy, which is on its way to L2.
    block: gl.tensor  # Of the tile after that.


@gluon.constexpr_function
def _steps(axis: int, first: int, end: int, rank: int = 2) -> list[list[int]]:
    """A linear layout's bases: the powers of two in a range, along one axis."""
    powers = (first << bit for bit in range((end // first).bit_length() - 1))
    return [[power * (i == axis) for i in range(rank)] for power in powers]


@gluon.jit
def allocate(pages: Pages) -> Stages:
    SHAPE: gl.constexpr = [STAGES, TILE, pages.D // 4]
    layout: gl.constexpr = shared_layout(pages.D // 4, gl.int16)
    keys = gl.allocate_shared_memory(gl.int16, SHAPE, layout)
    more = gl.allocate_shared_memory(gl.int16, SHAPE, layout) if pages.KEY_BITS == 8 else keys
    values = gl.allocate_shared_memory(gl.int16, SHAPE, layout)
    return Stages(keys, more, values)


@gluon.jit
def _own_group(position: gl.tensor) -> gl.tensor:
    """The first token of this warp's group."""
    warp = gl.inline_asm_elementwise(  # After a shuffle, ptxas knows that the lanes agree.
        "{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1; }",
        "=r", [], gl.int32, is_pure=True, pack=1,
    )  # fmt: skip
    return position + warp * GROUP_TOKENS


@gluon.jit
def _load_block(pages: Pages, span: Span, position: gl.tensor) -> gl.tensor:
    first = position if pages.BLOCK_SIZE % TILE == 0 else _own_group(position)
    return gl.load(
        span.table_row_ptr + first.to(gl.uint32) // pages.BLOCK_SIZE, first < span.end, 0
    )


@gluon.jit
def _locate(pages: Pages, span: Span, block: gl.tensor, position: gl.tensor) -> gl.tensor:
    TOKEN_BYTES: gl.constexpr = token_bytes(pages.D, pages.KEY_BITS)
    slot = _own_group(position).to(gl.uint32) % pages.BLOCK_SIZE
    head_ptr = pages.ptr + span.kv_head * pages.head_stride
    return head_ptr + block.to(gl.uint32).to(gl.int64) * pages.block_stride + slot * TOKEN_BYTES


@gluon.jit
def _prefetch(pages: Pages, span: Span, block: gl.tensor, position: gl.tensor) -> gl.tensor:
    """A fence waits for a thread's copies, so those cannot run far ahead. This can."""
    BYTES: gl.constexpr = GROUP_TOKENS * token_bytes(pages.D, pages.KEY_BITS)
    group_ptr = _locate(pages, span, block, position)
    gl.inline_asm_elementwise(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.lt.and.s32 p, $2, $3, p;"
        f" @p cp.async.bulk.prefetch.L2.global [$1], {BYTES}; }}", "=r,l,r,r",
        [group_ptr, _own_group(position), span.end], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    return group_ptr


@gluon.constexpr_function
def _copy_layout(words: int) -> gl.DistributedLinearLayout:
    """Each warp takes one group, and each thread 16 bytes at a time."""
    tokens = 256 // words
    registers, lanes = _steps(1, 1, 8) + _steps(0, tokens, 16), _steps(1, 8, words)
    lanes += _steps(0, 1, tokens)
    return gl.DistributedLinearLayout(registers, lanes, _steps(0, 16, 64), [], [64, words])


@gluon.jit
def _copy_codes(
    target: gl.shared_memory_descriptor, ptr: gl.tensor, wanted: gl.tensor, STRIDE: gl.constexpr
) -> None:
    WORDS: gl.constexpr = target.shape[1]
    layout: gl.constexpr = _copy_layout(WORDS)
    # The first part differs from thread to thread, and the second is a constant for each register.
    ptr += lane().to(gl.uint32) // (WORDS // 8) * STRIDE + lane().to(gl.uint32) % (WORDS // 8) * 16
    word = (lines(TILE, layout) & GROUP_TOKENS - 256 // WORDS) * (STRIDE // 2)
    word += columns(WORDS, layout) % 8
    ptrs = gl.multiple_of(ptr.to(gl.pointer_type(gl.int16)) + word, [16, 16])
    async_copy.async_copy_global_to_shared(target, ptrs, wanted, ".cg")


@gluon.jit
def _copy(
    pages: Pages, span: Span, group_ptr: gl.tensor, position: gl.tensor, stages: Stages,
    index: gl.tensor,
) -> gl.tensor:  # fmt: skip
    """Returns the headers."""
    CODE_BYTES: gl.constexpr = code_bytes(pages.D, pages.KEY_BITS)
    first = _own_group(position)
    layout: gl.constexpr = gl.DistributedLinearLayout(
        [], [[1], [2], [4], [8], [64]], [[16], [32]], [], [2 * TILE]
    )
    own = gl.zeros([2 * TILE], gl.int32, layout) + lane()
    header_ptrs = (group_ptr + GROUP_TOKENS * CODE_BYTES).to(gl.pointer_type(gl.int32)) + own
    headers = gl.load(header_ptrs, first < span.end, 0)
    _copy_codes(stages.key_codes.index(index), group_ptr, first < span.end, CODE_BYTES)
    if pages.KEY_BITS == 8:
        more_ptr = group_ptr + pages.D // 2
        _copy_codes(stages.more_codes.index(index), more_ptr, first < span.end, CODE_BYTES)
    values_ptr = group_ptr + pages.D * pages.KEY_BITS // 8
    _copy_codes(stages.value_codes.index(index), values_ptr, first < span.end, CODE_BYTES)
    async_copy.commit_group()
    return headers


@gluon.jit
def begin(pages: Pages, span: Span, stages: Stages) -> tuple[gl.tuple, Ahead]:
    """Start to fill the first two stages. Returns their headers, and what lies ahead."""
    first, second, third = span.start, span.start + TILE, span.start + 2 * TILE
    blocks = _load_block(pages, span, first), _load_block(pages, span, second)
    further, last = _load_block(pages, span, third), _load_block(pages, span, third + TILE)
    headers = (
        _copy(pages, span, _locate(pages, span, blocks[0], first), first, stages, 0),
        _copy(pages, span, _locate(pages, span, blocks[1], second), second, stages, 1),
    )
    return headers, Ahead(headers[1], _prefetch(pages, span, further, third), last)


@gluon.jit
def prefetch(pages: Pages, span: Span, ahead: Ahead, position: gl.tensor) -> tuple[gl.tensor, ...]:
    """The groups of the next two tiles to copy, while that at this position is read."""
    return ahead.group_ptr, _prefetch(pages, span, ahead.block, position + (STAGES + 1) * TILE)


@gluon.jit
def refill(
    pages: Pages, span: Span, group_ptrs: gl.tuple, position: gl.tensor, stages: Stages,
    index: gl.tensor,
) -> Ahead:  # fmt: skip
    """Start to fill the stage that held the tile at this position."""
    block = _load_block(pages, span, position + (STAGES + 2) * TILE)
    headers = _copy(pages, span, group_ptrs[0], position + STAGES * TILE, stages, index)
    return Ahead(headers, group_ptrs[1], block)


@gluon.jit
def _field(
    words: gl.tensor, shift: gl.tensor, MASK: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """The bits of (words >> shift) & MASK. Neighbours must have the same shift."""
    return gl.inline_asm_elementwise(
        f"{{ .reg .b32 t; shr.u32 t, $1, $2; and.b32 $0, t, {MASK * 0x10001}; }}", "=r,r,r,r",
        [words, shift], gl.int16, is_pure=True, pack=2,
    ).to(DTYPE, bitcast=True)  # fmt: skip


@gluon.jit
def load_key_words(
    stages: Stages, index: gl.tensor, BITS: gl.constexpr, N: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Those of the even quarters and of the odd ones, for a product with N columns."""
    even = stages.key_codes.index(index).load(operand_layout(N, gl.float16))
    return even, even if BITS == 4 else stages.more_codes.index(index).load(even.type.layout)


@gluon.jit
def as_keys(words: gl.tuple, BITS: gl.constexpr) -> gl.tensor:
    """Codes [tokens, D] in fp16, where each counts 2^-24."""
    even, odd = words
    layout: gl.constexpr = even.type.layout
    EVEN: gl.constexpr = 2**BITS - 1
    ODD: gl.constexpr = 0xF0 if BITS == 4 else 0xFF
    low = gl.zeros(even.shape, gl.int32, layout)
    quarters = gl.join(
        gl.join(_field(even, low, EVEN, gl.float16), _field(even, low + 8, EVEN, gl.float16)),
        gl.join(_field(odd, low, ODD, gl.float16), _field(odd, low + 8, ODD, gl.float16)),
    )
    codes = gl.reshape(gl.permute(quarters, (0, 2, 3, 1)), [TILE, 4 * even.shape[1]])
    return gl.convert_layout(codes, layout, assert_trivial=True)


@gluon.constexpr_function
def _value_layout(words: int, tokens: int) -> gl.DistributedLinearLayout:
    """Of [a word's bytes, words, tokens]. A warp takes 8 words at a time."""
    upper = _steps(1, 8, words, 3) + _steps(0, 1, 2, 3)
    registers = _steps(2, 1, 2, 3) + _steps(2, 8, tokens, 3) + upper[2:]
    lanes = _steps(2, 2, 8, 3) + _steps(1, 1, 8, 3)
    return gl.DistributedLinearLayout(registers, lanes, upper[:2], [], [2, words, tokens])


@gluon.jit
def load_value_words(stages: Stages, index: gl.tensor) -> gl.tensor:
    words = stages.value_codes.index(index).permute((1, 0))
    return words.load(gl.SliceLayout(0, _value_layout(words.shape[0], words.shape[1])))


@gluon.jit
def as_values(words: gl.tensor, N: gl.constexpr) -> gl.tensor:
    """Codes [D, tokens] in bf16, where each counts 2^-133. See `from_value_order`."""
    WORDS: gl.constexpr = words.shape[0]
    byte = gl.arange(0, 2, gl.SliceLayout(1, gl.SliceLayout(2, words.type.layout.parent)))
    words, shift = gl.broadcast(words[None, :, :], 8 * byte[:, None, None])
    low, high = _field(words, shift, 0x0F, gl.bfloat16), _field(words, shift, 0xF0, gl.bfloat16)
    codes = gl.permute(gl.reshape(gl.join(low, high), [WORDS // 4, 8, TILE, 2]), (0, 3, 1, 2))
    codes = gl.reshape(codes, [4 * WORDS, TILE])
    return gl.convert_layout(codes, operand_layout(N, gl.bfloat16), assert_trivial=True)


@gluon.jit
def is_high_value(D: gl.constexpr, N: gl.constexpr) -> gl.tensor:
    """Which lines of a product of `as_values` come from high nibbles."""
    return (lines(D, product_layout(N)) & 8) != 0


@gluon.jit
def from_value_order(x: gl.tensor) -> gl.tensor:
    """A product [D, N] of `as_values`, as [N, D] with the channels in order."""
    parts = gl.reshape(x, [2, x.shape[0] // 32, 2, 8, x.shape[1]])
    return gl.reshape(gl.permute(parts, (4, 0, 2, 1, 3)), [x.shape[1], x.shape[0]])
