"""Rings of records: a request's accepted records wait here until a fold puts them into its state.

The record of position p lies at `base + p % size`, persistent across the slots of `Records`. A fold
goes up to the last multiple of the ring's interval, so fewer than FOLD_INTERVAL records wait, and a
step's new ones never meet them. With an interval of 1, every step folds and T records suffice.
"""

import triton
import triton.language as tl

FOLD_INTERVAL = 16  # The longest. No fold takes more records.
COLUMNS = 4
_LANES, _COLUMNS = tl.constexpr(FOLD_INTERVAL), tl.constexpr(COLUMNS)


@triton.jit
def store_ring(
    rings_ptr: tl.tensor, row: tl.tensor, ring: tl.tuple, pending: tl.tensor, mask: tl.tensor
) -> None:
    for field in tl.static_range(3):
        tl.store(rings_ptr + row * _COLUMNS + field, ring[field], mask=mask)
    tl.store(rings_ptr + row * _COLUMNS + 3, pending, mask=mask)


@triton.jit
def load_ring(rings_ptr: tl.tensor, row: tl.tensor) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """Load the ring (base, size, the oldest record's place), and its count of pending records."""
    ring_ptr = rings_ptr + row * _COLUMNS
    ring = tl.load(ring_ptr), tl.load(ring_ptr + 1), tl.load(ring_ptr + 2)
    return ring, tl.load(ring_ptr + 3)


@triton.jit
def record_index(
    ring: tl.tuple, since_oldest: tl.tensor, head: tl.tensor,
    HEADS: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return these records' indices into [slots, HEADS, T]."""
    base, size, oldest = ring
    place = oldest + since_oldest
    record = base + tl.where(place < size, place, place - size)
    return ((record // T * HEADS + head) * T + record % T).to(tl.int64)


@triton.jit
def in_head(values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Mask a tile of a head's values. Where such tiles fill the head, the compiler drops it."""
    return (values < V) | (tl.constexpr(V) % values.numel == 0)


@triton.jit
def load_records(
    record_ptrs: tl.tuple, ring: tl.tuple, count: tl.tensor,
    head: tl.tensor, values: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Load the oldest records' keys, updates and decays, and the decay of the record after each.

    They come newest first, because decays must be multiplied from that end: a ratio of running
    products can be 0 / 0. Other lanes are masked, as they may hold another request's NaN.
    """
    updates_ptr, keys_ptr, decays_ptr = record_ptrs
    age = tl.arange(0, _LANES)
    is_pending, record = age < count, record_index(ring, count - 1 - age, head, HV, T)
    key_record = record_index(ring, count - 1 - age, head // (HV // H), H, T)
    key_ptrs = keys_ptr + key_record[:, None] * K + tl.arange(0, K)[None, :]
    keys = tl.load(key_ptrs, mask=is_pending[:, None], other=0.0)
    update_ptrs = updates_ptr + record[:, None] * V + values[None, :]
    is_update = is_pending[:, None] & in_head(values[None, :], V)
    updates = tl.load(update_ptrs, mask=is_update, other=0.0)
    decay = tl.load(decays_ptr + record, mask=is_pending, other=1.0)
    newer_ptrs = decays_ptr + record_index(ring, count - age, head, HV, T)
    return keys, updates, decay, tl.load(newer_ptrs, mask=(age > 0) & (age <= count), other=1.0)


@triton.jit
def multiply_decays(records: tl.tuple) -> tuple[tl.tensor, ...]:
    """Return the keys, the updates, the decay since each record, and their total decay.

    This waits for the loads, so it comes after those of the state have begun.
    """
    keys, updates, decay, newer = records
    since, is_oldest = tl.cumprod(newer), tl.arange(0, _LANES) == _LANES - 1
    return keys, updates, since, tl.sum(tl.where(is_oldest, since * decay, 0.0))


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to tf32. With the remainder, as two tf32 terms, the result holds an fp32 number."""
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
