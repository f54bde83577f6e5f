"""Cached context as dense keys and values, a bounded chunk at a time, for prefill."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_overlay.common.attention.ops.paging import find_request
from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN

_TILE = 16
# FlashAttention 3 and 4 read the whole of a request's last tile, which is no longer than this.
# They weigh the excess by 0, so a NaN there would reach the output.
_EXCESS = tl.constexpr(256)


@dataclass(frozen=True)
class ContextChunk:
    """Consecutive requests, each with one piece of its context. A piece may be empty."""

    first_req: int
    starts: list[int]
    lengths: list[int]


def cut_into_chunks(contexts: Sequence[int], capacity: int) -> list[ContextChunk]:
    """Cover every request's context with chunks of at most `capacity` tokens."""
    chunks: list[ContextChunk] = []
    room = 0
    for req, context in enumerate(contexts):
        start = 0
        while start < context:
            if room == 0:
                chunks.append(ContextChunk(req, [], []))
                room = capacity
            chunk, length = chunks[-1], min(room, context - start)
            skipped = [0] * (req - chunk.first_req - len(chunk.starts))
            chunk.starts.extend([*skipped, start])
            chunk.lengths.extend([*skipped, length])
            start, room = start + length, room - length
    return chunks


@triton.jit
def _load_vectors(
    word_ptrs: tl.tensor, header: tl.tensor, mask: tl.tensor,
    Q: tl.constexpr, BITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """As the reference's `Codes.dequantize`: scale * (codes - zero)."""
    scale, zero, _ = quarters.read_header(header, BITS)
    word_ptrs = word_ptrs[None, :] + tl.arange(0, Q)[:, None]
    words = tl.load(word_ptrs, mask=mask[None, :], other=0)
    if BITS == 4:
        c0, c1, c2, c3 = words & 15, words >> 4 & 15, words >> 8 & 15, words >> 12 & 15
    else:
        more = tl.load(word_ptrs + Q, mask=mask[None, :], other=0)
        c0, c1, c2, c3 = words & 255, more & 255, words >> 8 & 255, more >> 8 & 255
    scale, zero = scale[None, :], zero[None, :]
    return scale * (c0 - zero), scale * (c1 - zero), scale * (c2 - zero), scale * (c3 - zero)


@triton.jit
def _dequantize_tokens(
    table_ptrs: tl.tensor, position: tl.tensor, place: tl.tensor, mask: tl.tensor, layer: tl.tuple,
    HEADS: tl.constexpr, D: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantize positions in sequences to places in the buffer, for grid axis 1's KV head."""
    Q: tl.constexpr = D // 4
    keys_ptr, values_ptr, cache_ptr, key_gain_ptr, key_means_ptr, spans, strides = layer
    cache_block_stride, cache_head_stride = strides
    head = tl.program_id(1).to(tl.int64)
    block = tl.load(table_ptrs + position // BLOCK_SIZE, mask=mask, other=0)
    page_ptrs = cache_ptr + block.to(tl.int64) * cache_block_stride + head * cache_head_stride
    key_ptrs, value_ptrs, header_ptrs = quarters.locate(
        page_ptrs, position % BLOCK_SIZE, D, KEY_BITS
    )
    target = ((place * HEADS + head) * D)[:, None] + tl.arange(0, D)[None, :]

    header = tl.load(header_ptrs, mask=mask, other=0)
    value_header = tl.load(header_ptrs + GROUP_TOKENS, mask=mask, other=0)
    _, _, share = quarters.read_header(header, KEY_BITS)
    span = tl.maximum(position // MEAN_SPAN - (value_header & 255), 0)
    share, span = share[None, :], tl.minimum(span, spans - 1)
    x0, x1, x2, x3 = _load_vectors(key_ptrs, header, mask, Q, KEY_BITS)
    m0, m1, m2, m3 = quarters.load(key_means_ptr + (span * HEADS + head) * D, mask, Q)
    x0, x1, x2, x3 = quarters.rotate_back(
        x0 + share * m0, x1 + share * m1, x2 + share * m2, x3 + share * m3
    )
    gain = tl.load(key_gain_ptr + head * D + tl.arange(0, D)[None, :])
    tl.store(
        keys_ptr + target,
        quarters.saturate(quarters.join(x0, x1, x2, x3) / gain, keys_ptr),
        mask=mask[:, None],
    )

    x0, x1, x2, x3 = _load_vectors(value_ptrs, value_header, mask, Q, 4)
    x0, x1, x2, x3 = quarters.rotate_back(x0, x1, x2, x3)
    tl.store(
        values_ptr + target,
        quarters.saturate(quarters.join(x0, x1, x2, x3), values_ptr),
        mask=mask[:, None],
    )


@triton.jit(do_not_specialize_on_alignment=["block_table_ptr", "starts_ptr", "offsets_ptr"])
def _dequantize_kernel(
    keys_ptr: tl.tensor, values_ptr: tl.tensor, cache_ptr: tl.tensor, block_table_ptr: tl.tensor,
    starts_ptr: tl.tensor, offsets_ptr: tl.tensor, key_gain_ptr: tl.tensor,
    key_means_ptr: tl.tensor, spans: tl.tensor, cache_block_stride: tl.tensor,
    cache_head_stride: tl.tensor, block_table_row_stride: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of tokens, KV heads, requests)."""
    req = tl.program_id(2).to(tl.int64)
    offset = tl.load(offsets_ptr + req)
    length = tl.load(offsets_ptr + req + 1) - offset
    if tl.program_id(0) * TILE >= length:
        return
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    strides = cache_block_stride, cache_head_stride
    _dequantize_tokens(
        block_table_ptr + req * block_table_row_stride, tl.load(starts_ptr + req) + index,
        offset + index, index < length,
        (keys_ptr, values_ptr, cache_ptr, key_gain_ptr, key_means_ptr, spans, strides),
        HEADS, D, KEY_BITS, BLOCK_SIZE,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["num_reqs", "capacity", "block_table_row_stride"],
    do_not_specialize_on_alignment=["block_table_ptr", "seq_lens_ptr", "query_offsets_ptr"],
)
def _dequantize_ends_kernel(
    keys_ptr: tl.tensor, values_ptr: tl.tensor, cache_ptr: tl.tensor, block_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor, query_offsets_ptr: tl.tensor, offsets_ptr: tl.tensor,
    new_keys_ptr: tl.tensor, new_values_ptr: tl.tensor, key_gain_ptr: tl.tensor,
    key_means_ptr: tl.tensor, num_reqs: tl.tensor, capacity: tl.tensor, spans: tl.tensor,
    cache_block_stride: tl.tensor, cache_head_stride: tl.tensor, block_table_row_stride: tl.tensor,
    new_keys_stride: tl.tensor, new_values_stride: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of the buffer, KV heads)."""
    first, end = tl.load(offsets_ptr) + tl.program_id(0) * TILE, tl.load(offsets_ptr + num_reqs)
    if first >= end + _EXCESS:
        return
    place = first + tl.arange(0, TILE)
    req = find_request(offsets_ptr, num_reqs, place)
    from_end = tl.load(offsets_ptr + req + 1) - place
    token = tl.load(query_offsets_ptr + req + 1) - from_end
    cached = token < tl.load(query_offsets_ptr + req)

    channel = tl.program_id(1) * D + tl.arange(0, D)[None, :]
    target = place.to(tl.int64)[:, None] * (HEADS * D) + channel
    token, new = token.to(tl.int64)[:, None], (~cached & (place < end))[:, None]
    keys = tl.load(new_keys_ptr + token * new_keys_stride + channel, mask=new, other=0.0)
    values = tl.load(new_values_ptr + token * new_values_stride + channel, mask=new, other=0.0)
    new_or_excess = (~cached & (place < capacity))[:, None]
    tl.store(keys_ptr + target, keys, mask=new_or_excess)
    tl.store(values_ptr + target, values, mask=new_or_excess)
    if tl.max(cached.to(tl.int32)) > 0:
        strides = cache_block_stride, cache_head_stride
        _dequantize_tokens(
            block_table_ptr + req.to(tl.int64) * block_table_row_stride,
            tl.load(seq_lens_ptr + req) - from_end, place, cached,
            (keys_ptr, values_ptr, cache_ptr, key_gain_ptr, key_means_ptr, spans, strides),
            HEADS, D, KEY_BITS, BLOCK_SIZE,
        )  # fmt: skip


def _arguments(
    cache: CodedCache, block_table: torch.Tensor, buffer: torch.Tensor
) -> dict[str, object]:
    assert buffer.is_contiguous()
    return cache.arguments | {
        "keys_ptr": buffer[0], "values_ptr": buffer[1], "block_table_ptr": block_table,
        "block_table_row_stride": block_table.stride(0), "TILE": _TILE,
        "num_warps": max(2, cache.form.head_size // 64),
    }  # fmt: skip


def dequantize(
    cache: CodedCache,
    block_table: torch.Tensor,  # Of the chunk's requests.
    starts: torch.Tensor,  # [requests]: where each piece starts in its sequence
    offsets: torch.Tensor,  # [requests + 1]: and in the buffer
    max_len: int,
    buffer: torch.Tensor,  # [2, capacity, KV heads, D]: keys, then values
) -> None:
    _dequantize_kernel[triton.cdiv(max_len, _TILE), buffer.shape[2], len(starts)](
        starts_ptr=starts, offsets_ptr=offsets, **_arguments(cache, block_table, buffer)
    )


def dequantize_ends(
    cache: CodedCache,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,  # [requests], with the new tokens
    query_offsets: torch.Tensor,  # [requests + 1]: of the new tokens
    offsets: torch.Tensor,  # [requests + 1]: in the buffer
    new: tuple[torch.Tensor, torch.Tensor],  # Keys and values, each [tokens, KV heads, D]
    buffer: torch.Tensor,
) -> None:
    """Fill each request's part with the end of its sequence: cached tokens, then the new ones.

    Zeros follow the last request. The launch depends on no length, so a graph may capture it.
    """
    capacity, heads, size = buffer.shape[1:]
    assert all(x.stride(2) == 1 and (x.stride(1) == size or heads == 1) for x in new)
    _dequantize_ends_kernel[triton.cdiv(capacity, _TILE), heads](
        seq_lens_ptr=seq_lens, query_offsets_ptr=query_offsets, offsets_ptr=offsets,
        new_keys_ptr=new[0], new_values_ptr=new[1], num_reqs=len(seq_lens), capacity=capacity,
        new_keys_stride=new[0].stride(0), new_values_stride=new[1].stride(0),
        **_arguments(cache, block_table, buffer),
    )  # fmt: skip
