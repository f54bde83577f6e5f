"""Decode attention on the codes, for a few query tokens a request.

Codes go to the tensor cores as they are masked out of their words: read as fp16 they are
subnormal, a whole number times 2^-24. Scales, zeros and means are applied to scores and weights.
"""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.gpu import GpuLimits, gpu_limits
from vllm_overlay.common.split_kv import merge as split_merge
from vllm_overlay.common.split_kv import schedule as split_schedule
from vllm_overlay.common.split_kv.merge import LOG2_E, LOWEST
from vllm_overlay.common.split_kv.plan import (
    PROGRAMS_PER_SM,
    Plan,
    Planner,
    Tuning,
    most_items,
    shared_scratch,
)
from vllm_overlay.common.split_kv.schedule import Geometry, SplitRule
from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.format import PageFormat
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN

# Query tokens a request that the kernel is tuned and tested for.
MAX_QUERIES = 16

_UNIT, _LOG2_E = tl.constexpr(2.0**24), tl.constexpr(LOG2_E)
# Queries are divided by this on their way to fp16, which then holds them up to a million.
_SHRINK = tl.constexpr(16.0)


@triton.jit
def _field(
    words: tl.tensor,
    SHIFT: tl.constexpr, MASK: tl.constexpr, ON_GPU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(words >> SHIFT) & MASK, read as fp16. The GPU takes two words an instruction."""
    if ON_GPU:
        return tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; shr.u32 t, $1, {SHIFT}; and.b32 $0, t, {MASK * 0x10001}; }}",
            "=r,r", [words], tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return (words >> SHIFT & MASK).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _log2_and_inverse(scale: tl.tensor, ON_GPU: tl.constexpr) -> tuple[tl.tensor, ...]:
    """By the GPU's quick instructions. Of a NaN or a zero, the inverse is finite."""
    if ON_GPU:
        return tl.inline_asm_elementwise(
            "{ .reg .f32 t; max.f32 t, $2, 1e-30; lg2.approx.ftz.f32 $0, $2; "
            "rcp.approx.ftz.f32 $1, t; }",
            "=f,=f,f", [scale], (tl.float32, tl.float32), is_pure=True, pack=1,
        )  # fmt: skip
    else:
        return tl.log2(tl.where(scale == 0, 1.0, scale)), 1 / tl.where(scale > 0, scale, 1.0)


@triton.jit
def _dotcache_decode_kernel(
    out_ptr: tl.tensor, out_row_stride: tl.tensor, items_ptr: tl.tensor, partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor, arrivals_ptr: tl.tensor, query_ptr: tl.tensor, cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor, key_gain_ptr: tl.tensor, key_means_ptr: tl.tensor,
    scale: tl.tensor, spans: tl.tensor, query_row_stride: tl.tensor, query_head_stride: tl.tensor,
    cache_block_stride: tl.tensor, cache_head_stride: tl.tensor, block_table_row_stride: tl.tensor,
    sinks_ptr: tl.tensor | None, SOFT_CAP: tl.constexpr,
    KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr,
    UNITS_A_HEAD: tl.constexpr, UNITS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    STAGES: tl.constexpr, MERGE_APART: tl.constexpr, ON_GPU: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """As the page API's `score_page` and `mix_page`, with an online softmax between them:

    score = k_scale * (query . k_codes - k_zero * sum(query)) + share * (query . mean)
    out = rotate_back(sum over tokens of weight * v_scale * (v_codes - v_zero))

    The logarithm of v_scale joins the score, so weight * v_scale fits fp16 at any size of value.
    """
    Q: tl.constexpr = D // 4
    BLOCK_M: tl.constexpr = 8 if ROWS < 8 else ROWS
    unit = tl.program_id(0)
    kv_head = (unit // UNITS_A_HEAD).to(tl.int64)
    keys, work = split_schedule.begin_item(
        items_ptr, block_table_ptr, block_table_row_stride, TILE, BLOCK_SIZE, PDL
    )
    start, end, length, table_row_ptr, blocks = keys
    first_token, queries, first_item, splits = work
    dependent_launch.release(PDL and MERGE_APART)
    if splits == 0:
        return

    place, token, head, live = split_schedule.unit_rows(
        unit, first_token, queries, GROUP, UNITS_A_HEAD, ROWS, BLOCK_M
    )
    visible = tl.minimum(end, length - queries + place + 1)
    query_ptrs = query_ptr + token * query_row_stride + head * query_head_stride
    q0, q1, q2, q3 = quarters.load(query_ptrs, live, Q)
    g0, g1, g2, g3 = quarters.load_one(key_gain_ptr + kv_head * D, Q)
    q0, q1, q2, q3 = quarters.rotate(q0 / g0, q1 / g1, q2 / g2, q3 / g3)
    whole_query = quarters.join(q0, q1, q2, q3) * scale  # [BLOCK_M, D]
    # A high nibble stays where it is, so it counts 16 times.
    HIGH: tl.constexpr = 16.0 if KEY_BITS == 4 else 1.0
    q0, q1 = (q0 * (1 / _SHRINK)).to(tl.float16), (q1 * (1 / _SHRINK / HIGH)).to(tl.float16)
    q2, q3 = (q2 * (1 / _SHRINK)).to(tl.float16), (q3 * (1 / _SHRINK / HIGH)).to(tl.float16)
    query_sum = (
        q0.to(tl.float32) + q2.to(tl.float32) + HIGH * (q1.to(tl.float32) + q3.to(tl.float32))
    )
    query_sum = tl.sum(query_sum, axis=0)[None, :]

    words = tl.arange(0, Q)
    largest = tl.full([BLOCK_M], LOWEST, tl.float32)
    sums = tl.zeros([TILE, BLOCK_M], tl.float32)  # These two are reduced once, after the loop.
    zeros = tl.zeros_like(sums)
    v0 = tl.zeros([Q, BLOCK_M], tl.float32)
    v1, v2, v3 = v0, v0, v0
    for position in tl.range(start, end, TILE, num_stages=STAGES):
        page_ptr = (
            cache_ptr + kv_head * cache_head_stride + blocks.to(tl.int64) * cache_block_stride
        )
        slot = split_schedule.slots_in_block(position, TILE, BLOCK_SIZE)
        blocks = split_schedule.load_blocks(table_row_ptr, position + TILE, end, TILE, BLOCK_SIZE)
        key_ptrs, value_ptrs, header_ptrs = quarters.locate(page_ptr, slot, D, KEY_BITS)
        mask = position + tl.arange(0, TILE) < end
        k = tl.load(key_ptrs[:, None] + words[None, :], mask=mask[:, None], other=0)
        v = tl.load(value_ptrs[None, :] + words[:, None], mask=mask[None, :], other=0)
        k_header = tl.load(header_ptrs, mask=mask, other=0)
        k_scale, k_zero, share = quarters.read_header(k_header, KEY_BITS)
        v_header = tl.load(header_ptrs + GROUP_TOKENS, mask=mask, other=0)
        v_scale, v_zero, _ = quarters.read_header(v_header, 4)
        span = tl.minimum(position // MEAN_SPAN, spans - 1)
        mean_ptr = key_means_ptr + (span * (UNITS // UNITS_A_HEAD) + kv_head) * D
        mean = tl.load(mean_ptr + tl.arange(0, D)[None, :])

        if KEY_BITS == 4:
            dots = tl.dot(_field(k, 0, 0xF0, ON_GPU), q1, tl.dot(_field(k, 0, 0x0F, ON_GPU), q0))
            dots = tl.dot(
                _field(k, 8, 0xF0, ON_GPU), q3, tl.dot(_field(k, 8, 0x0F, ON_GPU), q2, dots)
            )
        else:
            more = tl.load(key_ptrs[:, None] + Q + words[None, :], mask=mask[:, None], other=0)
            dots = tl.dot(_field(k, 8, 0xFF, ON_GPU), q2, tl.dot(_field(k, 0, 0xFF, ON_GPU), q0))
            dots = tl.dot(
                _field(more, 8, 0xFF, ON_GPU), q3, tl.dot(_field(more, 0, 0xFF, ON_GPU), q1, dots)
            )
        v_log2, v_inverse = _log2_and_inverse(v_scale, ON_GPU)
        mean_dots = tl.sum(whole_query * mean.to(tl.float32), axis=1)[None, :]
        scores = dots * _UNIT - k_zero[:, None] * query_sum
        scores *= (k_scale * (scale * _SHRINK))[:, None]
        if SOFT_CAP > 0:
            scores += share[:, None] * mean_dots
            tanh = 1 - 2 / (tl.exp(scores * (2 / SOFT_CAP)) + 1)
            scores = SOFT_CAP * tanh + v_log2[:, None]
        else:
            scores += share[:, None] * mean_dots + v_log2[:, None]

        weights, fade, largest = split_merge.softmax_step(scores, position, visible, largest)
        sums = sums * fade + weights * v_inverse[:, None]
        weights = weights.to(tl.float16)
        # From the rounded weights, so that a token's zero cancels its codes exactly.
        zeros = zeros * fade + weights.to(tl.float32) * v_zero[:, None]
        v0 = tl.dot(_field(v, 0, 0x0F, ON_GPU), weights, v0 * fade)
        v1 = tl.dot(_field(v, 0, 0xF0, ON_GPU), weights, v1 * fade)
        v2 = tl.dot(_field(v, 8, 0x0F, ON_GPU), weights, v2 * fade)
        v3 = tl.dot(_field(v, 8, 0xF0, ON_GPU), weights, v3 * fade)
    dependent_launch.release(PDL and not MERGE_APART)

    total, zero = tl.maximum(tl.sum(sums, axis=0), 1e-37), tl.sum(zeros, axis=0)[None, :]
    v0, v1, v2, v3 = quarters.rotate_back(
        v0 * _UNIT - zero, v1 * (_UNIT / 16) - zero, v2 * _UNIT - zero, v3 * (_UNIT / 16) - zero
    )
    output = quarters.join(v0, v1, v2, v3) / total[:, None]
    log_sum = largest + tl.log2(total)
    if sinks_ptr is not None:  # A token of value zero, which a row's first item counts.
        sink = tl.load(sinks_ptr + head).to(tl.float32) * _LOG2_E
        sink = tl.where(start == 0, sink, float("-inf"))
        top = tl.maximum(log_sum, sink)
        kept = tl.exp2(log_sum - top)
        total = kept + tl.exp2(sink - top)
        output, log_sum = output * (kept / total)[:, None], top + tl.log2(total)
    split_merge.finish(
        quarters.saturate(output, out_ptr), log_sum,
        out_ptr, out_row_stride, partials_ptr, log_sums_ptr, arrivals_ptr, first_token, queries,
        first_item, splits, GROUP, UNITS_A_HEAD, UNITS, ROWS, MERGE_APART,
    )  # fmt: skip


def attend(
    query: torch.Tensor,  # [tokens, heads, D]
    cache: torch.Tensor,  # uint8 [blocks, KV heads, block size, token bytes]
    block_table: torch.Tensor,
    plan: Plan,
    basis: Basis,
    form: PageFormat,
    scale: float,
    out: torch.Tensor,
    *,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,  # [heads]
) -> None:
    """Causal attention for the rows that the plan holds."""
    assert query.stride(2) == 1 and cache.stride()[2:] == (form.token_bytes, 1)
    plan.launch(
        _dotcache_decode_kernel,
        out,
        query_ptr=query,
        cache_ptr=cache,
        block_table_ptr=block_table,
        key_gain_ptr=basis.key_gain,
        key_means_ptr=basis.key_means,
        scale=scale * LOG2_E,
        spans=len(basis.key_means),
        query_row_stride=query.stride(0),
        query_head_stride=query.stride(1),
        cache_block_stride=cache.stride(0),
        cache_head_stride=cache.stride(1),
        block_table_row_stride=block_table.stride(0),
        sinks_ptr=sinks,
        SOFT_CAP=soft_cap * LOG2_E,
        KEY_BITS=form.key_bits,
        BLOCK_SIZE=cache.shape[2],
    )


def choose(geometry: Geometry, rows: int, gpu: GpuLimits) -> Tuning:
    """Measured on Hopper. Unpacking needs many programs on each SM, so most batches split."""
    items = most_items(geometry, gpu, PROGRAMS_PER_SM)
    warps = 2 if geometry.unit_rows * geometry.head_size <= 2048 else 4
    # Six small programs fit an SM at 168 registers a thread, and the compiler may take more.
    registers = 168 if geometry.unit_rows <= 8 and geometry.head_size <= 128 else None
    if rows < items * 7 // 8:
        if 6 * rows > items:  # Fewer sequences would lose in their merge what more items gain.
            items = most_items(geometry, gpu)
        return Tuning(
            SplitRule(items, 64, shortest=128),
            3,
            merge_apart=True,
            warps=warps,
            registers=registers,
        )
    return Tuning(
        SplitRule(items, 64, 512, round_to_nearest=True),
        3,
        merge_apart=False,
        warps=warps,
        registers=registers,
    )


def make_planner(
    geometry: Geometry, most_rows: int, device: torch.device, *, block_size: int = 0
) -> Planner:
    gpu = gpu_limits(device)
    return Planner(geometry, lambda rows: choose(geometry, rows, gpu), most_rows, device)


def reserve_scratch(
    geometry: Geometry, most_rows: int, device: torch.device, sharing: bool
) -> None:
    """Make now what the planners will find later, when the block size is known."""
    shared_scratch(geometry, device)
