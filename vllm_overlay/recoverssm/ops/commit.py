"""The commit: the accepted tokens reach the conv and SSM states of a group of layers.

The source may be the final block, so each program loads before it stores. Layers of several cache
groups share a launch, so their stack also holds each layer's moves.
"""

import torch
import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops import rings
from vllm_overlay.recoverssm.ops.moves import load_conv_move, load_ssm_move
from vllm_overlay.recoverssm.ops.stack import Stack, in_entry
from vllm_overlay.recoverssm.ops.tensors import Records


@triton.jit
def _fold(
    state: tl.tensor, record_ptrs: tl.tuple, ring: tl.tuple,
    count: tl.tensor, head: tl.tensor, values: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return decay * state + sum(decay since * update key^T), over the ring's oldest records."""
    records = rings.load_records(record_ptrs, ring, count, head, values, H, HV, K, V, T)
    keys, updates, since, decay = rings.multiply_decays(records)
    updates, keys = tl.trans(updates * since[:, None]), keys.to(tl.float32)
    high = rings.round_to_tf32(updates)
    change = tl.dot(updates - high, keys, input_precision="tf32")
    change = tl.dot(high, keys, change, input_precision="tf32")
    # Tensor cores round their sums toward zero, which must not wear down the state.
    return tl.fma(state, decay, change)


@triton.jit
def _pick(lanes: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, lanes.to(tl.int32), 0))


def ssm_tensors(states: torch.Tensor, records: Records, moves: torch.Tensor) -> list[torch.Tensor]:
    """List a layer's tensors, in the order in which the kernel below reads their offsets."""
    return [states, records.updates, records.keys, records.decays, moves]


