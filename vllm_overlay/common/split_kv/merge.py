"""Split-KV decode attention, second half: the softmax within an item, and across items.

Scores lie as [tokens, query rows] in base 2. Tensor cores then pad the few query rows to 8, not 16.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.split_kv.schedule import Geometry, load_span, unit_rows

LOG2_E = 1.4426950408889634
# Stands for minus infinity where two of them would be subtracted.
LOWEST = tl.constexpr(-1e30)
# What a team's program adds to a row's arrivals. The row's own programs add 1.
_TEAM_ARRIVAL = tl.constexpr(2**16)


@dataclass(frozen=True)
class Scratch:
    """Results of items, which layers use in turn. Its size is independent of sequence lengths."""

    partials: torch.Tensor  # [items, units, rows, head size], each normalised
    log_sums: torch.Tensor  # [items, units, rows]
    arrivals: torch.Tensor  # [items * units]

    @classmethod
    def allocate(cls, geometry: Geometry, items: int, device: torch.device | None) -> Self:
        shape = (items, geometry.units, geometry.unit_rows)
        return cls(
            torch.empty(*shape, geometry.head_size, dtype=torch.float32, device=device),
            torch.empty(shape, dtype=torch.float32, device=device),
            torch.empty(items * geometry.units, dtype=torch.int32, device=device),
        )


@triton.jit
def softmax_step(
    scores: tl.tensor, position: tl.tensor, visible: tl.tensor, largest: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A tile's weights, the factor that fades earlier sums, and the new maximum of each row."""
    tokens = position + tl.arange(0, scores.shape[0])
    scores = tl.where(tokens[:, None] < visible[None, :], scores, float("-inf"))
    new_largest = tl.maximum(largest, tl.max(scores, axis=0))
    fade = tl.exp2(largest - new_largest)[None, :]
    return tl.exp2(scores - new_largest[None, :]), fade, new_largest


@triton.jit
def finish(
    output: tl.tensor, log_sum: tl.tensor, out_ptr: tl.tensor, out_token_stride: tl.tensor,
    partials_ptr: tl.tensor, log_sums_ptr: tl.tensor, arrivals_ptr: tl.tensor,
    first_token: tl.tensor, queries: tl.tensor, first_slot: tl.tensor, parts: tl.tensor,
    GROUP: tl.constexpr, UNITS_A_HEAD: tl.constexpr, UNITS: tl.constexpr, ROWS: tl.constexpr,
    MERGE_APART: tl.constexpr, slot: tl.tensor | None = None, shared_parts: tl.tensor | None = None,
    MERGED_AT_ONCE: tl.constexpr = 4096,
) -> None:  # fmt: skip
    """Deliver a program's normalised output [query rows, D]. The grid is (units, items).

    In a schedule with teams, `slot` and `shared_parts` come from `schedule.load_slot`.
    """
    D: tl.constexpr = output.shape[1]
    unit, channels = tl.program_id(0), tl.arange(0, D)[None, :]
    _, token, head, live = unit_rows(
        unit, first_token, queries, GROUP, UNITS_A_HEAD, ROWS, output.shape[0]
    )
    if parts == 1:
        out_ptrs = (out_ptr + token * out_token_stride + head * D)[:, None] + channels
        tl.store(out_ptrs, output, mask=live[:, None])
    else:
        own_slot = tl.program_id(1) if slot is None else slot
        place = (own_slot * UNITS + unit) * ROWS + tl.arange(0, output.shape[0])
        _store_part(output, log_sum, partials_ptr, log_sums_ptr, place, live)
        if not MERGE_APART:  # noqa: SIM102 (the first test is decided at compile time)
            if _is_last(arrivals_ptr + first_slot * UNITS + unit, parts, shared_parts):
                _places, tokens, heads, exist = unit_rows(
                    unit, first_token, queries, GROUP, UNITS_A_HEAD, ROWS, ROWS
                )
                places = (first_slot * UNITS + unit) * ROWS + tl.arange(0, ROWS)
                merged = _merge_rows(
                    partials_ptr, log_sums_ptr, places, exist, parts, UNITS * ROWS, D,
                    MERGED_AT_ONCE,
                )  # fmt: skip
                row_ptrs = out_ptr + tokens * out_token_stride + heads * D
                tl.store(row_ptrs[:, None] + channels, merged, mask=exist[:, None])


@triton.jit
def finish_team(
    output: tl.tensor, log_sum: tl.tensor, partials_ptr: tl.tensor, log_sums_ptr: tl.tensor,
    arrivals_ptr: tl.tensor, row: tl.tensor, first_slot: tl.tensor, live: tl.tensor,
    part: tl.tensor,
    UNITS: tl.constexpr, ROWS: tl.constexpr, MERGE_APART: tl.constexpr,
) -> None:  # fmt: skip
    """Give each member its share of a team's normalised output. See `schedule.team_rows`."""
    first_unit = first_slot * UNITS + tl.program_id(0)
    place = (first_unit + part * UNITS) * ROWS + row
    _store_part(output, log_sum, partials_ptr, log_sums_ptr, place, live)
    if not MERGE_APART:
        tl.debug_barrier()  # Every thread's stores precede the release.
        tl.atomic_add(
            arrivals_ptr + first_unit, _TEAM_ARRIVAL, mask=live & (row == 0), sem="release"
        )


