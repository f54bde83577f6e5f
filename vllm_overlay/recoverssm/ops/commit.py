"""The commit: the accepted tokens reach the conv and SSM states of a group of layers.

The source may be the final block, so each program loads before it stores. Layers of several cache
groups share a launch, so their stack also holds each layer's moves and blocks.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops import rings
from vllm_overlay.recoverssm.ops.moves import Paging, StateMoves, find_move, load_move
from vllm_overlay.recoverssm.ops.tensors import Records, VerifyRows


class LayerStack:
    """The offsets of each layer's `conv_tensors` or `ssm_tensors` from the first layer's.

    Offsets count 16 bytes, which tells the compiler that wide loads are safe.
    """

    def __init__(self, layers: Sequence[Sequence[torch.Tensor]]) -> None:
        offsets = []
        for tensors in layers:
            for tensor, first in zip(tensors, layers[0], strict=True):
                distance, misaligned = divmod(tensor.data_ptr() - first.data_ptr(), 16)
                alike = (tensor.dtype, tensor.stride()) == (first.dtype, first.stride())
                if misaligned or not alike:
                    raise ValueError("A group's layers must share dtype, strides and alignment.")
                offsets.append(distance)
        self.offsets = torch.tensor(offsets, dtype=torch.int64, device=first.device)
        self.layers = len(layers)


@triton.jit
def _in_layer(first_ptr: tl.tensor, offset_ptr: tl.tensor) -> tl.tensor:
    return first_ptr + tl.load(offset_ptr) * (128 // first_ptr.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _fold(
    state: tl.tensor, record_ptrs: tl.tuple, ring: tl.tuple,
    count: tl.tensor, head: tl.tensor, values: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return decay * state + sum(decay since * update key^T), over the ring's oldest records."""
    keys, updates, since, decay = rings.load_records(
        record_ptrs, ring, count, head, values, H, HV, K, V, T
    )
    updates, keys = tl.trans(updates * since[:, None]), keys.to(tl.float32)
    high = rings.round_to_tf32(updates)
    change = tl.dot(updates - high, keys, input_precision="tf32")
    change = tl.dot(high, keys, change, input_precision="tf32")
    # Tensor cores round their sums toward zero, which must not wear down the state.
    return tl.fma(state, decay, change)


@triton.jit
def _pick(lanes: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, lanes.to(tl.int32), 0))


def ssm_tensors(states: torch.Tensor, records: Records, moves: StateMoves) -> list[torch.Tensor]:
    """List a layer's tensors, in the order in which the kernel below reads their offsets."""
    return [states, records.updates, records.keys, records.decays, moves.table]


