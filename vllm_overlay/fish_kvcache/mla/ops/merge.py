"""Merges each query row's splits by their log-sum-exp, in place."""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.fish_kvcache.mla.ops.launch import launch
from vllm_overlay.fish_kvcache.mla.ops.schedule import Plan, load_splits
from vllm_overlay.fish_kvcache.mla.ops.work_items import BLOCK_Q

# The most query rows of a batch; then the rows, splits and channels that a program reads at once,
# and its warps. The fewer the rows, the more splits each has. A sum across warps is slow.
SHAPES = ((256, 1, 16, 128, 1), (2048, 1, 8, 256, 1), (2**31, 4, 2, 512, 4))


@triton.jit(do_not_specialize=["num_rows"])
def _merge_kernel(
    out_ptr: tl.tensor, lse_ptr: tl.tensor, splits_ptr: tl.tensor, num_rows: tl.tensor,
    LATENT: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None], num_rows - 1)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    # The attention kernel lets this one start only once the schedule is complete.
    splits = load_splits(splits_ptr, row)
    own = splits.counts & 0xFFFF
    changes = splits.counts != 1  # Padding becomes 0.
    count = tl.where(changes, own + (splits.counts >> 16), 0)
    most = tl.max(count)
    dependent_launch.wait_with(most, PDL)

    # Each of the SPLITS lanes keeps sums of its own, so that threads meet only at the end.
    peak = tl.full([ROWS, SPLITS, 1], -1e30, tl.float32)
    total, merged = tl.zeros_like(peak), tl.zeros([ROWS, SPLITS, CHANNELS], tl.float32)
    for start in range(0, most, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :, None]
        source = tl.where(
            split < own, splits.own_spare_row, splits.prefix_spare_row - own * BLOCK_Q
        )
        source = tl.where(split == own, splits.prefix_row, source + split * BLOCK_Q)
        source = tl.where(split == 0, row, source)
        lse = tl.load(lse_ptr + source, split < count, float("-inf"))
        part = tl.load(out_ptr + source.to(tl.int64) * LATENT + channel, split < count, 0.0)
        new_peak = tl.maximum(peak, lse)
        weight, decay = tl.exp2(lse - new_peak), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + weight
        merged = merged * decay + weight * part.to(tl.float32)
    share = tl.exp2(peak - tl.max(peak, axis=1, keep_dims=True))
    share /= tl.maximum(tl.sum(total * share, axis=1, keep_dims=True), 1e-30)
    merged = tl.sum(merged * share, axis=1, keep_dims=True)
    # Of the lanes that stand for the last row, only the first writes it.
    changes &= tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None] < num_rows
    tl.store(out_ptr + row.to(tl.int64) * LATENT + channel, merged, mask=changes)


def merge_splits(out: torch.Tensor, lse: torch.Tensor, plan: Plan, num_rows: int) -> None:
    """`lse` is in base 2. With no rows, this compiles the kernel for every size of batch."""
    latent, pdl = out.shape[1], dependent_launch.is_available()
    fitting = [shape for shape in SHAPES if num_rows <= shape[0]]
    for _, rows, splits, channels, warps in fitting[:1] if num_rows else fitting:
        constants = latent, rows, splits, min(channels, latent), pdl
        grid = -(-num_rows // rows), latent // constants[3], 1
        arguments = out, lse, plan.schedule.splits, num_rows, *constants
        variant = out.dtype, out.device, constants, warps
        launch(_merge_kernel, grid, arguments, variant, launch_pdl=pdl, num_warps=warps)
