"""Decode attention on vLLM's dense paged cache, for up to 8 query tokens a request."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.split_kv import merge as split_merge
from vllm_overlay.common.split_kv import schedule as split_schedule
from vllm_overlay.common.split_kv.merge import LOG2_E, LOWEST
from vllm_overlay.common.split_kv.plan import Plan


@dataclass(frozen=True)
class Fp8Scales:
    """On the device; each has one value, or one for each KV head."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor


@triton.jit
def _widen(pairs: tl.tensor, HALF: tl.constexpr, ON_GPU: tl.constexpr) -> tl.tensor:
    """The even (0) or odd (1) FP8 channels of 16-bit pairs, as fp16."""
    if ON_GPU:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 sorted; .reg .b16 h<2>; prmt.b32 sorted, $1, 0, 0x3120;"
            " mov.b32 {h0, h1}, sorted; cvt.rn.f16x2.e4m3x2 $0, " + ("h1; }" if HALF else "h0; }"),
            "=r,r", [pairs], tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return (pairs >> 8 * HALF).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)


@triton.jit
def _fish_decode_kernel(
    out_ptr: tl.tensor, out_token_stride: tl.tensor, items_ptr: tl.tensor, partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor, arrivals_ptr: tl.tensor, query_ptr: tl.tensor, cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor, q_scale_ptr: tl.tensor, k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor, scale: tl.tensor, query_token_stride: tl.tensor,
    query_head_stride: tl.tensor, cache_block_stride: tl.tensor, cache_head_stride: tl.tensor,
    table_row_stride: tl.tensor,
    CACHE_SLOT_STRIDE: tl.constexpr, SCALE_STRIDES: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    D: tl.constexpr, GROUP: tl.constexpr, UNITS_A_HEAD: tl.constexpr, UNITS: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr, MERGE_APART: tl.constexpr,
    ON_GPU: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    FP8: tl.constexpr = q_scale_ptr is not None
    BLOCK_M: tl.constexpr = 8 if ROWS < 8 else ROWS
    unit = tl.program_id(0)
    kv_head = (unit // UNITS_A_HEAD).to(tl.int64)
    reading, work = split_schedule.begin_item(
        items_ptr, block_table_ptr, table_row_stride, TILE, BLOCK_SIZE, PDL
    )
    start, end, length, table_row_ptr, blocks = reading
    first_token, queries, first_item, splits = work
    # Our merge may take its seats now. A larger kernel would crowd onto the few free SMs.
    dependent_launch.release(PDL and MERGE_APART)
    if splits == 0:
        return

    place, token, head, live = split_schedule.unit_rows(
        unit, first_token, queries, GROUP, UNITS_A_HEAD, ROWS, BLOCK_M
    )
    channels = tl.arange(0, D)
    query_ptrs = query_ptr + token * query_token_stride + head * query_head_stride
    query = tl.load(
        query_ptrs[None, :] + channels[:, None], mask=live[None, :], other=0.0
    )  # [D, BLOCK_M]
    value_scale = 1.0
    if FP8:
        scale *= tl.load(q_scale_ptr + kv_head * (SCALE_STRIDES & 1))
        scale *= tl.load(k_scale_ptr + kv_head * (SCALE_STRIDES >> 1 & 1))
        value_scale = tl.load(v_scale_ptr + kv_head * (SCALE_STRIDES >> 2))
    visible = tl.minimum(end, length - queries + place + 1)

    largest = tl.full([BLOCK_M], LOWEST, tl.float32)
    sums = tl.zeros([TILE, BLOCK_M], tl.float32)  # Reduced once, after the loop.
    mixed = tl.zeros([D // 2 if FP8 else D, BLOCK_M], tl.float32)
    mixed_odd = tl.zeros_like(mixed)
    for position in tl.range(start, end, TILE, num_stages=STAGES):
        token_ptrs = (
            cache_ptr + kv_head * cache_head_stride + blocks.to(tl.int64) * cache_block_stride
        )
        token_ptrs += split_schedule.slots_in_block(position, TILE, BLOCK_SIZE) * CACHE_SLOT_STRIDE
        # Read a turn ahead, so that the table costs no stage of the pipeline.
        blocks = split_schedule.load_blocks(table_row_ptr, position + TILE, end, TILE, BLOCK_SIZE)
        filled = position + tl.arange(0, TILE) < end
        keys = tl.load(token_ptrs[:, None] + channels[None, :], mask=filled[:, None], other=0.0)
        if FP8:
            # The hardware transposes only 16-bit elements, so V is read two channels at a time.
            pair_ptrs = (token_ptrs + D).to(tl.pointer_type(tl.int16))
            values = tl.load(
                pair_ptrs[None, :] + tl.arange(0, D // 2)[:, None], mask=filled[None, :], other=0
            )
        else:
            values = tl.load(
                token_ptrs[None, :] + D + channels[:, None], mask=filled[None, :], other=0.0
            )

        scores = tl.dot(keys, query) * scale
        weights, fade, largest = split_merge.softmax_step(scores, position, visible, largest)
        sums = sums * fade + weights
        if FP8:
            mixed = tl.dot(_widen(values, 0, ON_GPU), weights.to(tl.float16), mixed * fade)
            mixed_odd = tl.dot(_widen(values, 1, ON_GPU), weights.to(tl.float16), mixed_odd * fade)
        else:
            mixed = tl.dot(values, weights.to(values.dtype), mixed * fade)
    dependent_launch.release(PDL and not MERGE_APART)

    total = tl.maximum(tl.sum(sums, axis=0), 1e-30)
    norm = (value_scale / total)[None, :]
    output = tl.trans(mixed * norm)
    if FP8:
        output = tl.interleave(output, tl.trans(mixed_odd * norm))
    split_merge.finish(
        output, largest + tl.log2(total), out_ptr, out_token_stride, partials_ptr, log_sums_ptr,
        arrivals_ptr, first_token, queries, first_item, splits, GROUP, UNITS_A_HEAD, UNITS, ROWS,
        MERGE_APART,
    )  # fmt: skip


def attend(
    query: torch.Tensor,  # [tokens, heads, D], in the cache's dtype
    cache: torch.Tensor,  # [blocks, KV heads, block size, 2 D], K then V; any layout
    block_table: torch.Tensor,  # [rows, blocks]
    plan: Plan,
    scale: float,
    out: torch.Tensor,  # [tokens, heads, D]
    fp8_scales: Fp8Scales | None = None,
) -> None:
    """Causal attention. A query token of a row of length 0 gets zeros."""
    assert query.dtype == cache.dtype and (cache.itemsize == 1) == (fp8_scales is not None)
    assert query.stride(2) == cache.stride(3) == 1
    q_scale, k_scale, v_scale = scales = vars(fp8_scales).values() if fp8_scales else [None] * 3
    per_head = sum((s.numel() > 1) << bit for bit, s in enumerate(scales) if s is not None)
    plan.launch(
        _fish_decode_kernel, out, query_ptr=query, cache_ptr=cache, block_table_ptr=block_table,
        q_scale_ptr=q_scale, k_scale_ptr=k_scale, v_scale_ptr=v_scale, scale=scale * LOG2_E,
        query_token_stride=query.stride(0), query_head_stride=query.stride(1),
        cache_block_stride=cache.stride(0), cache_head_stride=cache.stride(1),
        table_row_stride=block_table.stride(0), CACHE_SLOT_STRIDE=cache.stride(2),
        SCALE_STRIDES=per_head, BLOCK_SIZE=cache.shape[2],
    )  # fmt: skip
