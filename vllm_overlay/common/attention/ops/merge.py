"""The merge of a request's splits: by the last program to finish, or in a launch of its own."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.attention.ops.geometry import Geometry, QTiling, within
from vllm_overlay.common.attention.ops.variants import LOG2_E, LOWEST
from vllm_overlay.common.attention.ops.work_items import (
    QueryRows,
    Request,
    load_record,
    request_rows,
)

# What a prefix group's program adds to a request's arrivals. The request's own programs add 1.
_PREFIX_ARRIVAL = tl.constexpr(2**16)


@dataclass(frozen=True)
class Scratch:
    """The partials, which layers use in turn. Its size is independent of sequence lengths."""

    partials: torch.Tensor  # [partials, q tiles, block_q, value size], each normalised
    lse: torch.Tensor  # [partials, q tiles, block_q], in base 2
    arrivals: torch.Tensor  # [partials * q tiles]

    @classmethod
    def allocate(cls, shape: tuple[int, int, int, int], device: torch.device) -> Self:
        return cls(
            torch.empty(shape, dtype=torch.float32, device=device),
            torch.empty(shape[:3], dtype=torch.float32, device=device),
            torch.empty(shape[0] * shape[1], dtype=torch.int32, device=device),
        )


class Results(NamedTuple):
    """Where a kernel's results go."""

    out_ptr: tl.tensor
    out_token_stride: tl.tensor
    lse_ptr: tl.tensor | None  # [tokens, heads], natural
    partials_ptr: tl.tensor
    partial_lse_ptr: tl.tensor
    arrivals_ptr: tl.tensor
    SEPARATE_MERGE: tl.constexpr
    MERGED_AT_ONCE: tl.constexpr  # Elements of partials that the last program loads together.
    VALUE_SIZE: tl.constexpr = tl.constexpr(0)  # If outputs are padded to a power of two.


@triton.jit
def store_lse(
    lse_ptr: tl.tensor | None, lse: tl.tensor, token: tl.tensor, head: tl.tensor,
    live: tl.tensor | None, tiling: QTiling,
) -> None:  # fmt: skip
    if lse_ptr is not None:
        HEADS: tl.constexpr = tiling.Q_TILES // tiling.Q_TILES_PER_KV_HEAD * tiling.GROUP
        tl.store(lse_ptr + token * HEADS + head, lse * (1 / LOG2_E), mask=live)


