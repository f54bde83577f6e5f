"""Attention on dense keys and values, for a head size that the GPU's FlashAttention lacks."""

import torch
import triton
import triton.language as tl

from vllm_overlay.common.attention.ops.paging import find_request
from vllm_overlay.common.attention.ops.softmax import add_tile
from vllm_overlay.common.attention.ops.variants import LOG2_E, LOWEST
from vllm_overlay.common.gpu import H100, gpu_limits

_MAX_CHANNELS = 256


@triton.jit(do_not_specialize=["num_reqs", "tokens", "causal"])
def _dense_kernel(
    query_ptr: tl.tensor, keys_ptr: tl.tensor, values_ptr: tl.tensor, out_ptr: tl.tensor,
    lse_ptr: tl.tensor, query_offsets_ptr: tl.tensor, key_offsets_ptr: tl.tensor,
    scale: tl.tensor, num_reqs: tl.tensor, tokens: tl.tensor, causal: tl.tensor,
    query_row_stride: tl.tensor, query_head_stride: tl.tensor, keys_row_stride: tl.tensor,
    values_row_stride: tl.tensor, out_row_stride: tl.tensor,
    GROUP: tl.constexpr, D: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_Q: tl.constexpr,
    TILE: tl.constexpr, SOFT_CAP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (slices of the value's channels by heads, tiles of query tokens).

    A program takes its tile's requests one by one, so the grid does not depend on their lengths.
    """
    head = (tl.program_id(0) // (D // CHANNELS)).to(tl.int64)
    channel = tl.program_id(0) % (D // CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_Q  # The longest work starts first.
    token, whole = first + tl.arange(0, BLOCK_Q), tl.arange(0, D)[None, :]
    query_ptrs = query_ptr + token.to(tl.int64) * query_row_stride + head * query_head_stride
    query = tl.load(query_ptrs[:, None] + whole, mask=(token < tokens)[:, None], other=0.0)
    cursor = tl.maximum(first, tl.load(query_offsets_ptr))
    while cursor < tl.minimum(first + BLOCK_Q, tl.load(query_offsets_ptr + num_reqs)):
        req = find_request(query_offsets_ptr, num_reqs, cursor)
        query_end = tl.load(query_offsets_ptr + req + 1)
        start, end = tl.load(key_offsets_ptr + req), tl.load(key_offsets_ptr + req + 1)
        live = (token >= cursor) & (token < query_end)
        visible = end - causal * tl.maximum(query_end - 1 - token, 0)
        end -= causal * tl.maximum(query_end - first - BLOCK_Q, 0)
        m_i, l_i = tl.full([BLOCK_Q], LOWEST, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
        acc = tl.zeros([BLOCK_Q, CHANNELS], tl.float32)
        for position in tl.range(start, end, TILE, num_stages=2):
            seen = position + tl.arange(0, TILE)
            place, mask = seen.to(tl.int64)[:, None], (seen < end)[:, None]
            key_ptrs = keys_ptr + place * keys_row_stride + head // GROUP * D + whole
            value_ptrs = values_ptr + place * values_row_stride + head // GROUP * D + channel
            keys = tl.load(key_ptrs, mask=mask, other=0.0)
            values = tl.load(value_ptrs, mask=mask, other=0.0)
            m_i, l_i, acc = add_tile(
                tl.dot(query, tl.trans(keys)), scale, visible[:, None] - position,
                position + TILE + BLOCK_Q > end, values, m_i, l_i, acc, SOFT_CAP, True,
            )  # fmt: skip
        l_i = tl.where(l_i == 0, 1.0, l_i)
        out_ptrs = (out_ptr + token.to(tl.int64) * out_row_stride + head * D)[:, None] + channel
        tl.store(out_ptrs, acc * (1 / l_i)[:, None], mask=live[:, None])
        lse = (m_i + tl.log2(l_i)) * (1 / LOG2_E)
        tl.store(lse_ptr + head * tokens + token, lse, mask=live)
        cursor = query_end


def attend(
    query: torch.Tensor,  # [tokens, heads, D]
    keys: torch.Tensor,  # [other tokens, KV heads, D]
    values: torch.Tensor,
    out: torch.Tensor,
    query_offsets: torch.Tensor,  # [requests + 1]
    key_offsets: torch.Tensor,
    scale: float,
    *,
    causal: bool,  # A request's queries are then its last tokens.
    soft_cap: float = 0.0,
) -> torch.Tensor:
    """Write `out`, and return the natural lse [heads, tokens]."""
    tokens, heads, size = query.shape
    assert query.stride(2) == 1 and out.stride()[1:] == (size, 1)
    assert keys.stride()[1:] == values.stride()[1:] == (size, 1) or keys.shape[1] == 1
    channels = min(size, _MAX_CHANNELS)
    block_q = 64 if gpu_limits(query.device).shared_bytes >= H100.shared_bytes else 32
    lse = query.new_empty(heads, tokens, dtype=torch.float32)
    _dense_kernel[heads * size // channels, triton.cdiv(tokens, block_q)](
        query, keys, values, out, lse, query_offsets, key_offsets, scale * LOG2_E.value,
        len(query_offsets) - 1, tokens, int(causal), query.stride(0), query.stride(1),
        keys.stride(0), values.stride(0), out.stride(0), GROUP=heads // keys.shape[1], D=size,
        CHANNELS=channels, BLOCK_Q=block_q, TILE=block_q // 2, SOFT_CAP=soft_cap * LOG2_E.value,
    )  # fmt: skip
    return lse
