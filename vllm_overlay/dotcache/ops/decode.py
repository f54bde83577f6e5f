"""Decode attention on the codes, for a few query tokens a request."""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.split_kv import merge as split_merge
from vllm_overlay.common.split_kv import schedule as split_schedule
from vllm_overlay.common.split_kv.merge import LOG2_E, LOWEST
from vllm_overlay.common.split_kv.plan import Plan
from vllm_overlay.dotcache.ops import quarters, read_codes, tiles
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.format import PageFormat
from vllm_overlay.dotcache.ops.tuning import choose, make_planner, merged_at_once, reserve_scratch

__all__ = ["MAX_QUERIES", "attend", "choose", "make_planner", "reserve_scratch"]

# Query tokens a request that the kernel is tuned and tested for.
MAX_QUERIES = 16

_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit
def _load_work(items_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """The second half of this program's item. The loop has no registers in which to keep it."""
    return split_schedule.load_span(items_ptr + tl.program_id(1) * 8 + 4)


@triton.jit
def _dotcache_decode_kernel(
    out_ptr: tl.tensor, out_row_stride: tl.tensor, items_ptr: tl.tensor, partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor, arrivals_ptr: tl.tensor, query_ptr: tl.tensor, cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor, key_gain_ptr: tl.tensor, key_means_ptr: tl.tensor,
    scale: tl.tensor, spans: tl.tensor, query_row_stride: tl.tensor, query_head_stride: tl.tensor,
    cache_block_stride: tl.tensor, cache_head_stride: tl.tensor, block_table_row_stride: tl.tensor,
    sinks_ptr: tl.tensor | None, SOFT_CAP: tl.constexpr, WARPS: tl.constexpr,
    KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr,
    UNITS_A_HEAD: tl.constexpr, UNITS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    STAGES: tl.constexpr, MERGE_APART: tl.constexpr, ON_GPU: tl.constexpr, PDL: tl.constexpr,
    MERGED_AT_ONCE: tl.constexpr,
    members_ptr: tl.tensor | None = None, slots_ptr: tl.tensor | None = None,
    MEMBER_ROWS: tl.constexpr = 0, TEAM_ROWS: tl.constexpr = 0, TEAM_TILE: tl.constexpr = 0,
    TEAM_STAGES: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Teams and rows share one launch, so that a batch without teams pays for no second one."""
    tl.static_assert(TILE % tiles.TILE.value == 0, "Items must start at whole tiles.")
    # With so little work for each byte, six programs hide the latency better than a deep pipeline.
    SHALLOW: tl.constexpr = KEY_BITS == 8 and D == 128 and ROWS <= 8
    # A team's queries lie in shared memory: with a third stage, an SM would hold a program less.
    SHALLOW_TEAM: tl.constexpr = KEY_BITS == 8 and (D == 128 or D == 256) and ROWS <= 8
    unit = tl.program_id(0)
    kv_head = (unit // UNITS_A_HEAD).to(tl.int64)
    # Its load of the first block brings that part of the table into this SM's cache.
    reading, work = split_schedule.begin_item(
        items_ptr, block_table_ptr, block_table_row_stride, BLOCK_SIZE, BLOCK_SIZE, PDL
    )
    start, end, length, table_row_ptr, _ = reading
    first_token, queries, first_slot, parts = work
    dependent_launch.release(PDL and MERGE_APART)
    first_row = unit % UNITS_A_HEAD * ROWS
    if (parts == 0) | (first_row >= queries * GROUP):
        return
    run, head_ptr = (table_row_ptr, start, end), cache_ptr + kv_head * cache_head_stride
    gain_ptr = key_gain_ptr + kv_head * D
    means = key_means_ptr + kv_head * D, spans, UNITS // UNITS_A_HEAD * D

    if TEAM_ROWS:  # noqa: SIM102 (the first test is decided at compile time)
        if parts < 0:
            first_member, members, part, _parts = work
            _row, tokens, heads, _slots, exist = split_schedule.team_rows(
                members_ptr, first_member, members, GROUP, MEMBER_ROWS, TEAM_ROWS
            )
            team_ptrs = query_ptr + tokens * query_row_stride + heads * query_head_stride
            outputs, log_sums = read_codes.attend(
                (team_ptrs, exist, 0, end), run, head_ptr, cache_block_stride, gain_ptr, means,
                scale, D, GROUP, KEY_BITS, BLOCK_SIZE, SOFT_CAP, TEAM_STAGES - SHALLOW_TEAM,
                WARPS, ON_GPU, False,
            )  # fmt: skip
            first_member, members, part, _parts = _load_work(items_ptr)
            row, tokens, heads, first_slots, exist = split_schedule.team_rows(
                members_ptr, first_member, members, GROUP, MEMBER_ROWS, TEAM_ROWS
            )
            split_merge.finish_team(
                quarters.saturate(outputs, out_ptr), log_sums, partials_ptr, log_sums_ptr,
                arrivals_ptr, row, first_slots, exist, part, UNITS, ROWS, MERGE_APART,
            )  # fmt: skip
            return

    _place, token, head, live = split_schedule.unit_rows(
        unit, first_token, queries, GROUP, UNITS_A_HEAD, ROWS, 8 if ROWS < 8 else ROWS
    )
    query_ptrs = query_ptr + token * query_row_stride + head * query_head_stride
    output, log_sum = read_codes.attend(
        (query_ptrs, live, first_row, length - queries + 1), run, head_ptr, cache_block_stride,
        gain_ptr, means, scale, D, GROUP, KEY_BITS, BLOCK_SIZE, SOFT_CAP, STAGES - SHALLOW, WARPS,
        ON_GPU, PDL and not MERGE_APART,
    )  # fmt: skip
    first_token, queries, first_slot, parts = _load_work(items_ptr)
    if TEAM_ROWS:
        slot, shared_parts = split_schedule.load_slot(slots_ptr)
    else:
        slot, shared_parts = None, None
    if sinks_ptr is not None:  # A token of value zero, which a row's last item counts.
        sink = tl.load(sinks_ptr + head, mask=live, other=0.0).to(tl.float32) * _LOG2_E
        sink = tl.where(end == length, sink, LOWEST)
        top = tl.maximum(log_sum, sink)
        kept = tl.exp2(log_sum - top)
        total = kept + tl.exp2(sink - top)
        output, log_sum = output * (kept / total)[:, None], top + tl.log2(total)
    split_merge.finish(
        quarters.saturate(output, out_ptr), log_sum, out_ptr, out_row_stride, partials_ptr,
        log_sums_ptr, arrivals_ptr, first_token, queries, first_slot, parts, GROUP, UNITS_A_HEAD,
        UNITS, ROWS, MERGE_APART, slot, shared_parts, MERGED_AT_ONCE,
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
    assert (cache.data_ptr() | cache.stride(0) | cache.stride(1)) % 16 == 0
    assert not (sharing := plan.tuning.rule.sharing) or sharing.block_size == cache.shape[2]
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
        WARPS=plan.tuning.warps,
        MERGED_AT_ONCE=merged_at_once(plan.geometry),
        KEY_BITS=form.key_bits,
        BLOCK_SIZE=cache.shape[2],
    )