@triton.jit
def _store_part(
    output: tl.tensor, log_sum: tl.tensor, partials_ptr: tl.tensor, log_sums_ptr: tl.tensor,
    place: tl.tensor, live: tl.tensor,
) -> None:  # fmt: skip
    D: tl.constexpr = output.shape[1]
    partial_ptrs = partials_ptr + place[:, None] * D + tl.arange(0, D)[None, :]
    tl.store(partial_ptrs, output, mask=live[:, None])
    tl.store(log_sums_ptr + place, log_sum, mask=live)


@triton.jit
def _is_last(
    arrivals_ptr: tl.tensor, parts: tl.tensor, shared_parts: tl.tensor | None
) -> tl.tensor:
    """Whether this program merges the row. If so, all parts have arrived when it returns."""
    tl.debug_barrier()  # Every thread's stores precede the release.
    arrivals = tl.atomic_add(arrivals_ptr, 1, sem="acq_rel")
    if shared_parts is None:
        is_last = arrivals == parts - 1
    else:
        # A team that merged all its members would take too long, so each waits for it. The GPU
        # starts programs in the grid's order, and teams come first and wait for no one.
        is_last = arrivals % _TEAM_ARRIVAL == parts - shared_parts - 1
        while is_last & (arrivals < shared_parts * _TEAM_ARRIVAL):
            arrivals = tl.atomic_add(arrivals_ptr, 0, sem="acquire")
    tl.store(arrivals_ptr, 0, mask=is_last)
    return is_last


@triton.jit
def _merge_rows(
    partials_ptr: tl.tensor, log_sums_ptr: tl.tensor, places: tl.tensor, live: tl.tensor,
    parts: tl.tensor,
    PLACES: tl.constexpr, D: tl.constexpr, ELEMENTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The outputs [rows, D] for these places of a first slot. A slot has PLACES of them.

    Each part is a tensor of its own, so that in any layout no sum crosses threads.
    """
    BLOCK_S: tl.constexpr = (ELEMENTS + places.shape[0] * D - 1) // (places.shape[0] * D)
    largest = tl.full([places.shape[0], 1], LOWEST, tl.float32)
    total = tl.zeros([places.shape[0], 1], tl.float32)
    output = tl.zeros([places.shape[0], D], tl.float32)
    for start in range(0, parts, BLOCK_S):
        # Triton would take an annotation for a constant's.
        partials = ()  # type: tuple[tl.tensor, ...]
        log_sums = partials
        new_largest = largest
        for i in tl.static_range(BLOCK_S):
            place = places[:, None] + (start + i) * PLACES
            exists = live[:, None] & (start + i < parts)
            # Other programs wrote these, so they must not come from this SM's cache.
            partial_ptrs = partials_ptr + place * D + tl.arange(0, D)[None, :]
            partials += (tl.load(partial_ptrs, exists, 0.0, cache_modifier=".cg"),)
            log_sum = tl.load(log_sums_ptr + place, exists, float("-inf"), cache_modifier=".cg")
            log_sums += (log_sum,)
            new_largest = tl.maximum(new_largest, log_sum)
        fade, largest = tl.exp2(largest - new_largest), new_largest
        output, total = output * fade, total * fade
        for i in tl.static_range(BLOCK_S):
            weight = tl.exp2(log_sums[i] - largest)
            output, total = output + weight * partials[i], total + weight
    return output / tl.maximum(total, 1e-30)


@triton.jit
def _merge_kernel(
    out_ptr: tl.tensor, out_token_stride: tl.tensor, spans_ptr: tl.tensor, partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    D: tl.constexpr, GROUP: tl.constexpr, UNITS_A_HEAD: tl.constexpr, UNITS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_S: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head, place = tl.program_id(0), tl.program_id(1)
    first_token, queries, first_item, splits = load_span(spans_ptr + tl.program_id(2) * 4)
    dependent_launch.wait_with(first_token + queries + first_item + splits, PDL)
    dependent_launch.release(PDL)
    if (splits < 2) | (place >= queries):
        return

    first_unit = first_item * UNITS + head // GROUP * UNITS_A_HEAD
    first_slot, channels = first_unit * ROWS + place * GROUP + head % GROUP, tl.arange(0, D)
    largest, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    output = tl.zeros([D], tl.float32)
    for start in range(0, splits, BLOCK_S):
        split = start + tl.arange(0, BLOCK_S)[:, None]
        slot, exists = first_slot + split * (UNITS * ROWS), split < splits
        log_sum = tl.load(log_sums_ptr + slot, mask=exists, other=float("-inf"))
        partial = tl.load(partials_ptr + slot * D + channels[None, :], mask=exists, other=0.0)
        new_largest = tl.maximum(largest, tl.max(log_sum))
        weight, fade = tl.exp2(log_sum - new_largest), tl.exp2(largest - new_largest)
        output = output * fade + tl.sum(weight * partial, axis=0)
        total, largest = total * fade + tl.sum(weight), new_largest
    out_ptrs = out_ptr + (first_token + place) * out_token_stride + head * D
    tl.store(out_ptrs + channels, output / tl.maximum(total, 1e-30))


def merge_apart(
    out: torch.Tensor, spans: torch.Tensor, rows: int, scratch: Scratch, geometry: Geometry
) -> None:
    """Merge the split sequences, with a program for each head of each query token."""
    pdl = dependent_launch.is_available()
    # A thread holds four channels of every item, so the sum never crosses threads.
    _merge_kernel[geometry.heads, geometry.queries, rows](
        out_ptr=out, out_token_stride=out.stride(0), spans_ptr=spans,
        partials_ptr=scratch.partials, log_sums_ptr=scratch.log_sums, BLOCK_S=16, PDL=pdl,
        launch_pdl=pdl, num_warps=max(1, geometry.head_size // 128), **geometry.constants,
    )  # fmt: skip
