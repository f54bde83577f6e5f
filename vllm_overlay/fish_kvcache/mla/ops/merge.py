"""Merges each query row's splits by their log-sum-exp, in place."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.fish_kvcache.mla.ops.schedule import SETUP, Plan, Segment, load_segment
from vllm_overlay.fish_kvcache.mla.ops.work_items import BLOCK_Q

# The most query rows of a batch, and the rows and splits that a program then reads at once.
# The fewer the rows, the more splits each has.
SHAPES = ((256, 1, 32), (2048, 1, 16), (2**31, 4, 2))


class _Splits(NamedTuple):
    count: tl.tensor
    first_row: tl.tensor
    spare_row: tl.tensor  # Split n > 0 lies n q tiles after it.


@triton.jit
def _find_splits(
    segment: Segment, row: tl.tensor, chunk: tl.tensor, first_spare_row: tl.tensor,
    HEADS: tl.constexpr,
) -> _Splits:  # fmt: skip
    row += segment.token_offset * HEADS
    place = row - segment.first_row
    start = segment.start + place // BLOCK_Q * (SETUP + segment.tiles) + SETUP
    program = start // chunk
    count = tl.where(segment.tiles > 0, (start + segment.tiles - 1) // chunk - program + 1, 0)
    return _Splits(count, row, first_spare_row + program * BLOCK_Q + place % BLOCK_Q)


@triton.jit
def _row_of(splits: _Splits, split: tl.tensor) -> tl.tensor:
    return tl.where(split == 0, splits.first_row, splits.spare_row + split * BLOCK_Q)


@triton.jit(do_not_specialize=["num_rows", "first_spare_row"])
def _merge_kernel(
    out_ptr: tl.tensor, lse_ptr: tl.tensor, segments_ptr: tl.tensor, chunk_ptr: tl.tensor,
    token_reqs_ptr: tl.tensor, num_rows: tl.tensor, first_spare_row: tl.tensor,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROWS: tl.constexpr,
    SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    channel = tl.arange(0, LATENT)[None, None, :]
    # The attention kernel lets this one start only once the schedule is complete.
    req, chunk = tl.load(token_reqs_ptr + row // HEADS, row < num_rows, -1), tl.load(chunk_ptr)
    index = 2 * tl.maximum(req, 0)
    own, prefix = load_segment(segments_ptr, index), load_segment(segments_ptr, index + 1)
    own = _find_splits(own, row, chunk, first_spare_row, HEADS)
    prefix = _find_splits(prefix, row, chunk, first_spare_row, HEADS)
    count = tl.where(req >= 0, own.count + prefix.count, 0)
    changes = (row < num_rows) & (count != 1)  # Padding becomes 0.
    count = tl.where(changes, count, 0)
    most = tl.max(count)
    dependent_launch.wait_with(most, PDL)

    peak = tl.full([ROWS, 1, 1], -1e30, tl.float32)
    total, merged = tl.zeros_like(peak), tl.zeros([ROWS, 1, LATENT], tl.float32)
    for start in range(0, most, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :, None]
        source = tl.where(
            split < own.count, _row_of(own, split), _row_of(prefix, split - own.count)
        )
        lse = tl.load(lse_ptr + source, split < count, float("-inf"))
        part = tl.load(out_ptr + source.to(tl.int64) * LATENT + channel, split < count, 0.0)
        new_peak = tl.maximum(peak, tl.max(lse, axis=1, keep_dims=True))
        weight, decay = tl.exp2(lse - new_peak), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weight, axis=1, keep_dims=True)
        merged = merged * decay + tl.sum(weight * part.to(tl.float32), axis=1, keep_dims=True)
    merged /= tl.maximum(total, 1e-30)
    tl.store(out_ptr + row.to(tl.int64) * LATENT + channel, merged, mask=changes)


def merge_splits(out: torch.Tensor, lse: torch.Tensor, plan: Plan, num_rows: int) -> None:
    """`lse` is in base 2. With no rows, this compiles the kernel for every size of batch."""
    schedule, pdl = plan.schedule, dependent_launch.is_available()
    fitting = [shape for shape in SHAPES if num_rows <= shape[0]]
    for _, rows, splits in fitting[:1] if num_rows else fitting:
        _merge_kernel[(triton.cdiv(num_rows, rows),)](
            out, lse, schedule.segments, schedule.chunk, schedule.token_reqs, num_rows,
            plan.first_spare_row, HEADS=plan.heads, LATENT=out.shape[1],
            ROWS=rows, SPLITS=splits, PDL=pdl, launch_pdl=pdl,
            num_warps=4 if splits > 16 else 2,
        )  # fmt: skip
