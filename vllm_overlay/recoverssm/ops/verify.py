"""GDN verify: every token's output from one read of the state, which is never written."""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.recoverssm.ops.tensors import GatedNorm, Gates, Records, Rows, Tokens

_LARGEST_TILE = 8192  # Elements of the state. Two tiles then fit in any GPU's shared memory.


@triton.jit
def _project(
    p_state: tl.tensor, p_query: tl.tensor, token_stride: tl.tensor, length: tl.tensor,
    TO_KEY: tl.constexpr, V: tl.constexpr, K: tl.constexpr, BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """state @ queries^T and state @ keys^T, on tensor cores.

    16-bit keys are exact in tf32, and two tf32 terms hold an fp32 state. The queries need both
    terms too: with one, several percent of the 16-bit outputs round the other way.

    The state is the right operand. On the left it would go to Hopper's large matrix instruction,
    through shared memory, and verify would take almost twice as long.
    """
    channels, line = tl.arange(0, BLOCK_K), tl.arange(0, 2 * BLOCK_T)[:, None]
    p_state += tl.arange(0, V)[None, :] * K + channels[:, None]
    p_vectors = p_query + line % BLOCK_T * token_stride + line // BLOCK_T * TO_KEY
    p_vectors += channels[None, :]
    both = tl.zeros([2 * BLOCK_T, V], tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        vectors = tl.load(p_vectors + start, line % BLOCK_T < length, 0.0).to(tl.float32)
        state = tl.load(p_state + start).to(tl.float32)
        if p_state.dtype.element_ty == tl.float32:
            high = (state.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
            high = high.to(tl.float32, bitcast=True)
            # Triton 3.8 copies an operand through shared memory if an earlier product has computed
            # it. This order and these signs give the second product operands of its own.
            both = tl.dot(vectors, high, both, input_precision="tf32")
            both = tl.dot(-vectors, high - state, both, input_precision="tf32")
        else:
            both = tl.dot(vectors, state, both, input_precision="tf32")
    return tl.split(tl.permute(tl.reshape(both, [2, BLOCK_T, V]), 2, 1, 0))


@triton.jit
def _inverse_lengths(vectors: tl.tensor) -> tl.tensor:
    """[1, tokens] for vectors [tokens, K]."""
    vectors = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(vectors * vectors, axis=1) + 1e-6)[None, :]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + y) loses a small y to rounding; its series does not.
    y = tl.exp(-tl.abs(x))
    series = y * (1 - y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y * (1 / 5 - y / 6)))))
    return tl.maximum(x, 0.0) + tl.where(y < 0.1, series, tl.log(1 + y))


