"""Decode attention on the codes and the exact tail, for up to 16 query tokens a request."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_overlay.common.attention.ops import frame, merge
from vllm_overlay.common.attention.ops.geometry import QTiling
from vllm_overlay.common.attention.ops.plan import DecodePlan
from vllm_overlay.common.attention.ops.variants import LOG2_E
from vllm_overlay.common.attention.ops.work_items import (
    QueryRows,
    Request,
    load_record,
    request_rows,
)
from vllm_overlay.dotcache.ops import read_codes, tail, tiles
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.hopper import decode as hopper_decode
from vllm_overlay.dotcache.ops.tail import Tails


class _Layer(NamedTuple):
    pages: read_codes.Pages
    tail: tail.Tail
    queries: frame.Queries
    items_ptr: tl.tensor
    tiling: QTiling
    STAGES: tl.constexpr
    PREFIX_STAGES: tl.constexpr


@triton.jit
def _open_head(layer: _Layer, kv_head: tl.tensor) -> tuple[tl.tensor, ...]:
    """The head's first page, its gains and its first mean."""
    pages_ptr = layer.pages.ptr + kv_head * layer.pages.head_stride
    offset = kv_head * layer.pages.D
    return pages_ptr, layer.pages.key_gain_ptr + offset, layer.pages.key_means_ptr + offset


@triton.jit
def _read_prefix(
    layer: _Layer, head: tl.tuple, query_ptrs: tl.tensor, rows: QueryRows, kv: frame.KVRange
) -> tuple[tl.tensor, ...]:
    return read_codes.attend(
        layer.pages, head, query_ptrs, rows.live, kv, 0, kv.end, layer.tiling.GROUP,
        layer.PREFIX_STAGES, False,
    )  # fmt: skip


