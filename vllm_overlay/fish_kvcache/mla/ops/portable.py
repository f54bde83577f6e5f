"""The attention kernel in plain Triton, for GPUs other than Hopper and for the interpreter."""

import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.fish_kvcache.mla.ops.work_items import TILE, load_item, tile_at

LAUNCH = {"num_warps": 8, "num_stages": 2}
# It takes half a q tile and half a key tile at a time, which fit in any GPU's shared memory.
_ROWS, _KEYS = tl.constexpr(32), tl.constexpr(TILE.value // 2)


@triton.jit(
    do_not_specialize=["table_row_stride", "num_tokens"],
    do_not_specialize_on_alignment=["block_table_ptr", "q_scale_ptr", "k_scale_ptr"],
)
def attention_kernel(
    cache_ptr: tl.tensor, cache_block_stride: tl.tensor, cache_token_stride: tl.tensor,
    q_ptr: tl.tensor, q_token_stride: tl.tensor, q_head_stride: tl.tensor,
    q_rope_ptr: tl.tensor, q_rope_token_stride: tl.tensor, q_rope_head_stride: tl.tensor,
    block_table_ptr: tl.tensor, table_row_stride: tl.tensor, items_ptr: tl.tensor,
    grouped_tokens_ptr: tl.tensor, num_tokens: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    scale: tl.tensor, q_scale_ptr: tl.tensor, k_scale_ptr: tl.tensor,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    k_scale = 1.0
    if k_scale_ptr is not None:
        k_scale = tl.load(k_scale_ptr)
        scale *= tl.load(q_scale_ptr) * k_scale
    latent, rope = tl.arange(0, LATENT), tl.arange(0, ROPE)
    item = load_item(items_ptr, tl.program_id(0))
    while item.tiles > 0:
        table_row_ptr = block_table_ptr + item.req.to(tl.int64) * table_row_stride
        for first_lane in range(0, item.rows, _ROWS):
            lane = first_lane + tl.arange(0, _ROWS)[:, None]
            real, head = lane < item.rows, (item.first_row + lane) % HEADS
            token = (item.first_row + lane) // HEADS
            visible = tl.minimum(token + item.causal_offset, item.kv_len)
            grouped = real & (token >= num_tokens)
            source = tl.load(grouped_tokens_ptr + token - num_tokens, grouped)
            token = tl.where(grouped, source, token).to(tl.int64)
            row_ptrs = q_ptr + token * q_token_stride + head * q_head_stride
            q = tl.load(row_ptrs + latent, real, 0.0).to(dtype)
            row_ptrs = q_rope_ptr + token * q_rope_token_stride + head * q_rope_head_stride
            q_rope = tl.load(row_ptrs + rope, real, 0.0).to(dtype)

            peak, total = tl.full([_ROWS, 1], -1e30, tl.float32), tl.zeros([_ROWS, 1], tl.float32)
            acc = tl.zeros([_ROWS, LATENT], tl.float32)
            for step in range(2 * item.tiles):
                first = tile_at(item, step // 2) * TILE
                block = tl.load(table_row_ptr + first // BLOCK_SIZE).to(tl.int64)
                position = first + step % 2 * _KEYS + tl.arange(0, _KEYS)
                slot, cached = position[:, None] % BLOCK_SIZE, position[:, None] < item.kv_len
                key_ptrs = cache_ptr + block * cache_block_stride + slot * cache_token_stride
                values = tl.load(key_ptrs + latent, cached, 0.0).to(dtype)
                k_rope = tl.load(key_ptrs + LATENT + rope, cached, 0.0).to(dtype)
                scores = tl.dot(q, values.T, tl.dot(q_rope, k_rope.T)) * scale
                scores = tl.where(position < visible, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))
                weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
                peak, total = new_peak, total * decay + tl.sum(weights, axis=1, keep_dims=True)
                acc = tl.dot(weights.to(dtype), values, acc * decay)

            total = tl.maximum(total, 1e-30)  # A split may lie wholly after a row's token.
            out_row = (item.out_row + lane).to(tl.int64)
            tl.store(out_ptr + out_row * LATENT + latent, acc * (k_scale / total), real)
            tl.store(lse_ptr + out_row, peak + tl.log2(total), real)
        item = load_item(items_ptr, item.next)
