"""Short causal convs, for verifying rows and for prefills.

    out[t] = activation(bias + sum(weight[tap] * x[t - state_len + tap * dilation]))

Inputs before a row's first come from its conv state. A verifying row leaves that shifted by one
token, with all its inputs behind it, and the commit moves the accepted part to the front. A prefill
leaves its last inputs there.
"""

import torch
import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.recoverssm.ops.layout import chunk_programs, load_part, load_prefill
from vllm_overlay.recoverssm.ops.tensors import CHUNK, Prefills, ShortConv, VerifyRows


@triton.jit
def _load_inputs(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, state_ptr: tl.tensor, step: tl.tensor,
    mask: tl.tensor, has_state: tl.tensor, STATE_LEN: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a row's inputs [steps, channels]. Negative steps lie in the conv state."""
    new = tl.load(x_ptr + step * x_row_stride, mask=mask & (step >= 0), other=0.0)
    old_ptr = state_ptr + (step + STATE_LEN) * COLUMN_STRIDE
    old = tl.load(old_ptr, mask=mask & (step < 0) & has_state, other=0.0)
    return tl.where(step >= 0, new, old.to(new.dtype))


@triton.jit
def _load_weights(
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, channels: tl.tensor, is_channel: tl.tensor,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Load each tap's weights, and then the bias."""
    weights, bias = (), tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(weight_ptr + channels * TAPS + tap, mask=is_channel, other=0.0)
        weights += (weight.to(tl.float32),)  # type: ignore[assignment]
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + channels, mask=is_channel, other=0.0).to(tl.float32)
    return weights, bias


@triton.jit
def _convolve(
    x_ptr: tl.tensor, x_row_stride: tl.tensor, state_ptr: tl.tensor, parameters: tl.tuple,
    step: tl.tensor, mask: tl.tensor, has_state: tl.tensor,
    DILATION: tl.constexpr, COLUMN_STRIDE: tl.constexpr, SILU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Convolve these steps. Without `state_ptr`, none may reach back before the row."""
    weights, bias = parameters
    TAPS: tl.constexpr = len(weights)
    total = tl.zeros(mask.shape, tl.float32) + bias
    for tap in tl.static_range(TAPS):
        earlier = step - (TAPS - 1 - tap) * DILATION
        if state_ptr is None:
            x = tl.load(x_ptr + earlier * x_row_stride, mask=mask, other=0.0)
        else:
            x = _load_inputs(
                x_ptr, x_row_stride, state_ptr, earlier, mask, has_state, (TAPS - 1) * DILATION,
                COLUMN_STRIDE,
            )  # fmt: skip
        total += x.to(tl.float32) * weights[tap]
    if SILU:
        total *= tl.sigmoid(total)
    return total


@triton.jit
def _store_output(
    y: tl.tensor, out_ptr: tl.tensor, residual_ptr: tl.tensor, place: tl.tensor, mask: tl.tensor
) -> None:
    if residual_ptr is not None:
        y += tl.load(out_ptr + place, mask=mask).to(tl.float32)
        y += tl.load(residual_ptr + place, mask=mask).to(tl.float32)
    tl.store(out_ptr + place, y, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def _conv_verify_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, conv_state_ptr: tl.tensor, out_ptr: tl.tensor,
    residual_ptr: tl.tensor, query_start_loc_ptr: tl.tensor, blocks_ptr: tl.tensor,
    count_ptr: tl.tensor, bias_ptr: tl.tensor, x_row_stride: tl.tensor, block_stride: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    STATE_LEN: tl.constexpr = (TAPS - 1) * DILATION
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    parameters = _load_weights(weight_ptr, bias_ptr, channels, channels < CHANNELS, TAPS)
    step, column = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_W)[:, None]
    if count_ptr is not None:
        rows = tl.load(count_ptr)
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        first = tl.load(query_start_loc_ptr + row)
        block = tl.load(blocks_ptr + row).to(tl.int64)
        length = tl.load(query_start_loc_ptr + row + 1) - first
        is_channel = (channels < CHANNELS) & (block != 0)
        row_ptr = x_ptr + first.to(tl.int64) * x_row_stride + channels
        state_ptr = conv_state_ptr + block * block_stride + channels * CHANNEL_STRIDE
        y = _convolve(
            row_ptr, x_row_stride, state_ptr, parameters, step, is_channel & (step < length), True,
            DILATION, COLUMN_STRIDE, SILU,
        )  # fmt: skip
        kept = is_channel & (column < STATE_LEN - 1 + length)
        shifted = _load_inputs(
            row_ptr, x_row_stride, state_ptr, column + 1 - STATE_LEN, kept, True, STATE_LEN,
            COLUMN_STRIDE,
        )  # fmt: skip
        place = (first.to(tl.int64) + step) * CHANNELS + channels
        _store_output(y, out_ptr, residual_ptr, place, is_channel & (step < length))
        tl.debug_barrier()  # Other warps read the columns that this one overwrites.
        tl.store(state_ptr + column * COLUMN_STRIDE, shifted, mask=kept)


@triton.jit
def _conv_prefill_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, conv_state_ptr: tl.tensor, out_ptr: tl.tensor,
    residual_ptr: tl.tensor, counts_ptr: tl.tensor, prefills_ptr: tl.tensor, chunks_ptr: tl.tensor,
    bias_ptr: tl.tensor, x_row_stride: tl.tensor, block_stride: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, BLOCK_C: tl.constexpr,
    L2NORM_HEADS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    STATE_LEN: tl.constexpr = (TAPS - 1) * DILATION
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    is_channel, column = channels < CHANNELS, tl.arange(0, BLOCK_W)[:, None]
    parameters = _load_weights(weight_ptr, bias_ptr, channels, is_channel, TAPS)
    for chunk in range(tl.program_id(1), tl.load(counts_ptr + 1), tl.num_programs(1)):
        index, offset = tl.load(chunks_ptr + chunk * 2), tl.load(chunks_ptr + chunk * 2 + 1)
        first, length, block, has_state, first_part = load_prefill(prefills_ptr, index)
        row_ptr = x_ptr + first * x_row_stride + channels
        state_ptr = conv_state_ptr + block * block_stride + channels * CHANNEL_STRIDE
        # These chunks ignore the parts, so a prefill's last ones may be empty.
        for start in range(offset, tl.minimum(offset + CHUNK, length), BLOCK_T):
            step = start + tl.arange(0, BLOCK_T)[:, None]
            inside = is_channel & (step < length)
            if start < STATE_LEN:
                y = _convolve(
                    row_ptr, x_row_stride, state_ptr, parameters, step, inside, has_state,
                    DILATION, COLUMN_STRIDE, SILU,
                )  # fmt: skip
            else:
                y = _convolve(
                    row_ptr, x_row_stride, None, parameters, step, inside, False, DILATION,
                    COLUMN_STRIDE, SILU,
                )  # fmt: skip
            if tl.program_id(0) < L2NORM_HEADS:
                y *= tl.rsqrt(tl.sum(y * y, axis=1) + 1e-6)[:, None]
            _store_output(y, out_ptr, residual_ptr, (first + step) * CHANNELS + channels, inside)

        # Only the first chunk reads the state, so it is the one that may write it.
        if (offset == 0) & (block != 0):
            kept = is_channel & (column < STATE_LEN)
            for part in range(first_part, 3):  # The last one's block is the source.
                _start, end, target = load_part(prefills_ptr, index, part)
                inputs = _load_inputs(
                    row_ptr, x_row_stride, state_ptr, end - STATE_LEN + column, kept, has_state,
                    STATE_LEN, COLUMN_STRIDE,
                )  # fmt: skip
                tl.debug_barrier()
                front_ptr = state_ptr + (target - block) * block_stride + column * COLUMN_STRIDE
                tl.store(front_ptr, inputs, mask=kept)


def _arguments(
    x: torch.Tensor, conv: ShortConv, out: torch.Tensor, residual: torch.Tensor | None
) -> dict[str, object]:
    assert x.stride(1) == 1 and conv.weight.is_contiguous() and out.is_contiguous()
    assert conv.state_len <= CHUNK and (residual is None or residual.is_contiguous())
    block_stride, channel_stride, column_stride = conv.conv_state.stride()
    pdl = dependent_launch.is_available()
    return dict(
        x_ptr=x, weight_ptr=conv.weight, conv_state_ptr=conv.conv_state, out_ptr=out,
        residual_ptr=residual, bias_ptr=conv.bias, x_row_stride=x.stride(0),
        block_stride=block_stride, CHANNELS=x.shape[1], TAPS=conv.weight.shape[1],
        DILATION=conv.dilation, SILU=conv.silu, CHANNEL_STRIDE=channel_stride,
        COLUMN_STRIDE=column_stride, PDL=pdl, launch_pdl=pdl, num_stages=1,
    )  # fmt: skip


def conv_verify(
    x: torch.Tensor,  # [tokens, channels]
    conv: ShortConv,
    rows: VerifyRows,
    out: torch.Tensor,  # [tokens, channels]
    residual: torch.Tensor | None = None,  # If given, `out` gains the result and this.
    *,
    tile: int = 1024,
    warps: int = 1,
) -> None:
    """Convolve the verifying rows. Tokens of a row with block 0 stay as they are."""
    columns = conv.conv_state.shape[2]
    block_t = triton.next_power_of_2(columns - conv.state_len + 1)
    block_c = tile // max(block_t, 4)
    _conv_verify_kernel[triton.cdiv(x.shape[1], block_c), len(rows.blocks)](
        **_arguments(x, conv, out, residual), query_start_loc_ptr=rows.query_start_loc,
        blocks_ptr=rows.blocks, count_ptr=rows.count, rows=len(rows.blocks), BLOCK_C=block_c,
        BLOCK_T=block_t, BLOCK_W=triton.next_power_of_2(columns), num_warps=warps,
    )  # fmt: skip


def conv_prefill(
    x: torch.Tensor,
    conv: ShortConv,
    prefills: Prefills,
    out: torch.Tensor,
    residual: torch.Tensor | None = None,
    *,
    l2norm_heads: int = 0,  # So many heads at the front are L2-normalized.
    head_size: int = 128,
    block_t: int = 16,
    warps: int = 4,
) -> None:
    _conv_prefill_kernel[triton.cdiv(x.shape[1], head_size), chunk_programs(len(x))](
        **_arguments(x, conv, out, residual), counts_ptr=prefills.counts,
        prefills_ptr=prefills.rows, chunks_ptr=prefills.chunks, BLOCK_C=head_size,
        L2NORM_HEADS=l2norm_heads, CHUNK=CHUNK, BLOCK_T=block_t,
        BLOCK_W=triton.next_power_of_2(conv.state_len), num_warps=warps,
    )  # fmt: skip
