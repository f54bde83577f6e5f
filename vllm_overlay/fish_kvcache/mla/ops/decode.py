"""MLA decode over a paged cache: the attention kernel that suits the GPU, then the merge."""

import math

import torch

from vllm_overlay.common import dependent_launch, gpu
from vllm_overlay.fish_kvcache.mla.ops import hopper, portable
from vllm_overlay.fish_kvcache.mla.ops.launch import launch
from vllm_overlay.fish_kvcache.mla.ops.merge import merge_splits
from vllm_overlay.fish_kvcache.mla.ops.schedule import Plan
from vllm_overlay.fish_kvcache.mla.ops.work_items import TILE

BLOCK_SIZE_MULTIPLE = TILE.value  # No key tile spans two blocks.
LATENT_SIZES, ROPE_SIZE = (256, 512), 64


def attend(
    q_latent: torch.Tensor, q_rope: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor,
    plan: Plan, scale: float, out_dtype: torch.dtype,
    fp8_scales: tuple[torch.Tensor, torch.Tensor] | None = None, warm_up: bool = False,
) -> torch.Tensor:  # fmt: skip
    """softmax(scale * [q_latent, q_rope] @ cache.T) @ cache[..., :latent], causal.

    The queries are [tokens, heads, size], and of the type of the cache, which is [blocks, block
    size, latent + rope]. `fp8_scales` are theirs and the cache's. `warm_up` also compiles what
    other sizes of batch need.
    """
    (tokens, heads, latent), (_, block_size, size) = q_latent.shape, cache.shape
    schedule, pdl = plan.schedule, dependent_launch.is_available()
    strides = q_latent.stride(), q_rope.stride(), cache.stride()
    assert (tokens, heads) == (
        plan.num_tokens,
        plan.heads,
    ) and block_size % BLOCK_SIZE_MULTIPLE == 0
    assert q_latent.dtype == cache.dtype and (cache.itemsize == 1) == (fp8_scales is not None)
    assert all(each[2] == 1 and (each[0] | each[1]) % 16 == 0 for each in strides)
    assert (q_latent.data_ptr() | q_rope.data_ptr() | cache.data_ptr()) % 16 == 0
    # The splits lie behind the output, so one index finds any row.
    out = cache.new_empty((plan.out_rows, latent), dtype=out_dtype)
    lse = cache.new_empty(plan.out_rows, dtype=torch.float32)
    constants = heads, latent, size - latent, block_size, pdl
    is_hopper = gpu.capability() == 90
    module = hopper if is_hopper else portable
    arguments = (
        *(hopper.describe(cache, latent) if is_hopper else (cache, *strides[2][:2])),
        q_latent, *strides[0][:2], q_rope, *strides[1][:2], block_table, block_table.stride(0),
        schedule.items, schedule.grouped_tokens, tokens, out, lse, scale * math.log2(math.e),
        *(fp8_scales or (None, None)), *constants,
    )  # fmt: skip
    variant = cache.dtype, out_dtype, cache.device, constants
    grid = plan.programs, 1, 1
    launch(module.attention_kernel, grid, arguments, variant, launch_pdl=pdl, **module.LAUNCH)
    merge_splits(out, lse, plan, tokens * heads)
    if warm_up:
        merge_splits(out, lse, plan, 0)
    return out[: tokens * heads].view(tokens, heads, latent)
