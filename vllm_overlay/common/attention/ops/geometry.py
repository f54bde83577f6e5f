"""The sizes of an attention layer, and how its query rows are divided among programs.

A *query row* is one head of one query token. A program takes a *q tile*: up to `block_q` query rows
of one request and one KV head.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton
import triton.language as tl


class QTiling(NamedTuple):
    """A geometry's constants, for a kernel."""

    GROUP: tl.constexpr
    Q_TILES_PER_KV_HEAD: tl.constexpr
    Q_TILES: tl.constexpr
    BLOCK_Q: tl.constexpr


@triton.constexpr_function
def padded(size: int) -> int:
    """The channels that a kernel holds for a head of this size. Those past it are zero."""
    return 1 << (size - 1).bit_length()


@triton.jit
def within(mask: tl.tensor, channels: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A mask, less the channels that only pad a head."""
    if channels.numel > SIZE:
        mask &= channels < SIZE
    return mask


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    head_size: int
    max_query_len: int  # Of a decode.
    sliding_window: int = 0  # The tokens that a query sees, itself included; 0 for all.
    head_size_v: int = 0  # 0 if values are as large as keys.
    element_size: int = 2  # Bytes, in a dense cache.
    max_block_q: int = 32  # A program's accumulator bounds it.
    gluon: bool = False  # A kernel for many rows runs it, and not a Triton one.

    @cached_property
    def value_size(self) -> int:
        return self.head_size_v or self.head_size

    @cached_property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @cached_property
    def query_rows(self) -> int:
        """The most that a request has for one KV head."""
        return self.group * self.max_query_len

    @cached_property
    def block_q(self) -> int:
        limit = self.max_block_q if self.head_size <= 256 else min(self.max_block_q, 16)
        return min(triton.next_power_of_2(self.query_rows), limit)

    @cached_property
    def q_tiles(self) -> int:
        return self.kv_heads * triton.cdiv(self.query_rows, self.block_q)

    @cached_property
    def constants(self) -> dict[str, int]:
        per_kv_head = self.q_tiles // self.kv_heads
        return QTiling(self.group, per_kv_head, self.q_tiles, self.block_q)._asdict()
