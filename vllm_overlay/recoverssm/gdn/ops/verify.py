"""Verify: every token's output from one read of the state, and the records for the commit."""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.recoverssm.gdn.ops import gates as gating
from vllm_overlay.recoverssm.gdn.ops.tensors import GatedNorm, Gates, Tokens
from vllm_overlay.recoverssm.ops import projection, rings
from vllm_overlay.recoverssm.ops.tensors import Records, VerifyRows


@triton.jit
def _inverse_norms(vectors: tl.tensor) -> tl.tensor:
    """Return [1, tokens] for vectors [tokens, K]."""
    vectors = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(vectors * vectors, axis=1) + 1e-6)[None, :]


@triton.jit
def _gdn_verify_kernel(
    qkv_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor, states_ptr: tl.tensor, query_start_loc_ptr: tl.tensor,
    blocks_ptr: tl.tensor, rings_ptr: tl.tensor, count_ptr: tl.tensor, updates_ptr: tl.tensor,
    keys_ptr: tl.tensor, decays_ptr: tl.tensor, out_ptr: tl.tensor, gate_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor, qkv_row_stride: tl.tensor, a_row_stride: tl.tensor,
    b_row_stride: tl.tensor, gate_row_stride: tl.tensor, block_stride: tl.tensor,
    beta_scale: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr, SIGMOID: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    # The recurrence only ever multiplies the state by a key or a query. So we project the state on
    # the row's keys and queries once, and add each token's update to those small projections.
    head, first_row = tl.program_id(0), tl.program_id(1)
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    key_head, record_ptrs = head // (HV // H), (updates_ptr, keys_ptr, decays_ptr)
    iterations = 1  # A constant, so that no loop is left.
    if count_ptr is not None:
        iterations = tl.cdiv(tl.load(count_ptr) - first_row, tl.num_programs(1))
    for iteration in tl.range(0, iterations, disable_licm=True):
        row = first_row + iteration * tl.num_programs(1)
        first = tl.load(query_start_loc_ptr + row)
        length = tl.minimum(tl.load(query_start_loc_ptr + row + 1) - first, T)
        block = tl.load(blocks_ptr + row).to(tl.int64)
        ring, pending = rings.load_ring(rings_ptr, row)

        step = tl.arange(0, BLOCK_T)
        is_token, token = step < length, first.to(tl.int64) + step
        values, channels = tl.arange(0, V)[:, None], tl.arange(0, K)[None, :]
        out_ptrs = out_ptr + token[None, :] * (HV * V) + head * V + values
        if (block == 0) | (length == 0):
            tl.store(out_ptrs, 0.0, mask=is_token[None, :])
        else:
            state_ptr = states_ptr + block * block_stride + head * (V * K)
            token_ptrs = qkv_ptr + token * qkv_row_stride
            v_ptrs = token_ptrs[None, :] + 2 * H * K + head * V + values
            v = tl.load(v_ptrs, mask=is_token[None, :], other=0.0)
            gate_ptrs = gate_ptr + token[None, :] * gate_row_stride + head * V + values
            gate = tl.load(gate_ptrs, mask=is_token[None, :], other=0.0)
            a = tl.load(a_ptr + token * a_row_stride + head, mask=is_token, other=0.0)
            b = tl.load(b_ptr + token * b_row_stride + head, mask=is_token, other=0.0)
            a_log, dt_bias = tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head)
            q_ptrs = token_ptrs[:, None] + key_head * K + channels
            q = tl.load(q_ptrs, mask=is_token[:, None], other=0.0)
            k = tl.load(q_ptrs + H * K, mask=is_token[:, None], other=0.0)

            # Each token's query, then its key.
            line = tl.arange(0, 2 * BLOCK_T)[None, :]
            vector_ptrs = qkv_ptr + first.to(tl.int64) * qkv_row_stride + key_head * K
            vector_ptrs += line // 2 * qkv_row_stride + line % 2 * (H * K)
            is_vector = line // 2 < length
            every = tl.arange(0, V)  # The records' loads are under way while the state is read.
            records = rings.load_records(record_ptrs, ring, pending, head, every, H, HV, K, V, T)
            both = projection.project(
                state_ptr, vector_ptrs, is_vector, values, V, K, BLOCK_K, STAGES
            )
            both = projection.add_records(
                both, vector_ptrs, is_vector, records, pending, ring[1] > T
            )
            on_queries, on_keys = tl.split(tl.reshape(both, [V, BLOCK_T, 2]))

            record = rings.record_index(ring, pending + step, head, HV, T)
            log_decay = tl.where(is_token, gating.log_decay(a, a_log, dt_bias), 0.0)
            tl.store(decays_ptr + record, tl.exp(log_decay), mask=is_token)
            if head % (HV // H) == 0:
                key_record = rings.record_index(ring, pending + step, key_head, H, T)
                tl.store(keys_ptr + key_record[:, None] * K + channels, k, mask=is_token[:, None])
            beta = beta_scale * tl.sigmoid(b.to(tl.float32))
            update, output = _solve(q, k, v, beta, log_decay, on_queries, on_keys, T)
            tl.store(updates_ptr + record[None, :] * V + values, update, mask=is_token[None, :])
            weight = tl.load(norm_weight_ptr + values)
            output = gating.gated_norm(output, gate, weight, eps, 0, SIGMOID)
            tl.store(out_ptrs, output, mask=is_token[None, :])


@triton.jit
def _solve(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor, log_decay: tl.tensor,
    on_queries: tl.tensor, on_keys: tl.tensor, T: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Solve for the updates and outputs [V, tokens], from the state's projections."""
    step = tl.arange(0, q.shape[0])
    # [s, t]: the decay from token s to token t, summed term by term so that nothing cancels.
    between = tl.exp(tl.cumsum(tl.where(step[:, None] < step[None, :], log_decay[None, :], 0.0), 1))
    since_start = tl.exp(tl.cumsum(log_decay))[None, :]
    k_scale = _inverse_norms(k)
    beta = beta[None, :] * k_scale
    # [s, t]: how much of token s's update reaches token t's update, and its output.
    to_updates = tl.dot(k, tl.trans(k)) * between * (beta * k_scale)
    to_outputs = tl.dot(k, tl.trans(q)) * between

    update = beta * (v.to(tl.float32) - (k_scale * since_start) * on_keys)
    output = since_start * on_queries
    for s in tl.static_range(T):
        final = tl.sum(tl.where(step[None, :] == s, update, 0.0), axis=1)[:, None]
        to_update = tl.sum(tl.where(step[:, None] == s, to_updates, 0.0), axis=0)[None, :]
        to_output = tl.sum(tl.where(step[:, None] == s, to_outputs, 0.0), axis=0)[None, :]
        # Selected, not multiplied by zero: a draft that is not finite must spare earlier tokens.
        update = tl.where(step[None, :] > s, update - final * to_update, update)
        output = tl.where(step[None, :] >= s, output + final * to_output, output)
    return update, output * (_inverse_norms(q) * q.shape[1] ** -0.5)


def gdn_verify(
    tokens: Tokens,
    gates: Gates,
    states: torch.Tensor,  # [blocks, HV, V, K]
    rows: VerifyRows,
    records: Records,
    out: torch.Tensor,  # [tokens, HV, V]
    norm: GatedNorm,
    *,
    block_k: int = 32,
    stages: int = 3,
    warps: int | None = None,
    registers: int = 255,
) -> None:
    """Write the outputs and the records of each row. A row with block 0 gets zeros."""
    _, value_heads, value_size, key_size = states.shape
    assert states.stride()[1:] == (value_size * key_size, key_size, 1) and out.is_contiguous()
    assert tokens.qkv.stride(1) == tokens.a.stride(1) == tokens.b.stride(1) == 1
    assert norm.gate.stride()[1:] == (value_size, 1) and rows.blocks.is_contiguous()
    pdl = dependent_launch.is_available()
    block_t = max(4, triton.next_power_of_2(records.max_query_len))
    # Every warp repeats the work on the tokens' small matrices, so use few, short of spilling.
    warps = warps or (2 if block_t * value_size <= 1024 else 4)
    _gdn_verify_kernel[value_heads, len(rows.blocks)](
        qkv_ptr=tokens.qkv, a_ptr=tokens.a, b_ptr=tokens.b, a_log_ptr=gates.a_log,
        dt_bias_ptr=gates.dt_bias, states_ptr=states, query_start_loc_ptr=rows.query_start_loc,
        blocks_ptr=rows.blocks, rings_ptr=rows.rings, count_ptr=rows.count,
        updates_ptr=records.updates, keys_ptr=records.keys, decays_ptr=records.decays, out_ptr=out,
        gate_ptr=norm.gate, norm_weight_ptr=norm.weight,
        qkv_row_stride=tokens.qkv.stride(0), a_row_stride=tokens.a.stride(0),
        b_row_stride=tokens.b.stride(0), gate_row_stride=norm.gate.stride(0),
        block_stride=states.stride(0), beta_scale=gates.beta_scale, eps=norm.eps,
        H=records.keys.shape[1], HV=value_heads, K=key_size, V=value_size, T=records.max_query_len,
        BLOCK_T=block_t, BLOCK_K=min(block_k, key_size, projection.LARGEST_TILE // value_size),
        STAGES=stages, SIGMOID=norm.sigmoid, PDL=pdl, launch_pdl=pdl, num_warps=warps,
        num_stages=1, maxnreg=registers,
    )  # fmt: skip
