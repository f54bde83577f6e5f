"""Decode attention on vLLM's dense paged cache, for up to 16 query tokens a request."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.attention.ops import frame, merge, variants
from vllm_overlay.common.attention.ops.geometry import QTiling, padded, within
from vllm_overlay.common.attention.ops.paging import load_blocks, slots_in_block
from vllm_overlay.common.attention.ops.plan import DecodePlan
from vllm_overlay.common.attention.ops.variants import LOG2_E, LOWEST
from vllm_overlay.common.attention.ops.work_items import QueryRows
from vllm_overlay.fish_kvcache.ops import scales
from vllm_overlay.fish_kvcache.ops.hopper import decode as hopper_decode
from vllm_overlay.fish_kvcache.ops.scales import Fp8Scales


class _Pages(NamedTuple):
    ptr: tl.tensor
    block_stride: tl.tensor
    head_stride: tl.tensor
    scale: tl.tensor
    q_scale_ptr: tl.tensor | None  # Only for an FP8 query.
    k_scale_ptr: tl.tensor | None
    v_scale_ptr: tl.tensor | None
    SCALE_STRIDES: tl.constexpr  # A bit for each of the three.
    SLOT_STRIDE: tl.constexpr
    BLOCK_SIZE: tl.constexpr
    D: tl.constexpr
    DV: tl.constexpr
    WINDOW: tl.constexpr
    SOFT_CAP: tl.constexpr
    TILE: tl.constexpr
    STAGES: tl.constexpr
    PREFIX_TILE: tl.constexpr
    PREFIX_STAGES: tl.constexpr
    ON_GPU: tl.constexpr


@triton.jit
def _to_fp16(pairs: tl.tensor, HALF: tl.constexpr, ON_GPU: tl.constexpr) -> tl.tensor:
    """The even (0) or odd (1) FP8 channels of 16-bit pairs."""
    if ON_GPU:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 sorted; .reg .b16 h<2>; prmt.b32 sorted, $1, 0, 0x3120;"
            " mov.b32 {h0, h1}, sorted; cvt.rn.f16x2.e4m3x2 $0, " + ("h1; }" if HALF else "h0; }"),
            "=r,r", [pairs], tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return (pairs >> 8 * HALF).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)


@triton.jit
def _load(
    ptrs: tl.tensor, channels: tl.tensor, mask: tl.tensor | None, SIZE: tl.constexpr
) -> tl.tensor:
    """Vectors of so many channels, padded with zeros."""
    if mask is not None:
        return tl.load(ptrs + channels, mask=within(mask, channels, SIZE), other=0.0)
    elif channels.numel > SIZE:
        return tl.load(ptrs + channels, mask=channels < SIZE, other=0.0)
    else:
        return tl.load(ptrs + channels)


@triton.jit
def _open_head(pages: _Pages, kv_head: tl.tensor) -> tuple[tl.tensor, ...]:
    """The head's first page, and the scales of its scores and its values."""
    head_ptr = pages.ptr + kv_head * pages.head_stride
    scale, value_scale = scales.of_scores(pages, kv_head), 1.0
    if pages.v_scale_ptr is not None:
        value_scale = scales.of_values(pages, kv_head)
    return head_ptr, scale, value_scale


@triton.jit
def _read_prefix(
    pages: _Pages, head: tl.tuple, query_ptrs: tl.tensor, rows: QueryRows, kv: frame.KVRange
) -> tuple[tl.tensor, ...]:
    """The loop for many query rows. Scores lie as [rows, tokens], for a softmax within a warp."""
    TILE: tl.constexpr = pages.PREFIX_TILE
    head_ptr, scale, value_scale = head
    channels, value_channels = tl.arange(0, padded(pages.D)), tl.arange(0, padded(pages.DV))
    query = _load(query_ptrs[:, None], channels[None, :], rows.live[:, None], pages.D)
    blocks = load_blocks(kv.table_row_ptr, kv.start, kv.end, TILE, pages.BLOCK_SIZE)
    m_i = tl.full([query.shape[0]], LOWEST, tl.float32)
    l_i, acc = tl.zeros_like(m_i), tl.zeros([query.shape[0], padded(pages.DV)], tl.float32)
    for position in tl.range(kv.start, kv.end, TILE, num_stages=pages.PREFIX_STAGES):
        token_ptrs = head_ptr + blocks.to(tl.int64) * pages.block_stride
        token_ptrs += slots_in_block(position, TILE, pages.BLOCK_SIZE) * pages.SLOT_STRIDE
        blocks = load_blocks(kv.table_row_ptr, position + TILE, kv.end, TILE, pages.BLOCK_SIZE)
        keys = _load(token_ptrs[None, :], channels[:, None], None, pages.D)
        values = _load(token_ptrs[:, None] + pages.D, value_channels[None, :], None, pages.DV)
        if values.dtype.is_fp8():
            values = values.to(tl.float16)

        scores = variants.soft_cap(tl.dot(query, keys.to(query.dtype)) * scale, pages.SOFT_CAP)
        m_new = tl.maximum(m_i, tl.max(scores, axis=1))
        weights, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
        l_i, m_i = l_i * alpha + tl.sum(weights, axis=1), m_new
        acc = tl.dot(weights.to(values.dtype), values, acc * alpha[:, None])
    output, lse = acc * (1 / l_i)[:, None], m_i + tl.log2(l_i)
    return output * value_scale, lse


