"""Verify without drafts. With one token a row, plain multiplies keep up with memory."""

import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.recoverssm.gdn.ops import gates as gating
from vllm_overlay.recoverssm.ops import projection, rings


@triton.jit
def _gdn_decode_kernel(
    qkv_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor, states_ptr: tl.tensor, query_start_loc_ptr: tl.tensor,
    blocks_ptr: tl.tensor, rings_ptr: tl.tensor, count_ptr: tl.tensor, updates_ptr: tl.tensor,
    keys_ptr: tl.tensor, decays_ptr: tl.tensor, out_ptr: tl.tensor, gate_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor, qkv_row_stride: tl.tensor, a_row_stride: tl.tensor,
    b_row_stride: tl.tensor, gate_row_stride: tl.tensor, block_stride: tl.tensor,
    beta_scale: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr,
    SIGMOID: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head, first_row = tl.program_id(0), tl.program_id(1)
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    key_head, record_ptrs = head // (HV // H), (updates_ptr, keys_ptr, decays_ptr)
    iterations = 1  # A constant, so that no loop is left.
    if count_ptr is not None:
        iterations = tl.cdiv(tl.load(count_ptr) - first_row, tl.num_programs(1))
    for iteration in tl.range(0, iterations, disable_licm=True):
        row = first_row + iteration * tl.num_programs(1)
        token = tl.load(query_start_loc_ptr + row).to(tl.int64)
        is_token = tl.load(query_start_loc_ptr + row + 1) > token
        block = tl.load(blocks_ptr + row).to(tl.int64)
        ring, pending = rings.load_ring(rings_ptr, row)
        values, channels = tl.arange(0, V), tl.arange(0, K)
        out_ptrs = out_ptr + (token * HV + head) * V + values
        if block == 0:
            tl.store(out_ptrs, 0.0, mask=is_token)
        else:
            state_ptr = states_ptr + block * block_stride + head * (V * K)
            tiles = projection.load_tiles(state_ptr, values, V, K, BLOCK_K)
            q_ptr = qkv_ptr + token * qkv_row_stride + key_head * K
            q, k = tl.load(q_ptr + channels), tl.load(q_ptr + H * K + channels)
            v = tl.load(qkv_ptr + token * qkv_row_stride + 2 * H * K + head * V + values)
            gate = tl.load(gate_ptr + token * gate_row_stride + head * V + values)
            a = tl.load(a_ptr + token * a_row_stride + head)
            b = tl.load(b_ptr + token * b_row_stride + head)
            a_log, dt_bias = tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head)
            weight = tl.load(norm_weight_ptr + values)
            records = rings.load_records(record_ptrs, ring, pending, head, values, H, HV, K, V, 1)
            on_query = projection.multiply(tiles, records, q_ptr)
            on_key = projection.multiply(tiles, records, q_ptr + H * K)

            q32, k32 = q.to(tl.float32), k.to(tl.float32)
            q_scale = tl.rsqrt(tl.sum(q32 * q32) + 1e-6) * K**-0.5
            k_scale = tl.rsqrt(tl.sum(k32 * k32) + 1e-6)
            decay = tl.exp(gating.log_decay(a, a_log, dt_bias))
            beta = beta_scale * tl.sigmoid(b.to(tl.float32))
            update = beta * k_scale * (v.to(tl.float32) - k_scale * decay * on_key)
            output = q_scale * (decay * on_query + tl.sum(q32 * k32) * update)
            tl.store(out_ptrs, gating.gated_norm(output, gate, weight, eps, 0, SIGMOID))
            record = rings.record_index(ring, pending, head, HV, 1)
            tl.store(updates_ptr + record * V + values, update)
            tl.store(decays_ptr + record, decay)
            if head % (HV // H) == 0:
                key_record = rings.record_index(ring, pending, key_head, H, 1)
                tl.store(keys_ptr + key_record * K + channels, k)