@triton.jit
def _gdn_verify_kernel(
    qkv: tl.tensor, a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    states: tl.tensor, query_start_loc: tl.tensor, blocks: tl.tensor, updates: tl.tensor,
    keys: tl.tensor, decays: tl.tensor, out: tl.tensor, gate: tl.tensor, norm_weight: tl.tensor,
    qkv_stride: tl.tensor, a_stride: tl.tensor, b_stride: tl.tensor, gate_stride: tl.tensor,
    block_stride: tl.tensor, beta_scale: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr, SIGMOID: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    # The recurrence only ever multiplies the state by a key or a query. So we project the state on
    # the row's keys and queries once, and add each token's update to those small projections.
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    key_head = head // (HV // H)
    first = tl.load(query_start_loc + row)
    length = tl.minimum(tl.load(query_start_loc + row + 1) - first, T)
    block = tl.load(blocks + row).to(tl.int64)

    step = tl.arange(0, BLOCK_T)
    is_token, token = step < length, first.to(tl.int64) + step
    values, channels = tl.arange(0, V)[:, None], tl.arange(0, K)[None, :]
    p_out = out + token[None, :] * (HV * V) + head * V + values
    if (block == 0) | (length == 0):
        tl.store(p_out, 0.0, mask=is_token[None, :])
        return

    p_state = states + block * block_stride + head * (V * K)
    p_token = qkv + token * qkv_stride
    v = tl.load(p_token[None, :] + 2 * H * K + head * V + values, is_token[None, :], 0.0)
    if gate is not None:
        z = tl.load(gate + token[None, :] * gate_stride + head * V + values, is_token[None, :], 0.0)
    rate = tl.load(a + token * a_stride + head, is_token, 0.0)
    strength = tl.load(b + token * b_stride + head, is_token, 0.0)
    rate_bias, head_rate = tl.load(dt_bias + head), tl.load(a_log + head)

    p_q, p_k = p_token + key_head * K, p_token + (H + key_head) * K
    q = tl.load(p_q[:, None] + channels, is_token[:, None], 0.0)
    k = tl.load(p_k[:, None] + channels, is_token[:, None], 0.0)
    p_first = qkv + first.to(tl.int64) * qkv_stride + key_head * K
    on_queries, on_keys = _project(
        p_state, p_first, qkv_stride, length, H * K, V, K, BLOCK_T, BLOCK_K, STAGES
    )  # [V, T]

    record = (row * HV + head) * T + step
    rate = _softplus(rate.to(tl.float32) + rate_bias.to(tl.float32))
    log_decay = tl.where(is_token, -tl.exp(head_rate.to(tl.float32)) * rate, 0.0)
    tl.store(decays + record, tl.exp(log_decay), is_token)
    if head % (HV // H) == 0:
        p_keys = keys + ((row * H + key_head) * T + step[:, None]) * K + channels
        tl.store(p_keys, k, is_token[:, None])

    # [s, t]: the decay from token s to token t, summed term by term so that nothing cancels.
    earlier = step[:, None] < step[None, :]
    between = tl.exp(tl.cumsum(tl.where(earlier, log_decay[None, :], 0.0), axis=1))
    since_start = tl.exp(tl.cumsum(log_decay))[None, :]
    unit = _inverse_lengths(k)
    strength = (beta_scale * tl.sigmoid(strength.to(tl.float32)))[None, :] * unit
    # [s, t]: how much of token s's update reaches token t's update, and its output.
    to_updates = tl.where(earlier, tl.dot(k, tl.trans(k)) * between * (strength * unit), 0.0)
    to_outputs = tl.where(step[:, None] <= step[None, :], tl.dot(k, tl.trans(q)) * between, 0.0)

    update = strength * (v.to(tl.float32) - (unit * since_start) * on_keys)
    output = since_start * on_queries
    for s in tl.static_range(T):
        final = tl.sum(tl.where(step[None, :] == s, update, 0.0), axis=1)[:, None]
        update -= final * tl.sum(tl.where(step[:, None] == s, to_updates, 0.0), axis=0)[None, :]
        output += final * tl.sum(tl.where(step[:, None] == s, to_outputs, 0.0), axis=0)[None, :]
    tl.store(updates + record[None, :] * V + values, update, is_token[None, :])

    # Rounded before the norm, as stock does.
    output = (output * (_inverse_lengths(q) * K**-0.5)).to(out.dtype.element_ty)
    if gate is not None:
        output, z = output.to(tl.float32), z.to(tl.float32)
        output *= tl.rsqrt(tl.sum(output * output, axis=0) / V + eps)[None, :]
        output *= tl.load(norm_weight + values).to(tl.float32)
        output *= tl.sigmoid(z) if SIGMOID else z * tl.sigmoid(z)
    tl.store(p_out, output, is_token[None, :])


def gdn_verify(
    tokens: Tokens,
    gates: Gates,
    states: torch.Tensor,  # [blocks, HV, V, K]
    rows: Rows,
    records: Records,
    out: torch.Tensor,  # [tokens, HV, V]
    norm: GatedNorm | None = None,
    *,
    block_k: int = 64,
    stages: int = 3,
    warps: int = 4,
    registers: int = 168,  # Lets three programs onto each core.
) -> None:
    """Write the outputs and the records of each row. A row with block 0 gets zeros."""
    _, value_heads, value_size, key_size = states.shape
    assert states.stride()[1:] == (value_size * key_size, key_size, 1) and out.is_contiguous()
    assert tokens.qkv.stride(1) == tokens.a.stride(1) == tokens.b.stride(1) == 1
    assert norm is None or norm.gate.stride()[1:] == (value_size, 1)
    assert rows.blocks.is_contiguous() and len(rows.blocks) <= len(records.keys)
    _gdn_verify_kernel[value_heads, len(rows.blocks)](
        tokens.qkv, tokens.a, tokens.b, gates.a_log, gates.dt_bias, states,
        rows.query_start_loc, rows.blocks, records.updates, records.keys, records.decays, out,
        norm and norm.gate, norm and norm.weight,
        tokens.qkv.stride(0), tokens.a.stride(0), tokens.b.stride(0),
        norm.gate.stride(0) if norm else 0, states.stride(0),
        gates.beta_scale, norm.eps if norm else 0.0,
        H=records.keys.shape[1], HV=value_heads, K=key_size, V=value_size, T=records.window,
        BLOCK_T=max(8, triton.next_power_of_2(records.window)),
        BLOCK_K=min(block_k, key_size, _LARGEST_TILE // value_size), STAGES=stages,
        SIGMOID=bool(norm and norm.sigmoid), num_warps=warps,
        PDL=dependent_launch.is_available(), launch_pdl=dependent_launch.is_available(),
        maxnreg=registers,
    )  # fmt: skip