@triton.jit
def _read_request(
    pages: _Pages, head: tl.tuple, query_ptrs: tl.tensor, rows: QueryRows, kv: frame.KVRange,
    query_len: tl.tensor, RELEASE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The loop for few query rows. Scores lie as [tokens, rows], which pads those to 8, not 16."""
    FP8: tl.constexpr = pages.k_scale_ptr is not None
    TILE: tl.constexpr = pages.TILE
    ON_GPU: tl.constexpr = pages.ON_GPU
    BLOCK_M: tl.constexpr = query_ptrs.shape[0]
    COLUMNS: tl.constexpr = pages.DV // 2 if FP8 else pages.DV
    head_ptr, scale, value_scale = head
    channels, blocks = tl.arange(0, padded(pages.D)), kv.blocks
    query = _load(query_ptrs[None, :], channels[:, None], rows.live[None, :], pages.D)
    visible = tl.minimum(kv.end, kv.seq_len - query_len + rows.offset + 1)
    window_start = kv.seq_len - query_len + 1 - pages.WINDOW  # The first query's.

    m_i = tl.full([BLOCK_M], LOWEST, tl.float32)
    sums = tl.zeros([TILE, BLOCK_M], tl.float32)  # Reduced once, after the loop.
    acc = tl.zeros([padded(COLUMNS), BLOCK_M], tl.float32)
    acc_odd = tl.zeros_like(acc)
    for position in tl.range(kv.start, kv.end, TILE, num_stages=pages.STAGES):
        token_ptrs = head_ptr + blocks.to(tl.int64) * pages.block_stride
        token_ptrs += slots_in_block(position, TILE, pages.BLOCK_SIZE) * pages.SLOT_STRIDE
        # Read one iteration ahead, so that the table costs no stage of the pipeline.
        blocks = load_blocks(kv.table_row_ptr, position + TILE, kv.end, TILE, pages.BLOCK_SIZE)
        positions = position + tl.arange(0, TILE)
        filled = positions < kv.end
        if pages.WINDOW:
            filled &= positions >= window_start  # Blocks before it are freed, and may hold NaN.
        keys = _load(token_ptrs[:, None], channels[None, :], filled[:, None], pages.D)
        value_ptrs = token_ptrs + pages.D
        if FP8:
            # The hardware transposes only 16-bit elements, so V is read two channels at a time.
            value_ptrs = value_ptrs.to(tl.pointer_type(tl.int16))
        columns = tl.arange(0, padded(COLUMNS))[:, None]
        values = _load(value_ptrs[None, :], columns, filled[None, :], COLUMNS)

        scores = variants.soft_cap(tl.dot(keys.to(query.dtype), query) * scale, pages.SOFT_CAP)
        if pages.WINDOW:
            scores = variants.window_mask(scores, positions, window_start + rows.offset)
        scores = tl.where(positions[:, None] < visible[None, :], scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, axis=0))
        alpha, m_i = tl.exp2(m_i - m_new)[None, :], m_new
        weights = tl.exp2(scores - m_new[None, :])
        sums = sums * alpha + weights
        if FP8:
            acc = tl.dot(_to_fp16(values, 0, ON_GPU), weights.to(tl.float16), acc * alpha)
            acc_odd = tl.dot(_to_fp16(values, 1, ON_GPU), weights.to(tl.float16), acc_odd * alpha)
        else:
            acc = tl.dot(values, weights.to(values.dtype), acc * alpha)
    dependent_launch.release(RELEASE)

    l_i = tl.maximum(tl.sum(sums, axis=0), 1e-30)
    norm = (value_scale / l_i)[None, :]
    output = tl.trans(acc * norm)
    if FP8:
        output = tl.interleave(output, tl.trans(acc_odd * norm))
    return output, m_i + tl.log2(l_i)


@triton.jit
def _fish_decode_kernel(
    out_ptr: tl.tensor, out_token_stride: tl.tensor, lse_ptr: tl.tensor | None,
    items_ptr: tl.tensor, partial_idx_ptr: tl.tensor, partials_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor, arrivals_ptr: tl.tensor, query_ptr: tl.tensor, cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor, q_scale_ptr: tl.tensor, k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor, sinks_ptr: tl.tensor, scale: tl.tensor, query_token_stride: tl.tensor,
    query_head_stride: tl.tensor, cache_block_stride: tl.tensor, cache_head_stride: tl.tensor,
    table_row_stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr, SCALE_STRIDES: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    GROUP: tl.constexpr, Q_TILES_PER_KV_HEAD: tl.constexpr, Q_TILES: tl.constexpr,
    BLOCK_Q: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr, SEPARATE_MERGE: tl.constexpr,
    ON_GPU: tl.constexpr, PDL: tl.constexpr, members_ptr: tl.tensor | None = None,
    MEMBER_ROWS: tl.constexpr = 0, PREFIX_BLOCK_Q: tl.constexpr = 0, PREFIX_TILE: tl.constexpr = 0,
    PREFIX_STAGES: tl.constexpr = 0,
) -> None:  # fmt: skip
    frame.run(
        _open_head, _read_prefix, _read_request,
        _Pages(
            cache_ptr, cache_block_stride, cache_head_stride, scale,
            q_scale_ptr if query_ptr.dtype.element_ty.is_fp8() else None, k_scale_ptr, v_scale_ptr,
            SCALE_STRIDES, SLOT_STRIDE, BLOCK_SIZE, D, DV, WINDOW, SOFT_CAP, TILE, STAGES,
            PREFIX_TILE, PREFIX_STAGES, ON_GPU,
        ),
        frame.Queries(query_ptr, query_token_stride, query_head_stride, sinks_ptr),
        frame.Work(
            items_ptr, block_table_ptr, table_row_stride, BLOCK_SIZE, partial_idx_ptr, members_ptr,
            MEMBER_ROWS, PREFIX_BLOCK_Q,
        ),
        merge.Results(
            out_ptr, out_token_stride, lse_ptr, partials_ptr, partial_lse_ptr, arrivals_ptr,
            SEPARATE_MERGE, 4096, DV,
        ),
        QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q), PDL, FIRST_TILE=TILE, RELOAD=False,
        SKIP_EMPTY=False,
    )  # fmt: skip


def attend(
    query: torch.Tensor,  # [tokens, heads, D], in the cache's dtype or in 16 bits
    cache: torch.Tensor,  # [blocks, KV heads, block size, D + DV], K then V; any layout
    block_table: torch.Tensor,  # [requests, blocks]
    plan: DecodePlan,
    scale: float,
    out: torch.Tensor,  # [tokens, heads, DV]
    fp8_scales: Fp8Scales | None = None,  # The query's counts only if the query is FP8.
    *,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,  # [heads]
    lse: torch.Tensor | None = None,  # float32 [tokens, heads], to be written
) -> None:
    """Causal attention within the plan's window. A query token with no keys gets zeros."""
    assert (cache.itemsize == 1) == (fp8_scales is not None) and cache.stride(3) == 1
    assert query.dtype == cache.dtype or query.itemsize > cache.itemsize
    geometry = plan.planner.geometry
    kernel = hopper_decode.KERNEL if geometry.gluon else _fish_decode_kernel
    plan.launch(
        kernel, query, cache, block_table, out, lse, **scales.kernel_arguments(fp8_scales),
        sinks_ptr=sinks, scale=scale * LOG2_E.value, SLOT_STRIDE=cache.stride(2),
        DV=geometry.value_size, WINDOW=geometry.sliding_window, SOFT_CAP=soft_cap * LOG2_E.value,
    )  # fmt: skip
