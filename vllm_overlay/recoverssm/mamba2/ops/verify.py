"""Verify: every token's output from one read of the state, and the records for the commit.

With S the state after the pending records, and g the log decay since the row's start:

    y_t = exp(g_t) S C_t + sum(exp(g_t - g_s) (B_s . C_t) dt_s x_s, s <= t) + D x_t
"""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.recoverssm.mamba2.ops.decode import _mamba2_decode_kernel
from vllm_overlay.recoverssm.mamba2.ops.tensors import Tokens, Weights
from vllm_overlay.recoverssm.ops import projection, rings
from vllm_overlay.recoverssm.ops.softplus import softplus
from vllm_overlay.recoverssm.ops.tensors import Records, VerifyRows


@triton.jit
def _mamba2_verify_kernel(
    xbc_ptr: tl.tensor, dt_ptr: tl.tensor, a_ptr: tl.tensor, d_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor, states_ptr: tl.tensor, query_start_loc_ptr: tl.tensor,
    blocks_ptr: tl.tensor, rings_ptr: tl.tensor, count_ptr: tl.tensor, updates_ptr: tl.tensor,
    keys_ptr: tl.tensor, decays_ptr: tl.tensor, out_ptr: tl.tensor, xbc_row_stride: tl.tensor,
    dt_row_stride: tl.tensor, block_stride: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    head, tile, first_row = tl.program_id(0) // TILES, tl.program_id(0) % TILES, tl.program_id(1)
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    group, record_ptrs = head // (HV // H), (updates_ptr, keys_ptr, decays_ptr)
    iterations = 1  # A constant, so that no loop is left.
    if count_ptr is not None:
        iterations = tl.cdiv(tl.load(count_ptr) - first_row, tl.num_programs(1))
    for iteration in tl.range(0, iterations, disable_licm=True):
        row = first_row + iteration * tl.num_programs(1)
        first = tl.load(query_start_loc_ptr + row)
        length = tl.minimum(tl.load(query_start_loc_ptr + row + 1) - first, T)
        block = tl.load(blocks_ptr + row).to(tl.int64)
        ring, pending = rings.load_ring(rings_ptr, row)

        step, lanes = tl.arange(0, BLOCK_T), tile * BLOCK_V + tl.arange(0, BLOCK_V)
        is_token, token = step < length, first.to(tl.int64) + step
        values, channels = lanes[:, None], tl.arange(0, K)[None, :]
        inside = is_token[None, :] & rings.in_head(values, V)
        out_ptrs = out_ptr + token[None, :] * (HV * V) + head * V + values
        if (block == 0) | (length == 0):
            tl.store(out_ptrs, 0.0, mask=inside)
        else:
            state_ptr = states_ptr + block * block_stride + head * (V * K)
            token_ptrs = xbc_ptr + token * xbc_row_stride
            x = tl.load(token_ptrs[None, :] + head * V + values, mask=inside, other=0.0)
            dt = tl.load(dt_ptr + token * dt_row_stride + head, mask=is_token, other=0.0)
            b_ptrs = token_ptrs + HV * V + group * K
            B = tl.load(b_ptrs[:, None] + channels, mask=is_token[:, None], other=0.0)
            C = tl.load(b_ptrs[:, None] + H * K + channels, mask=is_token[:, None], other=0.0)
            A, D = tl.load(a_ptr + head).to(tl.float32), tl.load(d_ptr + head).to(tl.float32)
            dt_bias = tl.load(dt_bias_ptr + head).to(tl.float32)
            # The records' loads are under way while the state is read.
            records = rings.load_records(record_ptrs, ring, pending, head, lanes, H, HV, K, V, T)
            c_ptrs, is_c = b_ptrs[None, :] + H * K, is_token[None, :]
            past = projection.project(state_ptr, c_ptrs, is_c, values, V, K, BLOCK_K, STAGES)
            past = projection.add_records(past, c_ptrs, is_c, records, pending, ring[1] > T)

            dt = tl.where(is_token, softplus(dt.to(tl.float32) + dt_bias), 0.0)
            log_decay, update = dt * A, dt[None, :] * x.to(tl.float32)
            output = D * x.to(tl.float32) + _within_row(B, C, update, log_decay, T)
            record = rings.record_index(ring, pending + step, head, HV, T)
            tl.store(updates_ptr + record[None, :] * V + values, update, mask=inside)
            if tile == 0:
                tl.store(decays_ptr + record, tl.exp(log_decay), mask=is_token)
                if head % (HV // H) == 0:
                    key_record = rings.record_index(ring, pending + step, group, H, T)[:, None]
                    tl.store(keys_ptr + key_record * K + channels, B, mask=is_token[:, None])

            output += tl.exp(tl.cumsum(log_decay))[None, :] * past
            tl.store(out_ptrs, output, mask=inside)


@triton.jit
def _within_row(
    B: tl.tensor, C: tl.tensor, update: tl.tensor, log_decay: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    """Return what the row's own updates [values, tokens] add to its outputs."""
    step = tl.arange(0, B.shape[0])
    # [s, t]: the decay from token s to token t, summed term by term so that nothing cancels.
    between = tl.exp(tl.cumsum(tl.where(step[:, None] < step[None, :], log_decay[None, :], 0.0), 1))
    to_outputs = tl.dot(B, tl.trans(C)) * between
    output = tl.zeros_like(update)
    for s in tl.static_range(T):
        own = tl.sum(tl.where(step[None, :] == s, update, 0.0), axis=1)[:, None]
        to_output = tl.sum(tl.where(step[:, None] == s, to_outputs, 0.0), axis=0)[None, :]
        # Selected, not multiplied by zero: a draft that is not finite must spare earlier tokens.
        output = tl.where(step[None, :] >= s, output + own * to_output, output)
    return output


def mamba2_verify(
    tokens: Tokens,
    weights: Weights,
    states: torch.Tensor,  # [blocks, HV, V, K]
    rows: VerifyRows,
    records: Records,
    out: torch.Tensor,  # [tokens, HV, V]
    *,
    block_k: int = 32,
    stages: int = 3,
    block_v: int | None = None,
    warps: int | None = None,
    registers: int = 255,
) -> None:
    """Write the outputs and the records of each row. A row with block 0 gets zeros."""
    _, heads, head_size, state_size = states.shape
    assert states.stride()[1:] == (head_size * state_size, state_size, 1) and out.is_contiguous()
    assert tokens.xbc.stride(1) == tokens.dt.stride(1) == 1 and rows.blocks.is_contiguous()
    pdl, query_len = dependent_launch.is_available(), records.max_query_len
    widest = max(16, triton.next_power_of_2(head_size))
    if query_len == 1:
        kernel, tuning = _mamba2_decode_kernel, dict(BLOCK_K=min(block_k, state_size))
        # A thread holds 128 elements of the state.
        block_v = block_v or min(widest, 16384 // state_size)
        warps = warps or max(1, block_v * state_size // 4096)
        if state_size * states.itemsize <= 256 and rows.count is None:
            registers = min(registers, 128)  # These suffice, and twice the programs then fit.
    else:
        kernel, lanes = _mamba2_verify_kernel, max(4, triton.next_power_of_2(query_len))
        # Every tile repeats the work on B and C, so a head is split only where registers run out.
        block_v, warps = block_v or min(widest, 512 // lanes), warps or 2
        block_k = min(block_k, state_size, projection.LARGEST_TILE // block_v)
        # 8 is the narrowest product that tensor cores have.
        tuning = dict(T=query_len, BLOCK_T=max(8, lanes), BLOCK_K=block_k, STAGES=stages)
    kernel[heads * triton.cdiv(head_size, block_v), len(rows.blocks)](
        xbc_ptr=tokens.xbc, dt_ptr=tokens.dt, a_ptr=weights.A, d_ptr=weights.D,
        dt_bias_ptr=weights.dt_bias, states_ptr=states, query_start_loc_ptr=rows.query_start_loc,
        blocks_ptr=rows.blocks, rings_ptr=rows.rings, count_ptr=rows.count,
        updates_ptr=records.updates, keys_ptr=records.keys, decays_ptr=records.decays, out_ptr=out,
        xbc_row_stride=tokens.xbc.stride(0), dt_row_stride=tokens.dt.stride(0),
        block_stride=states.stride(0), H=records.keys.shape[1], HV=heads, K=state_size, V=head_size,
        BLOCK_V=block_v, **tuning, PDL=pdl, launch_pdl=pdl, num_warps=warps,
        num_stages=1, maxnreg=registers,
    )  # fmt: skip
