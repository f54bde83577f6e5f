"""GDN's chunked prefill, on the device's own list of chunks, so that a graph can hold it.

In a chunk that starts from the state S, with g the log decay since its start:

    L = strictly_lower(beta K K^T * exp(g_t - g_s))
    U = (I + L)^-1 beta (V - exp(g) K S^T)
    O = exp(g) Q S^T + lower(Q K^T * exp(g_t - g_s)) U
    S = exp(g_last) S + (exp(g_last - g) U)^T K

The two intra-chunk matrices do not depend on S, so all chunks make them at once. Then a scan takes
each prefill's chunks in order, from and to the cache.
"""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch, gpu
from vllm_overlay.recoverssm.gdn.ops import gates as gating
from vllm_overlay.recoverssm.gdn.ops.tensors import GatedNorm, Gates, Tokens
from vllm_overlay.recoverssm.ops.layout import chunk_programs, load_chunk, load_part, load_prefill
from vllm_overlay.recoverssm.ops.tensors import CHUNK, Prefills

_SCANS = 4  # Prefills that are scanned at once. A step seldom has more, and these fill the GPU.


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Invert I + lower by blocks that double: [[A, 0], [C, B]]^-1 has the corner -B^-1 C A^-1.

    With unit keys no entry exceeds 2, so fp16 serves as well as tf32.
    """
    step = tl.arange(0, lower.shape[0])
    apart = step[:, None] ^ step[None, :]  # Its top bit is the size of the blocks that it joins.
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, lower.shape[0].value.bit_length() - 1):
        corner, half = tl.where(apart >> level == 1, -lower, 0.0), inverse.to(tl.float16)
        corner = tl.dot(half, corner.to(tl.float16))
        inverse = tl.dot(corner.to(tl.float16), half, inverse)
    return inverse


@triton.jit
def _prepare_chunks_kernel(
    qkv_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor, counts_ptr: tl.tensor, prefills_ptr: tl.tensor, chunks_ptr: tl.tensor,
    intra_ptr: tl.tensor, log_decays_ptr: tl.tensor, qkv_row_stride: tl.tensor,
    a_row_stride: tl.tensor, b_row_stride: tl.tensor, beta_scale: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    head, step = tl.program_id(0), tl.arange(0, CHUNK)
    chunks = tl.load(counts_ptr + 1)
    for chunk in tl.range(tl.program_id(1), chunks, tl.num_programs(1), disable_licm=True):
        token, is_token = load_chunk(prefills_ptr, chunks_ptr, chunk)
        q_ptrs = qkv_ptr + token[:, None] * qkv_row_stride + head // (HV // H) * K
        q_ptrs += tl.arange(0, K)[None, :]
        q = tl.load(q_ptrs, mask=is_token[:, None], other=0.0)
        k = tl.load(q_ptrs + H * K, mask=is_token[:, None], other=0.0)
        a = tl.load(a_ptr + token * a_row_stride + head, mask=is_token, other=0.0)
        b = tl.load(b_ptr + token * b_row_stride + head, mask=is_token, other=0.0)
        beta = beta_scale * tl.sigmoid(b.to(tl.float32))
        log_decay = gating.log_decay(a, tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head))
        g = tl.cumsum(tl.where(is_token, log_decay, 0.0))
        tl.store(log_decays_ptr + token * HV + head, g, mask=is_token)

        between = tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0))
        intra_ptrs = intra_ptr + (token[:, None] * HV + head) * (2 * CHUNK) + step[None, :]
        to_outputs = tl.where(step[:, None] >= step[None, :], tl.dot(q, tl.trans(k)) * between, 0.0)
        tl.store(intra_ptrs + CHUNK, to_outputs, mask=is_token[:, None])
        lower = tl.dot(k, tl.trans(k)) * between * beta[:, None]
        to_updates = _invert(tl.where(step[:, None] > step[None, :], lower, 0.0)) * beta[None, :]
        tl.store(intra_ptrs, to_updates, mask=is_token[:, None])


@triton.jit
def _scan_chunks_kernel(
    qkv_ptr: tl.tensor, intra_ptr: tl.tensor, log_decays_ptr: tl.tensor, states_ptr: tl.tensor,
    out_ptr: tl.tensor, counts_ptr: tl.tensor, prefills_ptr: tl.tensor, qkv_row_stride: tl.tensor,
    block_stride: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    head, tile = tl.program_id(0) // (V // BLOCK_V), tl.program_id(0) % (V // BLOCK_V)
    values = head * V + tile * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    step, channels = tl.arange(0, CHUNK), tl.arange(0, K)
    state_ptrs = states_ptr + values * K + channels[:, None]  # Transposed: [K, BLOCK_V].
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    prefills = tl.load(counts_ptr)
    for index in tl.range(tl.program_id(1), prefills, tl.num_programs(1), disable_licm=True):
        first, _length, block, has_state, first_part = load_prefill(prefills_ptr, index)
        state = tl.load(state_ptrs + block * block_stride, mask=has_state, other=0.0).to(tl.float32)
        for part in tl.range(first_part, 3, disable_licm=True):
            start, end, target = load_part(prefills_ptr, index, part)
            for offset in tl.range(start, end, CHUNK, num_stages=STAGES):
                token, is_token = first + offset + step, (offset + step < end)[:, None]
                token_ptrs = qkv_ptr + token[:, None] * qkv_row_stride
                q_ptrs = token_ptrs + head // (HV // H) * K + channels[None, :]
                q = tl.load(q_ptrs, mask=is_token, other=0.0)
                k = tl.load(q_ptrs + H * K, mask=is_token, other=0.0)
                v = tl.load(token_ptrs + 2 * H * K + values, mask=is_token, other=0.0)
                intra_ptrs = intra_ptr + (token[:, None] * HV + head) * (2 * CHUNK) + step[None, :]
                to_updates = tl.load(intra_ptrs, mask=is_token, other=0.0)
                to_outputs = tl.load(intra_ptrs + CHUNK, mask=is_token, other=0.0)
                # Past the end, a lane repeats the last token's decay.
                g = tl.load(log_decays_ptr + tl.minimum(token, first + end - 1) * HV + head)
                g_last = tl.load(
                    log_decays_ptr + (first + tl.minimum(offset + CHUNK, end) - 1) * HV + head
                )

                h, decay = state.to(dtype), tl.exp(g)[:, None]
                errors = v.to(tl.float32) - decay * tl.dot(k, h)
                updates = tl.dot(to_updates, errors.to(dtype))
                decayed = (updates * tl.exp(g_last - g)[:, None]).to(dtype)
                state = tl.dot(tl.trans(k), decayed, state * tl.exp(g_last))
                output = tl.dot(to_outputs, updates.to(dtype), decay * tl.dot(q, h))
                tl.store(
                    out_ptr + token[:, None] * (HV * V) + values, output * K**-0.5, mask=is_token
                )
            tl.store(state_ptrs + target * block_stride, state, mask=target != 0)


@triton.jit
def _norm_chunks_kernel(
    out_ptr: tl.tensor, gate_ptr: tl.tensor, weight_ptr: tl.tensor, counts_ptr: tl.tensor,
    prefills_ptr: tl.tensor, chunks_ptr: tl.tensor, gate_row_stride: tl.tensor, eps: tl.tensor,
    HV: tl.constexpr, V: tl.constexpr, SIGMOID: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    values = tl.program_id(0) * V + tl.arange(0, V)[None, :]
    weight = tl.load(weight_ptr + tl.arange(0, V)[None, :])
    for chunk in range(tl.program_id(1), tl.load(counts_ptr + 1), tl.num_programs(1)):
        token, is_token = load_chunk(prefills_ptr, chunks_ptr, chunk)
        token, is_token = token[:, None], is_token[:, None]
        output = tl.load(out_ptr + token * (HV * V) + values, mask=is_token, other=0.0)
        gate = tl.load(gate_ptr + token * gate_row_stride + values, mask=is_token, other=0.0)
        output = gating.gated_norm(output, gate, weight, eps, 1, SIGMOID)
        tl.store(out_ptr + token * (HV * V) + values, output, mask=is_token)


def gdn_prefill(
    tokens: Tokens,  # With L2-normalized queries and keys.
    gates: Gates,
    states: torch.Tensor,  # [blocks, HV, V, K]
    prefills: Prefills,
    out: torch.Tensor,  # [tokens, HV, V]
    norm: GatedNorm,
    *,
    block_v: int = 32,
    stages: int = 3,
) -> None:
    """Write each prefill's outputs, and the state at the end of each of its parts."""
    _, value_heads, value_size, key_size = states.shape
    qkv, count = tokens.qkv, len(tokens.qkv)
    assert states.stride()[1:] == (value_size * key_size, key_size, 1) and out.is_contiguous()
    assert qkv.stride(1) == tokens.a.stride(1) == tokens.b.stride(1) == 1
    assert norm.gate.stride()[1:] == (value_size, 1)
    intra = qkv.new_empty(count, value_heads, 2, CHUNK)
    log_decays = qkv.new_empty(count, value_heads, dtype=torch.float32)
    pdl = dependent_launch.is_available()
    common = dict(
        counts_ptr=prefills.counts, prefills_ptr=prefills.rows, HV=value_heads, PDL=pdl,
        launch_pdl=pdl, num_stages=1,
    )  # fmt: skip
    solving = dict(
        qkv_ptr=qkv, intra_ptr=intra, log_decays_ptr=log_decays, qkv_row_stride=qkv.stride(0),
        H=(qkv.shape[1] - value_heads * value_size) // (2 * key_size), K=key_size, CHUNK=CHUNK,
        num_warps=4 if gpu.capability() >= 90 else 8,  # Older GPUs multiply from registers.
    )  # fmt: skip
    _prepare_chunks_kernel[value_heads, chunk_programs(count)](
        **common, **solving, a_ptr=tokens.a, b_ptr=tokens.b, a_log_ptr=gates.a_log,
        dt_bias_ptr=gates.dt_bias, chunks_ptr=prefills.chunks, a_row_stride=tokens.a.stride(0),
        b_row_stride=tokens.b.stride(0), beta_scale=gates.beta_scale,
    )  # fmt: skip

    block_v = min(block_v, value_size)
    stage_bytes = 2 * CHUNK * (2 * key_size + block_v + 2 * CHUNK)
    room = gpu.gpu_limits(qkv.device).shared_bytes - 4 * (key_size + CHUNK) * block_v
    _scan_chunks_kernel[value_heads * value_size // block_v, _SCANS](
        **common, **solving, states_ptr=states, out_ptr=out, block_stride=states.stride(0),
        V=value_size, BLOCK_V=block_v, STAGES=max(1, min(stages, room // stage_bytes)),
    )  # fmt: skip
    _norm_chunks_kernel[value_heads, chunk_programs(count)](
        **common, out_ptr=out, gate_ptr=norm.gate, weight_ptr=norm.weight,
        chunks_ptr=prefills.chunks, gate_row_stride=norm.gate.stride(0), eps=norm.eps,
        V=value_size, SIGMOID=norm.sigmoid, num_warps=8,
    )  # fmt: skip