@triton.jit
def _store_final(
    output: tl.tensor, lse: tl.tensor, results: Results, rows: QueryRows, channels: tl.tensor,
    tiling: QTiling,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = results.VALUE_SIZE if results.VALUE_SIZE else output.shape[1]
    row_ptrs = results.out_ptr + rows.token * results.out_token_stride + rows.head * SIZE
    tl.store(row_ptrs[:, None] + channels, output, mask=within(rows.live[:, None], channels, SIZE))
    store_lse(results.lse_ptr, lse, rows.token, rows.head, rows.live, tiling)


@triton.jit
def _store_partial(
    output: tl.tensor, lse: tl.tensor, results: Results, index: tl.tensor, live: tl.tensor
) -> None:
    D: tl.constexpr = output.shape[1]
    partial_ptrs = results.partials_ptr + index[:, None] * D + tl.arange(0, D)[None, :]
    tl.store(partial_ptrs, output, mask=live[:, None])
    tl.store(results.partial_lse_ptr + index, lse, mask=live)


@triton.jit
def finish_request(
    output: tl.tensor, lse: tl.tensor, results: Results, request: Request, tiling: QTiling,
    partial_idx: tl.tensor, shared_splits: tl.tensor | None,
) -> None:  # fmt: skip
    """Deliver a split's normalised output. Unless prefixes are shared, `shared_splits` is None."""
    Q_TILES: tl.constexpr = tiling.Q_TILES
    BLOCK_Q: tl.constexpr = tiling.BLOCK_Q
    q_tile, channels = tl.program_id(0), tl.arange(0, output.shape[1])[None, :]
    rows = request_rows(q_tile, request, tiling, output.shape[0])
    if request.num_splits == 1:
        _store_final(output, lse, results, rows, channels, tiling)
    else:
        index = (partial_idx * Q_TILES + q_tile) * BLOCK_Q + tl.arange(0, output.shape[0])
        _store_partial(output, lse, results, index, rows.live)
        if not results.SEPARATE_MERGE:
            arrivals_ptr = results.arrivals_ptr + request.first_partial * Q_TILES + q_tile
            if _is_last(arrivals_ptr, request.num_splits, shared_splits):
                unpadded = request_rows(q_tile, request, tiling, BLOCK_Q)
                first = (request.first_partial * Q_TILES + q_tile) * BLOCK_Q + tl.arange(0, BLOCK_Q)
                merged, merged_lse = _merge_partials(
                    results, first, unpadded.live, request.num_splits, Q_TILES * BLOCK_Q,
                    output.shape[1],
                )  # fmt: skip
                _store_final(merged, merged_lse, results, unpadded, channels, tiling)


@triton.jit
def finish_prefix(
    output: tl.tensor, lse: tl.tensor, results: Results, rows: QueryRows, first_partial: tl.tensor,
    split: tl.tensor, tiling: QTiling,
) -> None:  # fmt: skip
    """Give each member of a prefix group its rows of the normalised output."""
    first = first_partial * tiling.Q_TILES + tl.program_id(0)
    index = (first + split * tiling.Q_TILES) * tiling.BLOCK_Q + rows.offset
    _store_partial(output, lse, results, index, rows.live)
    if not results.SEPARATE_MERGE:
        tl.debug_barrier()  # Every thread's stores precede the release.
        arrivals_ptrs, once = results.arrivals_ptr + first, rows.live & (rows.offset == 0)
        tl.atomic_add(arrivals_ptrs, _PREFIX_ARRIVAL, mask=once, sem="release")


@triton.jit
def _is_last(
    arrivals_ptr: tl.tensor, num_splits: tl.tensor, shared_splits: tl.tensor | None
) -> tl.tensor:
    """Whether this program merges the request. If so, all splits have arrived when it returns."""
    tl.debug_barrier()  # Every thread's stores precede the release.
    arrivals = tl.atomic_add(arrivals_ptr, 1, sem="acq_rel")
    if shared_splits is None:
        is_last = arrivals == num_splits - 1
    else:
        # A prefix group that merged all its members would take too long, so each waits for it. The
        # GPU starts programs in the grid's order, and groups come first and wait for no one.
        is_last = arrivals % _PREFIX_ARRIVAL == num_splits - shared_splits - 1
        while is_last & (arrivals < shared_splits * _PREFIX_ARRIVAL):
            arrivals = tl.atomic_add(arrivals_ptr, 0, sem="acquire")
    tl.store(arrivals_ptr, 0, mask=is_last)
    return is_last


@triton.jit
def _merge_partials(
    results: Results, first: tl.tensor, live: tl.tensor, num_splits: tl.tensor,
    SPLIT_STRIDE: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The output [rows, D] and lse of the query rows that have these indices in a first partial.

    Each split is a tensor of its own, so that in any layout no sum crosses threads.
    """
    ROWS: tl.constexpr = first.shape[0]
    BLOCK_S: tl.constexpr = (results.MERGED_AT_ONCE + ROWS * D - 1) // (ROWS * D)
    m_i, l_i = tl.full([ROWS, 1], LOWEST, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    acc = tl.zeros([ROWS, D], tl.float32)
    for start in range(0, num_splits, BLOCK_S):
        # Triton would take an annotation for a constant's.
        partials = ()  # type: tuple[tl.tensor, ...]
        lses, m_new = partials, m_i
        for i in tl.static_range(BLOCK_S):
            index = first[:, None] + (start + i) * SPLIT_STRIDE
            exists = live[:, None] & (start + i < num_splits)
            # Other programs wrote these, so they must not come from this SM's cache.
            partial_ptrs = results.partials_ptr + index * D + tl.arange(0, D)[None, :]
            partials += (tl.load(partial_ptrs, exists, 0.0, cache_modifier=".cg"),)
            lse_ptrs = results.partial_lse_ptr + index
            lses += (tl.load(lse_ptrs, exists, float("-inf"), cache_modifier=".cg"),)
            m_new = tl.maximum(m_new, lses[i])
        alpha, m_i = tl.exp2(m_i - m_new), m_new
        acc, l_i = acc * alpha, l_i * alpha
        for i in tl.static_range(BLOCK_S):
            weight = tl.exp2(lses[i] - m_i)
            acc, l_i = acc + weight * partials[i], l_i + weight
    l_i = tl.maximum(l_i, 1e-30)
    return acc / l_i, tl.reshape(m_i + tl.log2(l_i), [ROWS])


@triton.jit
def _merge_kernel(
    out_ptr: tl.tensor, out_token_stride: tl.tensor, lse_ptr: tl.tensor | None,
    requests_ptr: tl.tensor, partials_ptr: tl.tensor, partial_lse_ptr: tl.tensor,
    D: tl.constexpr, GROUP: tl.constexpr, Q_TILES_PER_KV_HEAD: tl.constexpr, Q_TILES: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, PDL: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    head, offset = tl.program_id(0), tl.program_id(1)
    request = Request(*load_record(requests_ptr + tl.program_id(2) * 4))
    dependent_launch.wait_with(request[0] + request[1] + request[2] + request[3], PDL)
    dependent_launch.release(PDL)
    if (request.num_splits < 2) | (offset >= request.query_len):
        return

    first_tile = request.first_partial * Q_TILES + head // GROUP * Q_TILES_PER_KV_HEAD
    first, channels = first_tile * BLOCK_Q + offset * GROUP + head % GROUP, tl.arange(0, D)
    m_i, l_i = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    acc = tl.zeros([D], tl.float32)
    for start in range(0, request.num_splits, BLOCK_S):
        split = start + tl.arange(0, BLOCK_S)[:, None]
        index, exists = first + split * (Q_TILES * BLOCK_Q), split < request.num_splits
        lse = tl.load(partial_lse_ptr + index, mask=exists, other=float("-inf"))
        partial = tl.load(partials_ptr + index * D + channels[None, :], mask=exists, other=0.0)
        m_new = tl.maximum(m_i, tl.max(lse))
        weight, alpha = tl.exp2(lse - m_new), tl.exp2(m_i - m_new)
        acc = acc * alpha + tl.sum(weight * partial, axis=0)
        l_i, m_i = l_i * alpha + tl.sum(weight), m_new
    token = request.first_token + offset
    out_ptrs, l_i = out_ptr + token * out_token_stride + head * SIZE, tl.maximum(l_i, 1e-30)
    tl.store(out_ptrs + channels, acc / l_i, mask=None if SIZE == D else channels < SIZE)
    store_lse(
        lse_ptr, m_i + tl.log2(l_i), token, head, None,
        QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q),
    )  # fmt: skip


def merge_splits(
    out: torch.Tensor, lse: torch.Tensor | None, requests: torch.Tensor, num_reqs: int,
    scratch: Scratch, geometry: Geometry,
) -> None:  # fmt: skip
    """The separate launch, with a program for each query row."""
    pdl, size = dependent_launch.is_available(), scratch.partials.shape[-1]
    # A thread holds four channels of every split, so the sum never crosses threads.
    _merge_kernel[geometry.heads, geometry.max_query_len, num_reqs](
        out, out.stride(0), lse, requests, scratch.partials, scratch.lse, D=size, BLOCK_S=16,
        SIZE=geometry.value_size, PDL=pdl, launch_pdl=pdl, num_warps=max(1, size // 128),
        **geometry.constants,
    )  # fmt: skip
