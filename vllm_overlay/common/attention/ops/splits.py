"""The two ways in which the scheduler cuts sequences into splits. Lengths are in tiles.

Equal splits suit sequences of one length. Where lengths differ, the longest split sets the time,
and SMs idle meanwhile. Stream-K lays the sequences end to end, and gives each program of a wave an
equal share of that line. A program takes only one split, so the others of its share are programs of
their own. They stand in the grid in the order of their starts, in which the GPU launches them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_START_TIMES = tl.constexpr(16)  # How finely stream-K sorts the splits by their starts.


class Splits(NamedTuple):
    """Each request's. The last one ends with the sequence."""

    count: tl.tensor
    first_len: tl.tensor
    later_len: tl.tensor
    launch_order: tl.tensor  # Of its first split, from 0.
    early: tl.tensor  # So many later ones precede all first splits. The others follow their own.


@triton.jit
def equal_len(tiles: tl.tensor, aim: tl.tensor, rounding: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(tiles, tl.maximum((tiles + rounding * aim // 2) // aim, 1)), 1)


@triton.jit
def equal(tiles: tl.tensor, decodes: tl.tensor, aim: tl.tensor, rounding: tl.tensor) -> Splits:
    length = equal_len(tiles, aim, rounding)
    count = tl.where(decodes, tl.maximum(tl.cdiv(tiles, length), 1), 0)
    # Short requests come last, to fill the tail.
    order = tl.where(count > 1, 0, tl.where(2 * tiles > aim, 1, 2))
    return Splits(count, length, length, order, tl.zeros_like(count))


@triton.jit
def stream_k(
    tiles: tl.tensor, decodes: tl.tensor, wave: tl.tensor, split_cost: tl.tensor
) -> Splits:
    """A sequence starts with `split_cost` tiles of idle time. No cut leaves a shorter split."""
    span = tl.where(decodes, tiles + split_cost, 0)
    share = tl.maximum(tl.cdiv(tl.sum(span), wave), 2 * split_cost)
    start = (tl.cumsum(span) - span) % share
    first_len = share - start - split_cost
    waits = first_len >= split_cost  # Or else it begins the next share.
    first_len = tl.where(waits, first_len, first_len + share)
    cuts = tl.where(decodes, tl.cdiv(tl.maximum(tiles - first_len - split_cost + 1, 0), share), 0)
    order = tl.where(waits & decodes, start * _START_TIMES // share, 0)
    return Splits(cuts + decodes.to(tl.int32), first_len, share + tl.zeros_like(cuts), order, cuts)


@triton.jit
def excess(splits: Splits, tiles: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The tokens by which the longest of equal splits exceeds their mean."""
    mean = tl.sum(tiles).to(tl.int64) * tile // tl.maximum(tl.sum(splits.count), 1)
    return tl.max(splits.first_len) * tile - mean