@triton.jit
def _read_request(
    layer: _Layer, head: tl.tuple, query_ptrs: tl.tensor, rows: QueryRows, kv: frame.KVRange,
    query_len: tl.tensor, RELEASE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    first_row = tl.program_id(0) % layer.tiling.Q_TILES_PER_KV_HEAD * layer.tiling.BLOCK_Q
    item_ptr = layer.items_ptr + tl.program_id(1) * 8
    if layer.tail.WIDTH:
        coded = kv.seq_len - tl.load(layer.tail.lengths_ptr + tl.load(item_ptr))
        kv = frame.KVRange(
            kv.start, tl.minimum(kv.end, coded), kv.seq_len, kv.table_row_ptr, kv.blocks
        )
    output, lse = read_codes.attend(
        layer.pages, head, query_ptrs, rows.live, kv, first_row, kv.seq_len - query_len + 1,
        layer.tiling.GROUP, layer.STAGES, RELEASE,
    )  # fmt: skip
    if layer.tail.WIDTH:  # The loop has no register to spare, so all is loaded again.
        req, start, end, seq_len = load_record(item_ptr)
        request, queries = Request(*load_record(item_ptr + 4)), layer.queries
        rows = request_rows(tl.program_id(0), request, layer.tiling, output.shape[0])
        query_ptrs = queries.ptr + rows.token * queries.token_stride
        kv_head = (tl.program_id(0) // layer.tiling.Q_TILES_PER_KV_HEAD).to(tl.int64)
        output, lse = tail.add(
            output, lse, layer.tail, req, kv_head, query_ptrs + rows.head * queries.head_stride,
            rows, start, end, seq_len, request.query_len, layer.pages.scale, layer.pages.WINDOW,
            layer.pages.SOFT_CAP,
        )  # fmt: skip
    return output, lse


@triton.jit
def _dotcache_decode_kernel(
    out_ptr: tl.tensor, out_token_stride: tl.tensor, lse_ptr: tl.tensor | None,
    items_ptr: tl.tensor, partial_idx_ptr: tl.tensor, partials_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor, arrivals_ptr: tl.tensor, query_ptr: tl.tensor, cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor, key_gain_ptr: tl.tensor, key_means_ptr: tl.tensor, scale: tl.tensor,
    spans: tl.tensor, query_token_stride: tl.tensor, query_head_stride: tl.tensor,
    cache_block_stride: tl.tensor, cache_head_stride: tl.tensor, table_row_stride: tl.tensor,
    sinks_ptr: tl.tensor | None,
    SOFT_CAP: tl.constexpr, WARPS: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    D: tl.constexpr, GROUP: tl.constexpr, Q_TILES_PER_KV_HEAD: tl.constexpr, Q_TILES: tl.constexpr,
    BLOCK_Q: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr, SEPARATE_MERGE: tl.constexpr,
    ON_GPU: tl.constexpr, PDL: tl.constexpr, WINDOW: tl.constexpr, SHIFTED: tl.constexpr,
    vectors_ptr: tl.tensor | None = None, lengths_ptr: tl.tensor | None = None,
    entries_ptr: tl.tensor | None = None, WIDTH: tl.constexpr = 0,
    members_ptr: tl.tensor | None = None, MEMBER_ROWS: tl.constexpr = 0,
    PREFIX_BLOCK_Q: tl.constexpr = 0, PREFIX_TILE: tl.constexpr = 0,
    PREFIX_STAGES: tl.constexpr = 0,
) -> None:  # fmt: skip
    tl.static_assert(TILE % tiles.TILE.value == 0, "Splits must start at whole tiles.")
    # With so little work for each byte, six programs hide the latency better than a deep pipeline.
    SHALLOW: tl.constexpr = KEY_BITS == 8 and D == 128 and BLOCK_Q <= 8
    # A prefix group's queries lie in shared memory: a third stage would cost an SM one program.
    SHALLOW_PREFIX: tl.constexpr = KEY_BITS == 8 and (D == 128 or D == 256) and BLOCK_Q <= 8
    MERGED_AT_ONCE: tl.constexpr = 2048 if D <= 128 and BLOCK_Q >= 8 else 4096  # More would spill.
    tiling: tl.constexpr = QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q)
    KV_HEADS: tl.constexpr = Q_TILES // Q_TILES_PER_KV_HEAD
    # The frame's load of the first block brings that part of the table into this SM's cache.
    frame.run(
        _open_head, _read_prefix, _read_request,
        _Layer(
            read_codes.Pages(
                cache_ptr, cache_block_stride, cache_head_stride, key_gain_ptr, key_means_ptr,
                spans, scale, KV_HEADS, D, KEY_BITS, BLOCK_SIZE, SOFT_CAP, WARPS, ON_GPU, WINDOW,
                SHIFTED,
            ),
            tail.Tail(vectors_ptr, lengths_ptr, entries_ptr, WIDTH, KV_HEADS),
            frame.Queries(query_ptr, query_token_stride, query_head_stride, sinks_ptr), items_ptr,
            tiling, STAGES - SHALLOW, PREFIX_STAGES - SHALLOW_PREFIX,
        ),
        frame.Queries(query_ptr, query_token_stride, query_head_stride, sinks_ptr),
        frame.Work(
            items_ptr, block_table_ptr, table_row_stride, BLOCK_SIZE, partial_idx_ptr, members_ptr,
            MEMBER_ROWS, PREFIX_BLOCK_Q,
        ),
        merge.Results(
            out_ptr, out_token_stride, lse_ptr, partials_ptr, partial_lse_ptr, arrivals_ptr,
            SEPARATE_MERGE, MERGED_AT_ONCE,
        ),
        tiling, PDL, FIRST_TILE=BLOCK_SIZE, RELOAD=True, SKIP_EMPTY=True,
    )  # fmt: skip


def attend(
    query: torch.Tensor,  # [tokens, heads, D]
    cache: CodedCache,
    block_table: torch.Tensor,
    plan: DecodePlan,
    scale: float,
    out: torch.Tensor,
    *,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,  # [heads]
    lse: torch.Tensor | None = None,  # float32 [tokens, heads], to be written
    tails: Tails | None = None,  # Which this layer's `encode` has checked.
) -> None:
    """Causal attention for the requests that the plan holds."""
    pages, basis = cache.pages, cache.basis
    assert (pages.data_ptr() | pages.stride(0) | pages.stride(1)) % 16 == 0
    kernel = hopper_decode.KERNEL if plan.planner.geometry.gluon else _dotcache_decode_kernel
    exact: dict[str, object] = {}
    if tails is not None:
        assert cache.tail is not None
        exact = {
            "vectors_ptr": cache.tail.vectors, "lengths_ptr": tails.lengths,
            "entries_ptr": tails.entries, "WIDTH": tails.entries.shape[1],
        }  # fmt: skip
    plan.launch(
        kernel, query, pages, block_table, out, lse, key_gain_ptr=basis.key_gain,
        key_means_ptr=basis.key_means, scale=scale * LOG2_E.value, spans=len(basis.key_means),
        sinks_ptr=sinks, SOFT_CAP=soft_cap * LOG2_E.value, WARPS=plan.tuning.warps,
        KEY_BITS=cache.form.key_bits, WINDOW=plan.planner.geometry.sliding_window,
        SHIFTED=cache.shifted, **exact,
    )  # fmt: skip