@triton.jit(do_not_specialize=["rows"])
def _commit_ssm_states_kernel(
    states_ptr: tl.tensor, updates_ptr: tl.tensor, keys_ptr: tl.tensor, decays_ptr: tl.tensor,
    offsets_ptr: tl.tensor, moves_ptr: tl.tensor, rings_ptr: tl.tensor, folded_ptr: tl.tensor,
    block_stride: tl.tensor, rows: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    offsets_ptr += tl.program_id(2) * 5
    moves_ptr = _in_layer(moves_ptr, offsets_ptr + 4)
    # Most rows have no fold due. So a program checks BLOCK_R rows, and visits the due ones. Each
    # row has two lanes. A crossed boundary's comes first, as the source is then the final block.
    lane = tl.arange(0, 2 * BLOCK_R)
    row, last = tl.program_id(1) + lane // 2 * tl.num_programs(1), lane % 2 == 1
    exists, row = row < rows, tl.minimum(row, rows - 1)
    sources, finals, counts, boundaries, to_boundaries = load_move(moves_ptr, row)
    row_rings, pending = rings.load_ring(rings_ptr, row)
    writes = exists & (finals != 0) & (tl.program_id(0) == 0) & (tl.program_id(2) == 0)
    counts = rings.advance(rings_ptr, folded_ptr, row, counts, writes)
    targets = tl.where(last, finals, boundaries)
    counts = tl.where(last, counts, pending + to_boundaries)
    due = (exists & (targets != 0) & ((counts > 0) | (targets != sources))).to(tl.int32)
    order = tl.cumsum(due) * due

    TILES: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    head, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    values = tile * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = rings.in_head(values[:, None], V)
    state_ptr = _in_layer(states_ptr, offsets_ptr) + (head * V + values[:, None]) * K
    state_ptr += tl.arange(0, K)[None, :]
    record_ptrs = (
        _in_layer(updates_ptr, offsets_ptr + 1),
        _in_layer(keys_ptr, offsets_ptr + 2),
        _in_layer(decays_ptr, offsets_ptr + 3),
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
    stack: LayerStack,  # Of `ssm_tensors`
    moves: StateMoves,  # As commit_conv_states has filled them
    num_reqs: int,
    rows: VerifyRows,
    folded: torch.Tensor,  # [slots], as `fill_layout` has read it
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
    grid = (value_heads * -(-value_size // block_v), -(-num_reqs // rows_per_program), stack.layers)
    _commit_ssm_states_kernel[grid](
        states_ptr=states, updates_ptr=records.updates, keys_ptr=records.keys,
        decays_ptr=records.decays, offsets_ptr=stack.offsets, moves_ptr=moves.table,
        rings_ptr=rows.rings, folded_ptr=folded, block_stride=states.stride(0), rows=num_reqs,
        H=records.keys.shape[1], HV=value_heads, K=key_size, V=value_size, T=records.max_query_len,
        BLOCK_V=block_v, BLOCK_R=rows_per_program, STAGES=stages, num_warps=warps,
    )  # fmt: skip


def conv_tensors(
    conv_state: torch.Tensor, moves: StateMoves, rows: VerifyRows, paging: Paging | None
) -> list[torch.Tensor]:
    """List a layer's tensors, in the order in which the kernel below reads their offsets."""
    return [conv_state, moves.table, rows.blocks, *([paging.block_table] if paging else [])]


@triton.jit
def _commit_conv_states_kernel(
    conv_state_ptr: tl.tensor, offsets_ptr: tl.tensor, num_sampled_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor, blocks_ptr: tl.tensor, block_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor, moves_ptr: tl.tensor, num_computed_ptr: tl.tensor,
    block_stride: tl.tensor, table_row_stride: tl.tensor, block_size: tl.tensor,
    CHANNELS: tl.constexpr, STATE_LEN: tl.constexpr, CHANNEL_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    offsets_ptr += tl.program_id(2) * (3 if block_table_ptr is None else 4)
    moves_ptr = _in_layer(moves_ptr, offsets_ptr + 1)
    blocks_ptr = _in_layer(blocks_ptr, offsets_ptr + 2)
    if block_table_ptr is not None:
        block_table_ptr = _in_layer(block_table_ptr, offsets_ptr + 3)
    source, final, accepted, boundary, to_boundary = find_move(
        num_sampled_ptr, query_start_loc_ptr, blocks_ptr, block_table_ptr, seq_lens_ptr, moves_ptr,
        num_computed_ptr, table_row_stride, block_size, tl.program_id(1), tl.program_id(0) == 0,
    )  # fmt: skip
    if (final == 0) | ((final == source) & (accepted == 1)):
        return
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    columns = tl.arange(0, BLOCK_H)[:, None]
    inside = (channels < CHANNELS) & (columns < STATE_LEN)
    front_ptr = _in_layer(conv_state_ptr, offsets_ptr)
    front_ptr += channels * CHANNEL_STRIDE + columns * COLUMN_STRIDE

    # The conv has shifted the state by one token, so after n tokens it starts at column n - 1.
    source_ptr = front_ptr + source * block_stride
    crossed = inside & (boundary != 0)
    at_boundary = tl.load(source_ptr + (to_boundary - 1) * COLUMN_STRIDE, mask=crossed)
    at_end = tl.load(source_ptr + (accepted - 1) * COLUMN_STRIDE, mask=inside)
    tl.debug_barrier()  # The move overlaps itself, and a channel's columns lie in several warps.
    tl.store(front_ptr + boundary * block_stride, at_boundary, mask=crossed)
    tl.store(front_ptr + final * block_stride, at_end, mask=inside)


def commit_conv_states(
    conv_state: torch.Tensor,  # [blocks, channels, state_len + drafts], the first layer's
    state_len: int,
    stack: LayerStack,  # Of `conv_tensors`
    num_sampled: torch.Tensor,  # Padding rows come after these.
    rows: VerifyRows,
    paging: Paging | None,
    moves: StateMoves,
) -> None:
    """Fill `moves`, and move each row's accepted conv state to the front for the next step.

    One launch does both, because at small batches the host's time for a launch is what counts.
    """
    count, channels = num_sampled.shape[0], conv_state.shape[1]
    assert count <= min(rows.blocks.shape[0], moves.table.shape[0])
    block_stride, channel_stride, column_stride = conv_state.stride()
    # Plain integers: triton.next_power_of_2 and triton.cdiv each cost microseconds a call.
    block_h = 1 << (state_len - 1).bit_length()
    block_c = 4096 // block_h
    # Without drafts the conv has left each state in place, and only the moves are written.
    tiles = -(-channels // block_c) if conv_state.shape[2] > state_len else 1
    _commit_conv_states_kernel[tiles, count, stack.layers](
        conv_state_ptr=conv_state, offsets_ptr=stack.offsets, num_sampled_ptr=num_sampled,
        query_start_loc_ptr=rows.query_start_loc, blocks_ptr=rows.blocks,
        block_table_ptr=paging and paging.block_table, seq_lens_ptr=paging and paging.seq_lens,
        moves_ptr=moves.table, num_computed_ptr=moves.num_computed_tokens,
        block_stride=block_stride, table_row_stride=paging.block_table.stride(0) if paging else 0,
        block_size=paging.block_size if paging else 0, CHANNELS=channels, STATE_LEN=state_len,
        CHANNEL_STRIDE=channel_stride, COLUMN_STRIDE=column_stride,
        BLOCK_C=block_c, BLOCK_H=block_h,
    )  # fmt: skip
