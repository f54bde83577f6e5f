"""The exact tail: a second copy of each request's newest tokens, which decodes read for the codes.

A layer's pool holds *entries* of one token each. New tokens take them in turn, so each replaces the
oldest, and tails shorten evenly when more requests run than the pool has room for. An entry belongs
to a slot of the cache, and not to a request. So nothing here follows a request's life: a rejected
draft's slot is written again, and a prefix hit finds entries or does not.

A connector or a copy of a block writes slots behind our back. So an entry keeps the two headers
that its token got in the page, and each layer compares them before it reads the entry.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from vllm_overlay.common.attention.ops.softmax import add_tile
from vllm_overlay.common.attention.ops.work_items import QueryRows
from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS

# Slots that are this far apart share a cell of the index, and the later one takes it.
_CELLS = tl.constexpr(2**20)
_TILE = tl.constexpr(16)
CHECKED = tl.constexpr(128)  # Places in tails, by one program of the encoder's launch.


@dataclass(frozen=True)
class TailPool:
    """One layer's entries."""

    vectors: torch.Tensor  # [entries, KV heads, key and value, D], as attention got them
    headers: torch.Tensor  # [entries, KV heads, key and value], int32

    @classmethod
    def allocate(
        cls, entries: int, kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device
    ) -> Self:
        vectors = torch.empty(entries, kv_heads, 2, head_size, dtype=dtype, device=device)
        return cls(vectors, vectors.new_zeros(vectors.shape[:3], dtype=torch.int32))

    @staticmethod
    def entry_bytes(kv_heads: int, head_size: int, dtype: torch.dtype) -> int:
        return kv_heads * 2 * (head_size * dtype.itemsize + 4)


@dataclass(frozen=True)
class Tails:
    """A step's tails, for all the layers of a block table. They count back from the last token."""

    lengths: torch.Tensor  # [requests]. A layer's encoder shortens those that fail its check.
    entries: torch.Tensor  # [requests, a power of two]
    slots: torch.Tensor  # The same shape; -1 where there is nothing to check.
    targets: torch.Tensor  # [tokens]: each new token's entry, or -1

    @classmethod
    def allocate(cls, max_num_seqs: int, length: int, tokens: int, device: torch.device) -> Self:
        places = max_num_seqs, max(16, triton.next_power_of_2(length))
        return cls(
            torch.zeros(max_num_seqs, dtype=torch.int32, device=device),
            torch.zeros(places, dtype=torch.int32, device=device),
            torch.zeros(places, dtype=torch.int64, device=device),
            torch.zeros(tokens, dtype=torch.int32, device=device),
        )


