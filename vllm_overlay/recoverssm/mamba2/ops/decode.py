"""Verify without drafts. With one token a row, plain multiplies keep up with memory."""

import triton
import triton.language as tl

from vllm_overlay.common import dependent_launch
from vllm_overlay.recoverssm.ops import rings
from vllm_overlay.recoverssm.ops.softplus import softplus


@triton.jit
def _load_tiles(
    state_ptr: tl.tensor, values: tl.tensor, V: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Load the rows `values` of a head's state. Call it first: all else then hides behind it."""
    state_ptrs = state_ptr + values[:, None] * K + tl.arange(0, BLOCK_K)[None, :]
    tiles, inside = (), rings.in_head(values[:, None], V)
    for start in tl.static_range(0, K, BLOCK_K):
        tiles += (tl.load(state_ptrs + start, mask=inside, other=0.0),)  # type: ignore[assignment]
    return tiles


@triton.jit
def _multiply(tiles: tl.tuple, records: tl.tuple, vector_ptr: tl.tensor) -> tl.tensor:
    """Return the current state times one vector, without tensor cores."""
    keys, updates, since, decay = rings.multiply_decays(records)
    BLOCK_K: tl.constexpr = tiles[0].shape[1]
    # Loaded for each key, or else the keys would be moved into the vector's layout.
    places = tl.arange(0, keys.shape[1])[None, :] + tl.zeros(keys.shape, tl.int32)
    overlaps = tl.sum(keys.to(tl.float32) * tl.load(vector_ptr + places).to(tl.float32), axis=1)
    from_records = tl.sum(updates * (overlaps * since)[:, None], axis=0)
    total = tl.zeros(tiles[0].shape, tl.float32)  # Tiles are summed first, so few lanes exchange.
    for index in tl.static_range(len(tiles)):
        part = tl.load(vector_ptr + index * BLOCK_K + tl.arange(0, BLOCK_K)[None, :])
        total += tiles[index].to(tl.float32) * part.to(tl.float32)
    return decay * tl.sum(total, axis=1) + from_records


@triton.jit
def _mamba2_decode_kernel(
    xbc_ptr: tl.tensor, dt_ptr: tl.tensor, a_ptr: tl.tensor, d_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor, states_ptr: tl.tensor, query_start_loc_ptr: tl.tensor,
    blocks_ptr: tl.tensor, rings_ptr: tl.tensor, count_ptr: tl.tensor, updates_ptr: tl.tensor,
    keys_ptr: tl.tensor, decays_ptr: tl.tensor, out_ptr: tl.tensor, xbc_row_stride: tl.tensor,
    dt_row_stride: tl.tensor, block_stride: tl.tensor,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr, PDL: tl.constexpr,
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
        token = tl.load(query_start_loc_ptr + row).to(tl.int64)
        is_token = tl.load(query_start_loc_ptr + row + 1) > token
        block = tl.load(blocks_ptr + row).to(tl.int64)
        ring, pending = rings.load_ring(rings_ptr, row)
        values, channels = tile * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, K)
        inside, out_ptrs = rings.in_head(values, V), out_ptr + (token * HV + head) * V + values
        if block == 0:
            tl.store(out_ptrs, 0.0, mask=inside & is_token)
        else:
            state_ptr = states_ptr + block * block_stride + head * (V * K)
            tiles = _load_tiles(state_ptr, values, V, K, BLOCK_K)
            token_ptr = xbc_ptr + token * xbc_row_stride
            b_ptr = token_ptr + HV * V + group * K
            B, C = tl.load(b_ptr + channels), tl.load(b_ptr + H * K + channels)
            x = tl.load(token_ptr + head * V + values, mask=inside, other=0.0).to(tl.float32)
            dt = tl.load(dt_ptr + token * dt_row_stride + head).to(tl.float32)
            A, D = tl.load(a_ptr + head).to(tl.float32), tl.load(d_ptr + head).to(tl.float32)
            dt_bias = tl.load(dt_bias_ptr + head).to(tl.float32)
            records = rings.load_records(record_ptrs, ring, pending, head, values, H, HV, K, V, 1)
            past = _multiply(tiles, records, b_ptr + H * K)

            dt = softplus(dt + dt_bias)
            decay, overlap = tl.exp(dt * A), tl.sum(B.to(tl.float32) * C.to(tl.float32))
            tl.store(out_ptrs, decay * past + (overlap * dt + D) * x, mask=inside)
            record = rings.record_index(ring, pending, head, HV, 1)
            tl.store(updates_ptr + record * V + values, dt * x, mask=inside)
            if tile == 0:
                tl.store(decays_ptr + record, decay)
                if head % (HV // H) == 0:
                    key_record = rings.record_index(ring, pending, group, H, 1)
                    tl.store(keys_ptr + key_record * K + channels, B)
