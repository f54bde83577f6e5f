"""A stretch of a block table in a warp's registers.

An SM answers loads in order, so a producer that read the table for each tile would wait for all its
copies in flight. Here the lanes hold 32 entries, and the next 32 are loaded long before their use.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_overlay.common.attention.ops.hopper.items import Span
from vllm_overlay.common.attention.ops.hopper.layouts import lane

_STEP = gl.constexpr(16)  # Entries. Two tiles span no more.


class Table(NamedTuple):
    """To Triton these are scalars, but the last two differ from lane to lane."""

    first: gl.tensor
    entries: gl.tensor  # From `first` on.
    upcoming: gl.tensor  # From `first + _STEP` on.


@gluon.jit
def _of_lane(held: gl.tensor, index: gl.tensor) -> gl.tensor:
    """What the lanes with these indices hold. The whole warp must ask."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", "=r,r,r", [held, index], gl.int32, False, 1
    )


@gluon.jit
def _load(span: Span, first: gl.tensor, BLOCK_SIZE: gl.constexpr) -> gl.tensor:
    entry = first + lane()
    return gl.load(span.table_row_ptr + entry, entry * BLOCK_SIZE < span.end, 0)


@gluon.jit
def open_at(span: Span, BLOCK_SIZE: gl.constexpr) -> Table:
    first = (span.start.to(gl.uint32) // BLOCK_SIZE).to(gl.int32)
    return Table(first, _load(span, first, BLOCK_SIZE), _load(span, first + _STEP, BLOCK_SIZE))


@gluon.jit
def follow(table: Table, span: Span, earliest: gl.tensor, BLOCK_SIZE: gl.constexpr) -> Table:
    """Call this for each tile, with the earliest token that is still needed."""
    first, entries, upcoming = table
    if earliest >= (first + _STEP) * BLOCK_SIZE:
        first, entries = first + _STEP, upcoming
        upcoming = _load(span, first + _STEP, BLOCK_SIZE)
    return Table(first, entries, upcoming)


@gluon.jit
def locate(
    table: Table, position: gl.tensor, token: gl.tensor, TILE: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """The blocks of a tile's tokens, and their slots as two terms. No tile changes the second.

    The first term is whole groups of 16. Outside the span, the results mean nothing.
    """
    place = position.to(gl.uint32) // TILE * TILE
    if BLOCK_SIZE % TILE == 0:
        fixed = token
    elif TILE % BLOCK_SIZE == 0:
        place, fixed = place + token.to(gl.uint32) // BLOCK_SIZE * BLOCK_SIZE, token % BLOCK_SIZE
    else:
        place, fixed = place + token.to(gl.uint32) // 16 * 16, token % 16
    block = _of_lane(table.entries, (place // BLOCK_SIZE).to(gl.int32) - table.first)
    return block.to(gl.uint32).to(gl.int64), place % BLOCK_SIZE, fixed.to(gl.uint32)
