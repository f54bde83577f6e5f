"""Each new token's place in its sequence, and which mean key it takes.

Under M-RoPE an image takes fewer rotary positions than tokens, so the text after it is turned as if
it stood earlier. A span of tokens then takes the mean of an earlier span. That *shift* is stored in
each token's header, so a page still says all that its reader needs.
"""

import torch
import triton
import triton.language as tl

from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.quarters import GROUP_TOKENS, MEAN_SPAN


@triton.jit
def _positions_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, positions_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    req = tl.program_id(0)
    first, last = tl.load(query_start_loc_ptr + req), tl.load(query_start_loc_ptr + req + 1)
    offset = tl.load(seq_lens_ptr + req) - last
    for start in range(first, last, BLOCK):
        token = start + tl.arange(0, BLOCK)
        position_ptrs, position = positions_ptr + token, tl.maximum(token + offset, 0)
        tl.store(position_ptrs, position, mask=token < last)


def find_positions(
    query_start_loc: torch.Tensor, seq_lens: torch.Tensor, positions: torch.Tensor
) -> None:
    """Each new token's place in its sequence. The model's own positions differ around images."""
    _positions_kernel[(len(seq_lens),)](query_start_loc, seq_lens, positions, BLOCK=256)


@triton.jit(do_not_specialize=["table_row_stride"], do_not_specialize_on_alignment=["rotary_ptr"])
def _shifts_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, rotary_ptr: tl.tensor | None,
    block_table_ptr: tl.tensor, cache_ptr: tl.tensor, shifts_ptr: tl.tensor,
    table_row_stride: tl.tensor, cache_block_stride: tl.tensor,
    D: tl.constexpr, KEY_BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    req = tl.program_id(0).to(tl.int64)
    first, last = tl.load(query_start_loc_ptr + req), tl.load(query_start_loc_ptr + req + 1)
    context = tl.maximum(tl.load(seq_lens_ptr + req) - (last - first), 0)
    # A span that an earlier step began keeps its shift.
    begun, before = (last > first) & (context % MEAN_SPAN > 0), tl.maximum(context - 1, 0)
    block = tl.load(block_table_ptr + req * table_row_stride + before // BLOCK_SIZE, begun, 0)
    page_ptr = cache_ptr + block.to(tl.int64) * cache_block_stride
    _, _, header_ptr = quarters.locate(page_ptr, before % BLOCK_SIZE, D, KEY_BITS)
    kept = tl.load(header_ptr + GROUP_TOKENS, mask=begun, other=0) & 255
    for start in range(first, last, BLOCK):
        token = start + tl.arange(0, BLOCK)
        position = context + token - first
        opener = token - position % MEAN_SPAN
        rotary = position
        if rotary_ptr is not None:
            rotary = tl.load(rotary_ptr + opener, mask=(opener >= first) & (token < last), other=0)
        nearest = ((rotary + MEAN_SPAN // 2) // MEAN_SPAN).to(tl.int32)
        shift = tl.minimum(tl.maximum(position // MEAN_SPAN - nearest, 0), 255)
        tl.store(shifts_ptr + token, tl.where(opener >= first, shift, kept), mask=token < last)


def find_shifts(
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    rotary: torch.Tensor | None,  # [tokens]: by which the new keys were turned; else their index
    block_table: torch.Tensor,
    cache: CodedCache,  # Of any layer of that table.
    shifts: torch.Tensor,
) -> None:
    """Each new token's shift: to the mean that is nearest to its span's first rotary position."""
    _shifts_kernel[(len(seq_lens),)](
        query_start_loc, seq_lens, rotary, block_table, cache.pages, shifts, block_table.stride(0),
        cache.pages.stride(0), D=cache.form.head_size, KEY_BITS=cache.form.key_bits,
        BLOCK_SIZE=cache.pages.shape[2], BLOCK=256,
    )  # fmt: skip
