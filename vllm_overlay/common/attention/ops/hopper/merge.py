"""The merge of splits in a launch of its own, where a program for each row would be too many."""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.attention.ops.geometry import Geometry, QTiling
from vllm_overlay.common.attention.ops.merge import Scratch, store_lse
from vllm_overlay.common.attention.ops.variants import LOWEST
from vllm_overlay.common.attention.ops.work_items import Request, load_record


@triton.jit
def _merge_rows_kernel(
    out_ptr: tl.tensor, out_token_stride: tl.tensor, lse_ptr: tl.tensor | None,
    requests_ptr: tl.tensor, partials_ptr: tl.tensor, partial_lse_ptr: tl.tensor,
    SIZE: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, Q_TILES_PER_KV_HEAD: tl.constexpr,
    Q_TILES: tl.constexpr, BLOCK_Q: tl.constexpr, ROWS: tl.constexpr, BLOCK_S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    first_row, kv_head = tl.program_id(0) * ROWS, tl.program_id(1)
    request = Request(*load_record(requests_ptr + tl.program_id(2) * 4))
    dependent_launch.wait_with(request[0] + request[1] + request[2] + request[3], PDL)
    dependent_launch.release(PDL)
    if (request.num_splits < 2) | (first_row >= request.query_len * GROUP):
        return

    row, channel = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, D)[None, :]
    live = row < request.query_len * GROUP
    first_tile = request.first_partial.to(tl.int64) * Q_TILES + kv_head * Q_TILES_PER_KV_HEAD
    m_i, l_i = tl.full([ROWS, 1], LOWEST, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    acc = tl.zeros([ROWS, D], tl.float32)
    for start in range(0, request.num_splits, BLOCK_S):
        # Each split is a tensor of its own, so that no sum crosses threads.
        partials = ()  # type: tuple[tl.tensor, ...]
        lses, m_new = partials, m_i
        for i in tl.static_range(BLOCK_S):
            index = (first_tile + (start + i) * Q_TILES) * BLOCK_Q + row
            exists = live & (start + i < request.num_splits)
            partials += (tl.load(partials_ptr + index * D + channel, exists, 0.0),)
            lses += (tl.load(partial_lse_ptr + index, exists, float("-inf")),)
            m_new = tl.maximum(m_new, lses[i])
        alpha, m_i = tl.exp2(m_i - m_new), m_new
        acc, l_i = acc * alpha, l_i * alpha
        for i in tl.static_range(BLOCK_S):
            weight = tl.exp2(lses[i] - m_i)
            acc, l_i = acc + weight * partials[i], l_i + weight
    token, head = request.first_token + row // GROUP, kv_head * GROUP + row % GROUP
    out_ptrs, l_i = out_ptr + token * out_token_stride + head * SIZE, tl.maximum(l_i, 1e-30)
    tl.store(out_ptrs + channel, acc * (1 / l_i), mask=live & (channel < SIZE))
    tiling: tl.constexpr = QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q)
    store_lse(lse_ptr, m_i + tl.log2(l_i), token, head, live, tiling)


def merge_rows(
    out: torch.Tensor, lse: torch.Tensor | None, requests: torch.Tensor, num_reqs: int,
    scratch: Scratch, geometry: Geometry, many_splits: bool,
) -> None:  # fmt: skip
    """A thread holds 4 channels of 16 splits at once, or 16 channels of 4."""
    pdl, size = dependent_launch.is_available(), scratch.partials.shape[-1]
    rows, splits = (512 // size, 16) if many_splits else (2048 // size, 4)
    _merge_rows_kernel[triton.cdiv(geometry.query_rows, rows), geometry.kv_heads, num_reqs](
        out, out.stride(0), lse, requests, scratch.partials, scratch.lse, SIZE=geometry.value_size,
        D=size, ROWS=rows, BLOCK_S=splits, PDL=pdl, launch_pdl=pdl, **geometry.constants,
    )  # fmt: skip
