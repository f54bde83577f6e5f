"""What the schedule gives a kernel's programs: for each, a linked list of work items.

A *query row* is one head of one query token, and a *q tile* is up to `BLOCK_Q` of them. A work item
is a q tile with a run of key tiles. Rows are numbered token by token: first the batch's tokens, and
then again those that share a prefix, group by group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

BLOCK_Q, TILE = tl.constexpr(64), tl.constexpr(64)


class WorkItem(NamedTuple):
    tiles: tl.tensor  # 0 ends the list.
    first_tile: tl.tensor
    rotation: tl.tensor  # The run starts so far in, and wraps around.
    req: tl.tensor  # Whose block table it reads.
    kv_len: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    causal_offset: tl.tensor  # Token t sees the keys before t + causal_offset.
    out_row: tl.tensor
    next: tl.tensor


ITEM_FIELDS = tl.constexpr(len(WorkItem._fields))


@triton.jit
def load_item(items_ptr: tl.tensor, index: tl.tensor) -> WorkItem:
    ptr = items_ptr + index * ITEM_FIELDS
    return WorkItem(
        tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3), tl.load(ptr + 4),
        tl.load(ptr + 5), tl.load(ptr + 6), tl.load(ptr + 7), tl.load(ptr + 8), tl.load(ptr + 9),
    )  # fmt: skip


@triton.jit
def store_item(items_ptr: tl.tensor, index: tl.tensor, item: WorkItem) -> None:
    for field in tl.static_range(ITEM_FIELDS):
        tl.store(items_ptr + index * ITEM_FIELDS + field, item[field])


@triton.jit
def tile_at(item: WorkItem, step: tl.tensor) -> tl.tensor:
    turned = step + item.rotation
    return item.first_tile + turned - (turned >= item.tiles).to(tl.int32) * item.tiles
