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

_LOG2_E = tl.constexpr(LOG2_E)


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
def _capped(scores: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    """cap * tanh(scores / cap), for scores and a cap in base 2."""
    if SOFT_CAP > 0:
        scores = SOFT_CAP - 2 * SOFT_CAP / (1 + tl.exp2(scores * (2 * _LOG2_E / SOFT_CAP)))
    return scores


@triton.jit
def _read_prefix(
    query: tl.tensor, head_ptr: tl.tensor, table_row_ptr: tl.tensor, start: tl.tensor,
    end: tl.tensor, scale: tl.tensor, cache_block_stride: tl.tensor,
    CACHE_SLOT_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, SOFT_CAP: tl.constexpr,
    TILE: tl.constexpr, STAGES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A team's output [query rows, D] on whole tiles that all its queries see, and its log sums.

    With so many query rows, scores lie as [query rows, tokens], and the softmax stays in a warp.
    """
    D: tl.constexpr = query.shape[1]
    channels = tl.arange(0, D)
    blocks = split_schedule.load_blocks(table_row_ptr, start, end, TILE, BLOCK_SIZE)
    largest = tl.full([query.shape[0]], LOWEST, tl.float32)
    total, mixed = tl.zeros_like(largest), tl.zeros(query.shape, tl.float32)
    for position in tl.range(start, end, TILE, num_stages=STAGES):
        token_ptrs = head_ptr + blocks.to(tl.int64) * cache_block_stride
        token_ptrs += split_schedule.slots_in_block(position, TILE, BLOCK_SIZE) * CACHE_SLOT_STRIDE
        blocks = split_schedule.load_blocks(table_row_ptr, position + TILE, end, TILE, BLOCK_SIZE)
        keys = tl.load(token_ptrs[None, :] + channels[:, None])
        values = tl.load(token_ptrs[:, None] + D + channels[None, :])
        if values.dtype.is_fp8():
            values = values.to(tl.float16)

        scores = _capped(tl.dot(query, keys.to(query.dtype)) * scale, SOFT_CAP)
        new_largest = tl.maximum(largest, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        total, largest = total * fade + tl.sum(weights, axis=1), new_largest
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])
    return mixed * (1 / total)[:, None], largest + tl.log2(total)


@triton.jit
def _fish_decode_kernel(
    out_ptr: tl.tensor, out_token_stride: tl.tensor, items_ptr: tl.tensor, partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor, arrivals_ptr: tl.tensor, query_ptr: tl.tensor, cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor, q_scale_ptr: tl.tensor, k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor, sinks_ptr: tl.tensor, scale: tl.tensor, query_token_stride: tl.tensor,
    query_head_stride: tl.tensor, cache_block_stride: tl.tensor, cache_head_stride: tl.tensor,
    table_row_stride: tl.tensor,
    CACHE_SLOT_STRIDE: tl.constexpr, SCALE_STRIDES: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr,
    UNITS_A_HEAD: tl.constexpr, UNITS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    STAGES: tl.constexpr, MERGE_APART: tl.constexpr, ON_GPU: tl.constexpr, PDL: tl.constexpr,
    members_ptr: tl.tensor | None = None, slots_ptr: tl.tensor | None = None,
    MEMBER_ROWS: tl.constexpr = 0, TEAM_ROWS: tl.constexpr = 0, TEAM_TILE: tl.constexpr = 0,
    TEAM_STAGES: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Teams and rows share one launch, so that a batch without teams pays for no second one."""
    FP8: tl.constexpr = k_scale_ptr is not None
    BLOCK_M: tl.constexpr = 8 if ROWS < 8 else ROWS
    unit = tl.program_id(0)
    kv_head = (unit // UNITS_A_HEAD).to(tl.int64)
    if TEAM_ROWS:  # Read now, while the kernel before still runs.
        slot, shared_parts = split_schedule.load_slot(slots_ptr)
    else:
        slot, shared_parts = None, None
    reading, work = split_schedule.begin_item(
        items_ptr, block_table_ptr, table_row_stride, TILE, BLOCK_SIZE, PDL
    )
    start, end, length, table_row_ptr, blocks = reading
    first_token, queries, first_slot, parts = work
    # Our merge may take its seats now. A larger kernel would crowd onto the few free SMs.
    dependent_launch.release(PDL and MERGE_APART)
    if parts == 0:
        return

    head_ptr, channels = cache_ptr + kv_head * cache_head_stride, tl.arange(0, D)
    value_scale = 1.0
    if FP8:
        if query_ptr.dtype.element_ty.is_fp8():
            scale *= tl.load(q_scale_ptr + kv_head * (SCALE_STRIDES & 1))
        scale *= tl.load(k_scale_ptr + kv_head * (SCALE_STRIDES >> 1 & 1))
        value_scale = tl.load(v_scale_ptr + kv_head * (SCALE_STRIDES >> 2))

    if TEAM_ROWS:  # noqa: SIM102 (the first test is decided at compile time)
        if parts < 0:
            first_member, members, part, _ = work
            row, tokens, heads, first_slots, exist = split_schedule.team_rows(
                members_ptr, first_member, members, GROUP, MEMBER_ROWS, TEAM_ROWS
            )
            row_ptrs = query_ptr + tokens * query_token_stride + heads * query_head_stride
            team = tl.load(row_ptrs[:, None] + channels[None, :], mask=exist[:, None], other=0.0)
            outputs, log_sums = _read_prefix(
                team, head_ptr, table_row_ptr, start, end, scale, cache_block_stride,
                CACHE_SLOT_STRIDE, BLOCK_SIZE, SOFT_CAP, TEAM_TILE, TEAM_STAGES,
            )  # fmt: skip
            split_merge.finish_team(
                outputs * value_scale, log_sums, partials_ptr, log_sums_ptr, arrivals_ptr, row,
                first_slots, exist, part, UNITS, ROWS, MERGE_APART,
            )  # fmt: skip
            return

    place, token, head, live = split_schedule.unit_rows(
        unit, first_token, queries, GROUP, UNITS_A_HEAD, ROWS, BLOCK_M
    )
    query_ptrs = query_ptr + token * query_token_stride + head * query_head_stride
    query = tl.load(query_ptrs[None, :] + channels[:, None], mask=live[None, :], other=0.0)
    visible = tl.minimum(end, length - queries + place + 1)
    window_start = length - queries + 1 - WINDOW  # The first query's.

    largest = tl.full([BLOCK_M], LOWEST, tl.float32)
    if sinks_ptr is not None:
        # A sink counts once for a row: in its last item.
        sink = tl.load(sinks_ptr + head, mask=live & (end == length), other=float("-inf"))
        sink = sink.to(tl.float32) * _LOG2_E
        largest = tl.maximum(largest, sink)
    sums = tl.zeros([TILE, BLOCK_M], tl.float32)  # Reduced once, after the loop.
    mixed = tl.zeros([D // 2 if FP8 else D, BLOCK_M], tl.float32)
    mixed_odd = tl.zeros_like(mixed)
    for position in tl.range(start, end, TILE, num_stages=STAGES):
        token_ptrs = head_ptr + blocks.to(tl.int64) * cache_block_stride
        token_ptrs += split_schedule.slots_in_block(position, TILE, BLOCK_SIZE) * CACHE_SLOT_STRIDE
        # Read a turn ahead, so that the table costs no stage of the pipeline.
        blocks = split_schedule.load_blocks(table_row_ptr, position + TILE, end, TILE, BLOCK_SIZE)
        positions = position + tl.arange(0, TILE)
        filled = positions < end
        if WINDOW:
            filled &= positions >= window_start  # Blocks before it are freed, and may hold NaN.
        keys = tl.load(token_ptrs[:, None] + channels[None, :], mask=filled[:, None], other=0.0)
        if FP8:
            # The hardware transposes only 16-bit elements, so V is read two channels at a time.
            pair_ptrs = (token_ptrs + D).to(tl.pointer_type(tl.int16))[None, :]
            pairs = tl.arange(0, D // 2)[:, None]
            values = tl.load(pair_ptrs + pairs, mask=filled[None, :], other=0)
        else:
            value_ptrs = token_ptrs[None, :] + D + channels[:, None]
            values = tl.load(value_ptrs, mask=filled[None, :], other=0.0)

        scores = _capped(tl.dot(keys.to(query.dtype), query) * scale, SOFT_CAP)
        if WINDOW:
            in_window = positions[:, None] >= window_start + place[None, :]
            scores = tl.where(in_window, scores, float("-inf"))
        weights, fade, largest = split_merge.softmax_step(scores, position, visible, largest)
        sums = sums * fade + weights
        if FP8:
            mixed = tl.dot(_widen(values, 0, ON_GPU), weights.to(tl.float16), mixed * fade)
            mixed_odd = tl.dot(_widen(values, 1, ON_GPU), weights.to(tl.float16), mixed_odd * fade)
        else:
            mixed = tl.dot(values, weights.to(values.dtype), mixed * fade)
    dependent_launch.release(PDL and not MERGE_APART)

    total = tl.sum(sums, axis=0)
    if sinks_ptr is not None:
        total += tl.exp2(sink - largest)
    total = tl.maximum(total, 1e-30)
    norm = (value_scale / total)[None, :]
    output = tl.trans(mixed * norm)
    if FP8:
        output = tl.interleave(output, tl.trans(mixed_odd * norm))
    split_merge.finish(
        output, largest + tl.log2(total), out_ptr, out_token_stride, partials_ptr, log_sums_ptr,
        arrivals_ptr, first_token, queries, first_slot, parts, GROUP, UNITS_A_HEAD, UNITS, ROWS,
        MERGE_APART, slot, shared_parts,
    )  # fmt: skip


def attend(
    query: torch.Tensor,  # [tokens, heads, D], in the cache's dtype or in 16 bits
    cache: torch.Tensor,  # [blocks, KV heads, block size, 2 D], K then V; any layout
    block_table: torch.Tensor,  # [rows, blocks]
    plan: Plan,
    scale: float,
    out: torch.Tensor,  # [tokens, heads, D]
    fp8_scales: Fp8Scales | None = None,  # The query's counts only if the query is FP8.
    *,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,  # [heads]
) -> None:
    """Causal attention within the plan's window. A query token of a row of length 0 gets zeros."""
    assert (cache.itemsize == 1) == (fp8_scales is not None)
    assert query.dtype == cache.dtype or query.itemsize > cache.itemsize
    assert query.stride(2) == cache.stride(3) == 1
    assert not (sharing := plan.tuning.rule.sharing) or sharing.block_size == cache.shape[2]
    q_scale, k_scale, v_scale = scales = vars(fp8_scales).values() if fp8_scales else [None] * 3
    per_head = sum((s.numel() > 1) << bit for bit, s in enumerate(scales) if s is not None)
    plan.launch(
        _fish_decode_kernel, out, query_ptr=query, cache_ptr=cache, block_table_ptr=block_table,
        q_scale_ptr=q_scale, k_scale_ptr=k_scale, v_scale_ptr=v_scale, sinks_ptr=sinks,
        scale=scale * LOG2_E, query_token_stride=query.stride(0), query_head_stride=query.stride(1),
        cache_block_stride=cache.stride(0), cache_head_stride=cache.stride(1),
        table_row_stride=block_table.stride(0), CACHE_SLOT_STRIDE=cache.stride(2),
        SCALE_STRIDES=per_head, BLOCK_SIZE=cache.shape[2], WINDOW=plan.geometry.window,
        SOFT_CAP=soft_cap * LOG2_E,
    )  # fmt: skip