@triton.jit(do_not_specialize=["rows"])
def _commit_ssm_states_kernel(
    states_ptr: tl.tensor, updates_ptr: tl.tensor, keys_ptr: tl.tensor, decays_ptr: tl.tensor,
    offsets_ptr: tl.tensor, moves_ptr: tl.tensor, block_stride: tl.tensor, rows: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    offsets_ptr += tl.program_id(2) * 5
    moves_ptr = in_entry(moves_ptr, offsets_ptr + 4)
    # Most rows have no fold due. So a program checks BLOCK_R rows, and visits the due ones. Each
    # row has two lanes. A crossed boundary's comes first, as the source is then the final block.
    lane = tl.arange(0, 2 * BLOCK_R)
    row = tl.program_id(1) + lane // 2 * tl.num_programs(1)
    exists, row = row < rows, tl.minimum(row, rows - 1)
    sources, targets, counts, row_rings = load_ssm_move(moves_ptr, row, lane % 2)
    due = (exists & (targets != 0) & ((counts > 0) | (targets != sources))).to(tl.int32)
    order = tl.cumsum(due) * due

    TILES: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    head, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    values = tile * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = rings.in_head(values[:, None], V)
    state_ptr = in_entry(states_ptr, offsets_ptr) + (head * V + values[:, None]) * K
    state_ptr += tl.arange(0, K)[None, :]
    record_ptrs = (
        in_entry(updates_ptr, offsets_ptr + 1),
        in_entry(keys_ptr, offsets_ptr + 2),
        in_entry(decays_ptr, offsets_ptr + 3),
    )
    for index in tl.range(1, tl.sum(due) + 1, num_stages=STAGES):
        chosen = order == index
        ring = _pick(row_rings[0], chosen), _pick(row_rings[1], chosen), _pick(row_rings[2], chosen)
        source_ptr = state_ptr + _pick(sources, chosen).to(tl.int64) * block_stride
        state = tl.load(source_ptr, mask=inside, other=0.0).to(tl.float32)
        state = _fold(state, record_ptrs, ring, _pick(counts, chosen), head, values, H, HV, K, V, T)
        tl.store(state_ptr + _pick(targets, chosen).to(tl.int64) * block_stride, state, mask=inside)


def commit_ssm_states(
    states: torch.Tensor,  # [blocks, HV, V, K], the first layer's
    records: Records,  # The first layer's
    moves: torch.Tensor,  # [rows, columns], the first layer's, as `find_moves` has filled them
    stack: Stack,  # Of `ssm_tensors`
    *,
    block_v: int = 32,
    warps: int = 4,
    rows_per_program: int = 32,
    stages: int = 2,
) -> None:
    """Fold the accepted records that are due into the states."""
    _, value_heads, value_size, key_size = states.shape
    assert states.stride()[1:] == (value_size * key_size, key_size, 1)
    block_v = max(min(block_v, 1 << (value_size - 1).bit_length()), 16)
    rows = moves.shape[0]
    grid = (value_heads * -(-value_size // block_v), -(-rows // rows_per_program), stack.entries)
    _commit_ssm_states_kernel[grid](
        states_ptr=states, updates_ptr=records.updates, keys_ptr=records.keys,
        decays_ptr=records.decays, offsets_ptr=stack.offsets, moves_ptr=moves,
        block_stride=states.stride(0), rows=rows,
        H=records.keys.shape[1], HV=value_heads, K=key_size, V=value_size, T=records.max_query_len,
        BLOCK_V=block_v, BLOCK_R=rows_per_program, STAGES=stages, num_warps=warps,
    )  # fmt: skip


def conv_tensors(
    conv_state: torch.Tensor, saved: torch.Tensor | None, moves: torch.Tensor
) -> list[torch.Tensor]:
    """List a layer's tensors, in the order in which the kernel below reads their offsets."""
    return [conv_state, moves, moves if saved is None else saved]


@triton.jit
def _commit_conv_states_kernel(
    conv_state_ptr: tl.tensor, saved_ptr: tl.tensor, offsets_ptr: tl.tensor, moves_ptr: tl.tensor,
    block_stride: tl.tensor,
    CHANNELS: tl.constexpr, STATE_LEN: tl.constexpr, CHANNEL_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    offsets_ptr += tl.program_id(2) * 3
    move = load_conv_move(in_entry(moves_ptr, offsets_ptr + 1), tl.program_id(1))
    source, final, boundary, accepted, to_boundary, to_fold, place, ends = move
    saves = (place >= 0) & (to_fold > 0)
    if (final == 0) | ((final == source) & (accepted == 1) & ~saves & ~ends):
        return
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    columns = tl.arange(0, BLOCK_H)[:, None]
    inside = (channels < CHANNELS) & (columns < STATE_LEN)
    front_ptr = in_entry(conv_state_ptr, offsets_ptr)
    front_ptr += channels * CHANNEL_STRIDE + columns * COLUMN_STRIDE

    # The conv has shifted the state by one token, so after n tokens it starts at column n - 1.
    source_ptr = front_ptr + source * block_stride
    crossed = inside & (boundary != 0)
    at_boundary = tl.load(source_ptr + (to_boundary - 1) * COLUMN_STRIDE, mask=crossed)
    at_end = tl.load(source_ptr + (accepted - 1) * COLUMN_STRIDE, mask=inside)
    if saved_ptr is not None:
        place_ptr = in_entry(saved_ptr, offsets_ptr + 2)
        place_ptr += (place * STATE_LEN + columns) * CHANNELS + channels
        if saves:
            at_fold = tl.load(source_ptr + (to_fold - 1) * COLUMN_STRIDE, mask=inside)
            tl.store(place_ptr, at_fold, mask=inside)
            at_end = tl.where(ends, at_fold, at_end)
        elif ends:
            at_end = tl.load(place_ptr, mask=inside)
    tl.debug_barrier()  # The move overlaps itself, and a channel's columns lie in several warps.
    tl.store(front_ptr + boundary * block_stride, at_boundary, mask=crossed)
    tl.store(front_ptr + final * block_stride, at_end, mask=inside)


def commit_conv_states(
    conv_state: torch.Tensor,  # [blocks, channels, state_len + drafts], the first layer's
    state_len: int,
    saved: torch.Tensor | None,  # [rings, state_len, channels]: conv states at the last fold
    moves: torch.Tensor,  # [rows, columns], as `find_moves` has filled them
    stack: Stack,  # Of `conv_tensors`
) -> None:
    """Move each row's accepted conv state to the front for the next step."""
    channels = conv_state.shape[1]
    block_stride, channel_stride, column_stride = conv_state.stride()
    # Plain integers: triton.next_power_of_2 and triton.cdiv each cost microseconds a call.
    block_h = 1 << (state_len - 1).bit_length()
    block_c = 8192 // block_h
    _commit_conv_states_kernel[-(-channels // block_c), moves.shape[0], stack.entries](
        conv_state_ptr=conv_state, saved_ptr=saved, offsets_ptr=stack.offsets, moves_ptr=moves,
        block_stride=block_stride, CHANNELS=channels, STATE_LEN=state_len,
        CHANNEL_STRIDE=channel_stride, COLUMN_STRIDE=column_stride, BLOCK_C=block_c,
        BLOCK_H=block_h, num_warps=8,
    )  # fmt: skip
