"""Mamba2's chunked prefill, on the device's own list of chunks, so that a graph can hold it.

In a chunk that starts from the state S, with g the log decay since its start:

    Y = exp(g) C S^T + lower(C B^T * exp(g_t - g_s) dt_s) X + D X
    S = exp(g_last) S + (exp(g_last - g) dt X)^T B

The intra-chunk matrix and the decays do not depend on S, so all chunks make them at once. Then a
scan takes each prefill's chunks in order, from and to the cache.
"""

from math import gcd

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch, gpu
from vllm_overlay.recoverssm.mamba2.ops.tensors import Tokens, Weights
from vllm_overlay.recoverssm.ops.layout import chunk_programs, load_chunk, load_part, load_prefill
from vllm_overlay.recoverssm.ops.rings import in_head
from vllm_overlay.recoverssm.ops.softplus import softplus
from vllm_overlay.recoverssm.ops.tensors import CHUNK, Prefills

_SCANS = 4  # Prefills that are scanned at once. A step seldom has more, and these fill the GPU.


@triton.jit
def _mamba2_prepare_kernel(
    xbc_ptr: tl.tensor, dt_ptr: tl.tensor, a_ptr: tl.tensor, dt_bias_ptr: tl.tensor,
    counts_ptr: tl.tensor, prefills_ptr: tl.tensor, chunks_ptr: tl.tensor, intra_ptr: tl.tensor,
    decays_ptr: tl.tensor, xbc_row_stride: tl.tensor, dt_row_stride: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    HEADS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    first_head, step = tl.program_id(0) * HEADS, tl.arange(0, CHUNK)
    chunks = tl.load(counts_ptr + 1)
    for chunk in tl.range(tl.program_id(1), chunks, tl.num_programs(1), disable_licm=True):
        token, is_token = load_chunk(prefills_ptr, chunks_ptr, chunk)
        b_ptrs = xbc_ptr + token[:, None] * xbc_row_stride + HV * V + first_head // (HV // H) * K
        b_ptrs += tl.arange(0, K)[None, :]
        B = tl.load(b_ptrs, mask=is_token[:, None], other=0.0)
        C = tl.load(b_ptrs + H * K, mask=is_token[:, None], other=0.0)
        overlaps = tl.where(step[:, None] >= step[None, :], tl.dot(C, tl.trans(B)), 0.0)
        for head in tl.range(first_head, first_head + HEADS, disable_licm=True):
            dt = tl.load(dt_ptr + token * dt_row_stride + head, mask=is_token, other=0.0)
            dt = softplus(dt.to(tl.float32) + tl.load(dt_bias_ptr + head).to(tl.float32))
            log_decay = tl.where(is_token, dt * tl.load(a_ptr + head).to(tl.float32), 0.0)
            g = tl.cumsum(log_decay)
            decay_ptrs = decays_ptr + (token * HV + head) * 2
            tl.store(decay_ptrs, tl.exp(g), mask=is_token)
            to_last = dt * tl.exp(tl.min(g) - g)  # g only falls.
            tl.store(decay_ptrs + 1, to_last, mask=is_token)
            between = tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0)) * dt[None, :]
            intra_ptrs = intra_ptr + (token[:, None] * HV + head) * CHUNK + step[None, :]
            tl.store(intra_ptrs, overlaps * between, mask=is_token[:, None])


