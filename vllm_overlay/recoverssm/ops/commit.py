"""The commit: the accepted tokens reach the states and conv windows of a group of layers.

Source, boundary and final block may be the same, so each program loads before it stores.
"""

import torch
import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops.plan import Paging, Plan, load_move, plan_move
from vllm_overlay.recoverssm.ops.tensors import LayerStack, Records, Rows


@triton.jit
def _in_layer(pointer: tl.tensor, p_offset: tl.tensor) -> tl.tensor:
    return pointer + tl.load(p_offset) * (128 // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _replay(
    state: tl.tensor, p_decay: tl.tensor, p_update: tl.tensor, p_key: tl.tensor, count: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, T: tl.constexpr, UNROLL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Unrolled, every load is in flight at once. A masked step changes nothing.
    for t in tl.range(0, T, loop_unroll_factor=UNROLL):
        decay = tl.load(p_decay + t, mask=t < count, other=1.0)
        update = tl.load(p_update + t * V, mask=t < count, other=0.0)
        key = tl.load(p_key + t * K, mask=t < count, other=0.0).to(tl.float32)
        state = decay * state + update * key
    return state


@triton.jit
def _commit_states_kernel(
    states: tl.tensor, updates: tl.tensor, keys: tl.tensor, decays: tl.tensor, offsets: tl.tensor,
    moves: tl.tensor, block_stride: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    head, tile = tl.program_id(0) // (V // BLOCK_V), tl.program_id(0) % (V // BLOCK_V)
    row, p_offsets = tl.program_id(1).to(tl.int64), offsets + tl.program_id(2) * 4
    source, final, accepted, boundary, to_boundary = load_move(moves, row)
    values = tile * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    channels = tl.arange(0, K)[None, :]
    record = (row * HV + head) * T
    p_state = _in_layer(states, p_offsets) + (head * V + values) * K + channels
    p_update = _in_layer(updates, p_offsets + 1) + record * V + values
    p_key = _in_layer(keys, p_offsets + 2) + (row * H + head // (HV // H)) * (T * K) + channels
    p_decay = _in_layer(decays, p_offsets + 3) + record
    if final == 0:
        return

    state = tl.load(p_state + source * block_stride).to(tl.float32)
    if boundary != 0:
        at_boundary = _replay(state, p_decay, p_update, p_key, to_boundary, K, V, T, 1)
        tl.store(p_state + boundary * block_stride, at_boundary)
    state = _replay(state, p_decay, p_update, p_key, accepted, K, V, T, T)
    tl.store(p_state + final * block_stride, state)


def commit_states(
    states: torch.Tensor,  # [blocks, HV, V, K], the first layer's
    records: Records,  # The first layer's
    stack: LayerStack,  # Of each layer's (states, updates, keys, decays)
    plan: Plan,  # As commit_windows has filled it
    rows: int,
    *,
    block_v: int = 4,
    warps: int = 1,
) -> None:
    _, value_heads, value_size, key_size = states.shape
    assert states.stride()[1:] == (value_size * key_size, key_size, 1)
    block_v = min(block_v, value_size)
    _commit_states_kernel[value_heads * value_size // block_v, rows, stack.layers](
        states, records.updates, records.keys, records.decays, stack.offsets, plan.moves,
        states.stride(0),
        H=records.keys.shape[1], HV=value_heads, K=key_size, V=value_size, T=records.window,
        BLOCK_V=block_v, num_warps=warps,
    )  # fmt: skip


@triton.jit
def _commit_windows_kernel(
    windows: tl.tensor, offsets: tl.tensor, num_sampled: tl.tensor, query_start_loc: tl.tensor,
    blocks: tl.tensor, block_table: tl.tensor, seq_lens: tl.tensor, moves: tl.tensor,
    origins: tl.tensor, block_stride: tl.tensor, table_stride: tl.tensor, block_size: tl.tensor,
    CHANNELS: tl.constexpr, HISTORY: tl.constexpr, CHANNEL_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    source, final, accepted, boundary, to_boundary = plan_move(
        num_sampled, query_start_loc, blocks, block_table, seq_lens, moves, origins, table_stride,
        block_size, tl.program_id(1), (tl.program_id(0) == 0) & (tl.program_id(2) == 0),
    )  # fmt: skip
    if (final == 0) | ((final == source) & (accepted == 1)):
        return
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    columns = tl.arange(0, BLOCK_H)[:, None]
    inside = (channels < CHANNELS) & (columns < HISTORY)
    p_front = _in_layer(windows, offsets + tl.program_id(2))
    p_front += channels * CHANNEL_STRIDE + columns * COLUMN_STRIDE

    # The conv has shifted the window by one token, so after n tokens it starts at column n - 1.
    p_source = p_front + source * block_stride
    crossed = inside & (boundary != 0)
    at_boundary = tl.load(p_source + (to_boundary - 1) * COLUMN_STRIDE, mask=crossed)
    at_end = tl.load(p_source + (accepted - 1) * COLUMN_STRIDE, mask=inside)
    tl.debug_barrier()  # The move overlaps itself, and a channel's columns lie in several warps.
    tl.store(p_front + boundary * block_stride, at_boundary, mask=crossed)
    tl.store(p_front + final * block_stride, at_end, mask=inside)


def commit_windows(
    windows: torch.Tensor,  # [blocks, channels, history + drafts], the first layer's; any strides
    history: int,
    stack: LayerStack,  # Of each layer's (windows,)
    num_sampled: torch.Tensor,  # Padding rows come after these.
    rows: Rows,
    paging: Paging | None,
    plan: Plan,
) -> None:
    """Fill the plan, and move each row's accepted conv window to the front for the next step.

    One launch does both, because at small batches the host's time for a launch is what counts.
    """
    count, channels = num_sampled.shape[0], windows.shape[1]
    assert count <= min(rows.blocks.shape[0], plan.moves.shape[0])
    block_stride, channel_stride, column_stride = windows.stride()
    # Plain integers: triton.next_power_of_2 and triton.cdiv each cost microseconds a call.
    block_h = 1 << (history - 1).bit_length()
    block_c = 4096 // block_h
    _commit_windows_kernel[-(-channels // block_c), count, stack.layers](
        windows, stack.offsets, num_sampled, rows.query_start_loc, rows.blocks,
        paging and paging.block_table, paging and paging.seq_lens, plan.moves, plan.origins,
        block_stride, paging.block_table.stride(0) if paging else 0,
        paging.block_size if paging else 0,
        CHANNELS=channels, HISTORY=history,
        CHANNEL_STRIDE=channel_stride, COLUMN_STRIDE=column_stride,
        BLOCK_C=block_c, BLOCK_H=block_h,
    )  # fmt: skip