@triton.jit
def _find(
    cells_ptr: tl.tensor, owners_ptr: tl.tensor, slot: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    """Each slot's entry, or -1. Whatever the index holds, no two slots get the same."""
    entry = tl.load(cells_ptr + slot % _CELLS, mask=slot >= 0, other=-1)
    exists = (entry >= 0) & (entry < capacity)
    owner = tl.load(owners_ptr + entry, mask=exists, other=-1)
    return tl.where(exists & (owner == slot), entry, -1)


@triton.jit(do_not_specialize=["capacity", "length"])
def _claim_kernel(
    query_start_loc_ptr: tl.tensor, slot_mapping_ptr: tl.tensor, cells_ptr: tl.tensor,
    owners_ptr: tl.tensor, claims_ptr: tl.tensor, targets_ptr: tl.tensor, capacity: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Give a request's last new tokens entries. A later claim of this launch may take one away."""
    req = tl.program_id(0)
    first, last = tl.load(query_start_loc_ptr + req), tl.load(query_start_loc_ptr + req + 1)
    # Another request may hit these slots in this very step, and would check them half written.
    for start in range(first, last - length, BLOCK):
        token = start + tl.arange(0, BLOCK)
        earlier = tl.load(slot_mapping_ptr + token, mask=token < last - length, other=-1)
        stale = _find(cells_ptr, owners_ptr, earlier, capacity) >= 0
        tl.store(cells_ptr + earlier % _CELLS, -1, mask=stale)
        tl.store(targets_ptr + token, -1, mask=token < last - length)

    newest = last - WIDTH + tl.arange(0, WIDTH)
    is_new = newest >= tl.maximum(first, last - length)
    slot = tl.load(slot_mapping_ptr + newest, mask=is_new, other=-1)
    old = _find(cells_ptr, owners_ptr, slot, capacity)
    # A rejected draft's entry serves its successor, unless its own turn is near.
    age = (tl.load(claims_ptr) + capacity - 1 - old).to(tl.uint64) % capacity.to(tl.uint64)
    claims = ((slot >= 0) & ((old < 0) | (2 * age >= capacity))).to(tl.int64)
    turn = tl.atomic_add(claims_ptr, tl.sum(claims), sem="relaxed") + tl.cumsum(claims) - 1
    entry = (turn.to(tl.uint64) % capacity.to(tl.uint64)).to(tl.int32)
    tl.store(owners_ptr + entry, slot, mask=claims > 0)
    tl.store(cells_ptr + slot % _CELLS, entry, mask=claims > 0)


@triton.jit(do_not_specialize=["capacity", "length", "max_decode_len", "table_row_stride"])
def _tails_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, slot_mapping_ptr: tl.tensor,
    block_table_ptr: tl.tensor, cells_ptr: tl.tensor, owners_ptr: tl.tensor,
    lengths_ptr: tl.tensor, entries_ptr: tl.tensor, slots_ptr: tl.tensor, targets_ptr: tl.tensor,
    capacity: tl.tensor, length: tl.tensor, max_decode_len: tl.tensor, table_row_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A request's tail reaches back to the first token that has no entry."""
    req, back = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    first, last = tl.load(query_start_loc_ptr + req), tl.load(query_start_loc_ptr + req + 1)
    position, token = tl.load(seq_lens_ptr + req) - 1 - back, last - 1 - back
    decodes = (last > first) & (last - first <= max_decode_len)
    is_new = (token >= first) & (back < length)
    is_old = (token < first) & (back < length) & (position >= 0) & decodes
    table_ptrs = block_table_ptr + req * table_row_stride + position // BLOCK_SIZE
    slot = tl.load(table_ptrs, mask=is_old, other=0).to(tl.int64) * BLOCK_SIZE
    slot = tl.where(is_old, slot + position % BLOCK_SIZE, -1)
    new_slot = tl.load(slot_mapping_ptr + token, mask=is_new, other=-1)
    entry = _find(cells_ptr, owners_ptr, tl.where(is_new, new_slot, slot), capacity)
    found = tl.min(tl.where((entry >= 0) & (position >= 0) & decodes, WIDTH, back))
    tl.store(targets_ptr + token, entry, mask=is_new)
    tl.store(lengths_ptr + req, found)
    tl.store(entries_ptr + req * WIDTH + back, entry)
    tl.store(slots_ptr + req * WIDTH + back, tl.where(back < found, slot, -1))


class TailIndex:
    """Which slot has which entry, in all the layers of a block table. It is safe with any bytes."""

    def __init__(self, max_entries: int, device: torch.device) -> None:
        self._cells = torch.full((_CELLS.value,), -1, dtype=torch.int32, device=device)
        self._owners = torch.full((max_entries,), -1, dtype=torch.int64, device=device)
        self._claims = torch.zeros(1, dtype=torch.int64, device=device)

    def plan(
        self,
        batch: tuple[torch.Tensor, torch.Tensor, torch.Tensor],  # query_start_loc, seq_lens, slots
        block_table: torch.Tensor,
        buffers: Tails,
        *,
        block_size: int,
        capacity: int,  # Of each layer's pool.
        length: int,  # Of a whole tail, with the new tokens.
        max_decode_len: int,
    ) -> Tails:
        """Follow a batch on the device, which a graph may capture."""
        (query_start_loc, seq_lens, slot_mapping), width = batch, buffers.entries.shape[1]
        assert 0 < capacity <= len(self._owners) and length <= width
        num_reqs, index = len(seq_lens), (self._cells, self._owners)
        _claim_kernel[(num_reqs,)](
            query_start_loc, slot_mapping, *index, self._claims, buffers.targets, capacity, length,
            WIDTH=width, BLOCK=1024,
        )  # fmt: skip
        _tails_kernel[(num_reqs,)](
            query_start_loc, seq_lens, slot_mapping, block_table, *index, buffers.lengths,
            buffers.entries, buffers.slots, buffers.targets, capacity, length, max_decode_len,
            block_table.stride(0), BLOCK_SIZE=block_size, WIDTH=width, num_warps=1,
        )  # fmt: skip
        by_request = (each[:num_reqs] for each in (buffers.lengths, buffers.entries, buffers.slots))
        return Tails(*by_request, buffers.targets)  # type: ignore[call-arg]


class Tail(NamedTuple):
    """A layer's pool and a step's tails, for a kernel."""

    vectors_ptr: tl.tensor
    lengths_ptr: tl.tensor
    entries_ptr: tl.tensor
    WIDTH: tl.constexpr
    KV_HEADS: tl.constexpr


@triton.jit
def check(
    tail: Tail, headers_ptr: tl.tensor, slots_ptr: tl.tensor, first: tl.tensor, places: tl.tensor,
    head: tl.tensor, part: tl.tensor, head_ptr: tl.tensor, block_stride: tl.tensor,
    D: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """End each tail at an entry whose key (part 0) or value (1) is no longer the page's."""
    place = first + tl.arange(0, CHECKED)
    slot = tl.load(slots_ptr + place, mask=place < places, other=-1)
    entry = tl.load(tail.entries_ptr + place, mask=place < places, other=0)
    vector = (tl.where(slot >= 0, entry, 0) * tail.KV_HEADS + head) * 2 + part
    page_ptrs = head_ptr + slot // BLOCK_SIZE * block_stride
    _, _, header_ptrs = quarters.locate(page_ptrs, slot % BLOCK_SIZE, D, KEY_BITS)
    in_page = tl.load(header_ptrs + part * GROUP_TOKENS, mask=slot >= 0, other=0)
    differs = in_page != tl.load(headers_ptr + vector, mask=slot >= 0, other=0)
    back = (place % tail.WIDTH).to(tl.int32)
    tl.atomic_min(tail.lengths_ptr + place // tail.WIDTH, back, mask=differs, sem="relaxed")


@triton.jit
def add(
    output: tl.tensor, lse: tl.tensor, tail: Tail, req: tl.tensor, kv_head: tl.tensor,
    query_ptrs: tl.tensor, rows: QueryRows, start: tl.tensor, end: tl.tensor, seq_len: tl.tensor,
    query_len: tl.tensor, scale: tl.tensor,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Add the tail's tokens from `start` to `end` to an output [query rows, D] and its lse."""
    D: tl.constexpr = output.shape[1]
    start = tl.maximum(start, seq_len - tl.load(tail.lengths_ptr + req))
    if WINDOW:
        start = tl.maximum(start, seq_len - query_len + 1 - WINDOW)
    if start < end:
        channel, seen = tl.arange(0, D)[None, :], (seq_len - query_len + 1 + rows.offset)[:, None]
        query = tl.load(query_ptrs[:, None] + channel, mask=rows.live[:, None], other=0.0)
        l_i = tl.full(lse.shape, 1.0, tl.float32)
        for position in tl.range(start, end, _TILE, num_stages=1):
            # The last token fills the tile up, and is masked.
            back = seq_len - tl.minimum(position + 1 + tl.arange(0, _TILE), end)
            entry = tl.load(tail.entries_ptr + req * tail.WIDTH + back)
            key_ptrs = tail.vectors_ptr + ((entry * tail.KV_HEADS + kv_head) * 2 * D)[:, None]
            keys, values = tl.load(key_ptrs + channel), tl.load(key_ptrs + D + channel)
            lse, l_i, output = add_tile(
                tl.dot(query, tl.trans(keys)), scale, tl.minimum(seen, end) - position, True,
                values, lse, l_i, output, SOFT_CAP, True,
                seen - WINDOW - position if WINDOW else None,
            )  # fmt: skip
        output, lse = output * (1 / l_i)[:, None], lse + tl.log2(l_i)
    return output, lse
