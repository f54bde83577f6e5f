"""Where a tile of 64 tokens lies in a head's pages, and its codes as the tensor cores take them.

Read as fp16, a code that is masked out of its word is subnormal: a whole number times 2^-24. A
high nibble stays where it is, so it counts 16 times.
"""

import triton
import triton.language as tl

from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS

TILE = tl.constexpr(64)
UNIT = tl.constexpr(2.0**24)


@triton.jit
def _load_block(
    table_row_ptr: tl.tensor, position: tl.tensor, end: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    place = tl.cast(position, tl.uint32) // BLOCK_SIZE
    return tl.load(table_row_ptr + place, mask=position < end, other=0)


@triton.jit
def load_blocks(
    table_row_ptr: tl.tensor, position: tl.tensor, end: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The block of each of a tile's four groups; past the end, block 0."""
    first = _load_block(table_row_ptr, position, end, BLOCK_SIZE)
    if BLOCK_SIZE % TILE.value == 0:
        return first, first, first, first
    else:
        return (
            first,
            _load_block(table_row_ptr, position + 16, end, BLOCK_SIZE),
            _load_block(table_row_ptr, position + 32, end, BLOCK_SIZE),
            _load_block(table_row_ptr, position + 48, end, BLOCK_SIZE),
        )


@triton.jit
def _group(
    head_ptr: tl.tensor, block_stride: tl.tensor, block: tl.tensor, position: tl.tensor,
    BLOCK_SIZE: tl.constexpr, TOKEN_BYTES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    group = tl.cast(position, tl.uint32) // GROUP_TOKENS % (BLOCK_SIZE // GROUP_TOKENS)
    page_ptr = head_ptr + block.to(tl.uint32).to(tl.int64) * block_stride
    return page_ptr + group * (GROUP_TOKENS * TOKEN_BYTES)


@triton.jit
def locate(
    head_ptr: tl.tensor, block_stride: tl.tensor, blocks: tl.tuple,
    position: tl.tensor,
    D: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """As `quarters.locate`, for the tile at a position. Only scalars change from tile to tile."""
    BYTES: tl.constexpr = quarters.token_bytes(D, KEY_BITS)
    token = tl.arange(0, TILE)
    first = _group(head_ptr, block_stride, blocks[0], position, BLOCK_SIZE, BYTES)
    if BLOCK_SIZE % TILE.value == 0:
        return quarters.locate(first, token, D, KEY_BITS)
    else:
        second = _group(head_ptr, block_stride, blocks[1], position + 16, BLOCK_SIZE, BYTES)
        third = _group(head_ptr, block_stride, blocks[2], position + 32, BLOCK_SIZE, BYTES)
        fourth = _group(head_ptr, block_stride, blocks[3], position + 48, BLOCK_SIZE, BYTES)
        odd = token & 16 != 0
        groups = tl.where(token < 32, tl.where(odd, second, first), tl.where(odd, fourth, third))
        # Triton 3.8 forgets the alignment here, and would then load word by word.
        return quarters.locate(tl.multiple_of(groups, 16), token % GROUP_TOKENS, D, KEY_BITS)


@triton.jit
def _field(
    words: tl.tensor,
    SHIFT: tl.constexpr, MASK: tl.constexpr, ON_GPU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(words >> SHIFT) & MASK, read as fp16. The GPU takes two words an instruction."""
    if ON_GPU:
        return tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; shr.u32 t, $1, {SHIFT}; and.b32 $0, t, {MASK * 0x10001}; }}",
            "=r,r", [words], tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return (words >> SHIFT & MASK).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def unpack(
    words: tl.tensor, more: tl.tensor,
    QUARTER: tl.constexpr, BITS: tl.constexpr, ON_GPU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One quarter, from a vector's first D / 4 words and, at 8 bits, the rest."""
    if BITS == 4:
        return _field(words, QUARTER // 2 * 8, 0xF0 if QUARTER % 2 else 0x0F, ON_GPU)
    else:
        return _field(more if QUARTER % 2 else words, QUARTER // 2 * 8, 0xFF, ON_GPU)
