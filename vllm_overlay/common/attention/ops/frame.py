"""The frame of a split-KV decode kernel: all but the loops over pages, which a feature gives it.

The grid is (q tiles, work items). Shared-prefix (cascade) work and per-request work run in one
launch, so a batch that shares nothing pays for no second one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.attention.ops import merge, variants
from vllm_overlay.common.attention.ops.geometry import QTiling
from vllm_overlay.common.attention.ops.paging import load_blocks
from vllm_overlay.common.attention.ops.work_items import (
    PrefixGroup,
    Request,
    group_rows,
    load_record,
    request_rows,
)


class Queries(NamedTuple):
    ptr: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    sinks_ptr: tl.tensor | None


class Work(NamedTuple):
    items_ptr: tl.tensor
    block_table_ptr: tl.tensor
    table_row_stride: tl.tensor
    BLOCK_SIZE: tl.constexpr
    partial_idx_ptr: tl.tensor
    # Only a schedule that shares prefixes has the rest.
    members_ptr: tl.tensor | None
    MEMBER_ROWS: tl.constexpr
    PREFIX_BLOCK_Q: tl.constexpr


class KVRange(NamedTuple):
    """The tokens that a loop reads."""

    start: tl.tensor
    end: tl.tensor
    seq_len: tl.tensor
    table_row_ptr: tl.tensor
    blocks: tl.tensor  # Of the first FIRST_TILE tokens.


@triton.jit
def _load_partial_idx(work: Work) -> tuple[tl.tensor, ...]:
    """Where this work item's partial lies, and how many of its request's splits are shared."""
    entry_ptr = work.partial_idx_ptr + tl.program_id(1) * 2
    return tl.load(entry_ptr), tl.load(entry_ptr + 1)


@triton.jit
def run(
    open_head: tl.constexpr, read_prefix: tl.constexpr, read_request: tl.constexpr, pages: tl.tuple,
    queries: Queries, work: Work, results: merge.Results, tiling: QTiling,
    PDL: tl.constexpr, FIRST_TILE: tl.constexpr, RELOAD: tl.constexpr, SKIP_EMPTY: tl.constexpr,
) -> None:  # fmt: skip
    """Run this program's work item. Both loops return an output [query rows, D] and its lse.

        head = open_head(pages, kv_head)
        read_prefix(pages, head, query_ptrs, rows, kv)  # Every row sees all of `kv`.
        read_request(pages, head, query_ptrs, rows, kv, query_len, RELEASE)

    RELOAD is for loops with no register to spare: what follows them is then loaded after them.
    With SKIP_EMPTY, a q tile that lies past a request's query rows reads nothing.
    """
    q_tile = tl.program_id(0)
    kv_head = (q_tile // tiling.Q_TILES_PER_KV_HEAD).to(tl.int64)
    # All that the schedule holds is read while the kernel before still runs.
    if not RELOAD:
        partial_idx, shared_splits = _load_partial_idx(work)
    item_ptr = work.items_ptr + tl.program_id(1) * 8
    req, start, end, seq_len = load_record(item_ptr)
    request = Request(*load_record(item_ptr + 4))
    table_row_ptr = work.block_table_ptr + req * work.table_row_stride
    blocks = load_blocks(table_row_ptr, start, end, FIRST_TILE, work.BLOCK_SIZE)
    loaded = blocks + seq_len + request[0] + request[1] + request[2] + request[3]
    dependent_launch.wait_with(loaded, PDL)
    # Let the small merge kernel launch early. A larger one would be packed onto the few free SMs.
    dependent_launch.release(PDL and results.SEPARATE_MERGE)
    first_row = q_tile % tiling.Q_TILES_PER_KV_HEAD * tiling.BLOCK_Q
    busy = request.num_splits != 0
    if SKIP_EMPTY:
        busy &= first_row < request.query_len * tiling.GROUP
    if not busy:
        return
    kv, head = KVRange(start, end, seq_len, table_row_ptr, blocks), open_head(pages, kv_head)

    if work.PREFIX_BLOCK_Q:  # noqa: SIM102 (the first test is decided at compile time)
        if request.num_splits < 0:
            _run_prefix(
                read_prefix, pages, head, kv, PrefixGroup(*request), queries, work, results, tiling,
                RELOAD,
            )  # fmt: skip
            return

    rows = request_rows(q_tile, request, tiling, 8 if tiling.BLOCK_Q < 8 else tiling.BLOCK_Q)
    query_ptrs = queries.ptr + rows.token * queries.token_stride + rows.head * queries.head_stride
    if queries.sinks_ptr is not None and not RELOAD:
        sink = variants.load_sink(queries.sinks_ptr, rows.head, rows.live, end == seq_len)
    output, lse = read_request(
        pages, head, query_ptrs, rows, kv, request.query_len, PDL and not results.SEPARATE_MERGE
    )
    if RELOAD:
        request = Request(*load_record(work.items_ptr + tl.program_id(1) * 8 + 4))
        partial_idx, shared_splits = _load_partial_idx(work)
        if queries.sinks_ptr is not None:
            sink = variants.load_sink(queries.sinks_ptr, rows.head, rows.live, end == seq_len)
    if queries.sinks_ptr is not None:
        output, lse = variants.add_sink(output, lse, sink)
    merge.finish_request(
        output, lse, results, request, tiling, partial_idx,
        shared_splits if work.PREFIX_BLOCK_Q else None,
    )  # fmt: skip


@triton.jit
def _run_prefix(
    read_prefix: tl.constexpr, pages: tl.tuple, head: tl.tuple, kv: KVRange, group: PrefixGroup,
    queries: Queries, work: Work, results: merge.Results, tiling: QTiling, RELOAD: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_M: tl.constexpr = work.PREFIX_BLOCK_Q
    rows, firsts = group_rows(work.members_ptr, group, tiling.GROUP, work.MEMBER_ROWS, BLOCK_M)
    query_ptrs = queries.ptr + rows.token * queries.token_stride + rows.head * queries.head_stride
    output, lse = read_prefix(pages, head, query_ptrs, rows, kv)
    if RELOAD:
        group = PrefixGroup(*load_record(work.items_ptr + tl.program_id(1) * 8 + 4))
        rows, firsts = group_rows(work.members_ptr, group, tiling.GROUP, work.MEMBER_ROWS, BLOCK_M)
    merge.finish_prefix(output, lse, results, rows, firsts, group.split, tiling)