@triton.jit
def _mamba2_scan_kernel(
    xbc_ptr: tl.tensor, intra_ptr: tl.tensor, decays_ptr: tl.tensor, d_ptr: tl.tensor,
    states_ptr: tl.tensor, out_ptr: tl.tensor, counts_ptr: tl.tensor, prefills_ptr: tl.tensor,
    xbc_row_stride: tl.tensor, block_stride: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    TILES: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    head, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    values = tile * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    is_value, values = in_head(values, V), head * V + values
    step, channels = tl.arange(0, CHUNK), tl.arange(0, K)
    dtype: tl.constexpr = xbc_ptr.dtype.element_ty
    D, prefills = tl.load(d_ptr + head).to(tl.float32), tl.load(counts_ptr)
    for index in tl.range(tl.program_id(1), prefills, tl.num_programs(1), disable_licm=True):
        first, _length, block, has_state, first_part = load_prefill(prefills_ptr, index)
        in_page = values * K + channels[:, None]  # Transposed: [K, BLOCK_V].
        source_ptr = states_ptr + block * block_stride
        state = tl.load(source_ptr + in_page, mask=is_value & has_state, other=0.0).to(tl.float32)
        for part in tl.range(first_part, 3, disable_licm=True):
            start, end, target = load_part(prefills_ptr, index, part)
            for offset in tl.range(start, end, CHUNK, num_stages=STAGES):
                token, is_token = first + offset + step, offset + step < end
                token_ptrs = xbc_ptr + token[:, None] * xbc_row_stride
                b_ptrs = token_ptrs + HV * V + head // (HV // H) * K + channels[None, :]
                B = tl.load(b_ptrs, mask=is_token[:, None], other=0.0)
                C = tl.load(b_ptrs + H * K, mask=is_token[:, None], other=0.0)
                inside = is_token[:, None] & is_value
                x = tl.load(token_ptrs + values, mask=inside, other=0.0)
                intra_ptrs = intra_ptr + (token[:, None] * HV + head) * CHUNK + step[None, :]
                to_outputs = tl.load(intra_ptrs, mask=is_token[:, None], other=0.0)
                decay_ptrs = decays_ptr + (token * HV + head) * 2
                since_start = tl.load(decay_ptrs, mask=is_token, other=0.0)[:, None]
                to_last = tl.load(decay_ptrs + 1, mask=is_token, other=0.0)[:, None]
                last_token = first + tl.minimum(offset + CHUNK, end) - 1
                decay = tl.load(decays_ptr + (last_token * HV + head) * 2)

                output = since_start * tl.dot(C, state.to(dtype)) + D * x.to(tl.float32)
                decayed = (x.to(tl.float32) * to_last).to(dtype)
                state = tl.dot(tl.trans(B), decayed, state * decay)
                output = tl.dot(to_outputs, x, output)
                tl.store(out_ptr + token[:, None] * (HV * V) + values, output, mask=inside)
            target_ptr = states_ptr + target * block_stride
            tl.store(target_ptr + in_page, state, mask=is_value & (target != 0))


def allocate_scratch(tokens: Tokens) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token and head: its row of the intra-chunk matrix, and its two decays."""
    xbc, shape = tokens.xbc, tokens.dt.shape
    return xbc.new_empty(*shape, CHUNK), xbc.new_empty(*shape, 2, dtype=torch.float32)


def _scan_width(heads: int, head_size: int, state_size: int, sms: int) -> int:
    """Choose the values that one scan takes. Their state must fit in its registers."""
    if gpu.capability() < 90:
        return min(32, 4096 // state_size)
    # A Hopper SM holds two scans, and wider ones save a second wave.
    two_waves = heads * triton.cdiv(head_size, 32) > 2 * sms
    return 64 if gpu.capability() == 90 and two_waves and state_size <= 128 else 32


def mamba2_prefill(
    tokens: Tokens,
    weights: Weights,
    states: torch.Tensor,  # [blocks, HV, V, K]
    prefills: Prefills,
    out: torch.Tensor,  # [tokens, HV, V]
    *,
    heads_per_program: int = 4,
    block_v: int | None = None,
    stages: int = 2,
    warps: int | None = None,
) -> None:
    """Write each prefill's outputs, and the state at the end of each of its parts."""
    _, heads, head_size, state_size = states.shape
    xbc, count = tokens.xbc, len(tokens.xbc)
    groups = (xbc.shape[1] - heads * head_size) // (2 * state_size)
    assert states.stride()[1:] == (head_size * state_size, state_size, 1) and out.is_contiguous()
    assert xbc.stride(1) == tokens.dt.stride(1) == 1
    assert xbc.stride(0) % 16 == head_size % 8 == 0, "Triton 3.6 miscompiles unaligned loads here"
    intra, decays = allocate_scratch(tokens)
    pdl = dependent_launch.is_available()
    # Older GPUs multiply from registers, and Blackwell spills the largest state.
    short_of_registers = gpu.capability() < 90 or (gpu.capability() > 90 and state_size > 128)
    common = dict(
        xbc_ptr=xbc, intra_ptr=intra, decays_ptr=decays, counts_ptr=prefills.counts,
        prefills_ptr=prefills.rows, xbc_row_stride=xbc.stride(0), H=groups, HV=heads, K=state_size,
        V=head_size, CHUNK=CHUNK, PDL=pdl, launch_pdl=pdl, num_stages=1,
        num_warps=warps or (8 if short_of_registers else 4),
    )  # fmt: skip
    sharing = gcd(heads // groups, heads_per_program)  # Heads of one group, which share C B^T.
    _mamba2_prepare_kernel[heads // sharing, chunk_programs(count)](
        **common, dt_ptr=tokens.dt, a_ptr=weights.A, dt_bias_ptr=weights.dt_bias,
        chunks_ptr=prefills.chunks, dt_row_stride=tokens.dt.stride(0), HEADS=sharing,
    )  # fmt: skip

    limits = gpu.gpu_limits(xbc.device)
    block_v = block_v or _scan_width(heads, head_size, state_size, limits.sms)
    block_v = max(16, min(block_v, triton.next_power_of_2(head_size)))
    stage_bytes = 2 * CHUNK * (2 * state_size + block_v + CHUNK)
    room = limits.shared_bytes - 4 * (state_size + CHUNK) * block_v
    _mamba2_scan_kernel[heads * triton.cdiv(head_size, block_v), _SCANS](
        **common, d_ptr=weights.D, states_ptr=states, out_ptr=out, block_stride=states.stride(0),
        BLOCK_V=block_v, STAGES=max(1, min(stages, room // stage_bytes)),
    )  # fmt: skip
