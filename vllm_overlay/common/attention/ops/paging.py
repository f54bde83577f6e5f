"""Where a tile of tokens lies in a paged cache, and which request a token belongs to."""

import triton
import triton.language as tl


@triton.jit
def load_blocks(
    table_row_ptr: tl.tensor, position: tl.tensor, end: tl.tensor,
    TILE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The block of a tile, or of each of its tokens if it can span blocks."""
    if BLOCK_SIZE % TILE != 0:
        position += tl.arange(0, TILE)
    return tl.load(table_row_ptr + position // BLOCK_SIZE, mask=position < end, other=0)


@triton.jit
def slots_in_block(position: tl.tensor, TILE: tl.constexpr, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    if BLOCK_SIZE % TILE == 0:
        slots = tl.multiple_of(position % BLOCK_SIZE, TILE) + tl.arange(0, TILE)
    else:
        slots = (tl.multiple_of(position, TILE) + tl.arange(0, TILE)) % BLOCK_SIZE
    return slots


@triton.jit
def find_request(offsets_ptr: tl.tensor, num_reqs: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last request that starts at the token or before it; failing that, the first."""
    req, left = token * 0, num_reqs
    while left > 1:
        half = left // 2
        req = tl.where(tl.load(offsets_ptr + req + half) <= token, req + half, req)
        left -= half
    return req
