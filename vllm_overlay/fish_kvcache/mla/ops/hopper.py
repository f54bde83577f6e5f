"""The attention kernel for Hopper, in Gluon. It computes what `portable` does.

A q tile's output fills the registers of two warp groups. So a third holds its queries, in registers
too, and computes the softmax weights a tile ahead of them. That leaves shared memory for three key
tiles: one being loaded, one being scored, and one whose values are being summed.

The summing warps are the last to use a stage, so they start its next load. Two barriers for each
stage say that it is `loaded`, and that it is `scored`.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vllm_overlay.common import dependent_launch
from vllm_overlay.fish_kvcache.mla.ops.work_items import BLOCK_Q, TILE, WorkItem, load_item, tile_at

# With the scoring warp group, 12 warps share an SM's registers.
LAUNCH = {"num_warps": 8, "maxnreg": 168}

_STAGES = gl.constexpr(3)
_sync = getattr(gl, "barrier", None) or gl.thread_barrier  # Its name up to Triton 3.6.


class _Queries(NamedTuple):
    latent: tl.tuple  # A pointer, and the strides of tokens and of heads.
    rope: tl.tuple
    grouped_tokens_ptr: tl.tensor
    num_tokens: tl.tensor


class _Pages(NamedTuple):
    latents: tma.tensor_descriptor
    ropes: tma.tensor_descriptor
    block_table_ptr: tl.tensor
    table_row_stride: tl.tensor


class _Cursor(NamedTuple):
    """The tile to load next, which may belong to a later work item."""

    item: WorkItem
    step: tl.tensor
    block: tl.tensor


class _Shared(NamedTuple):
    """Shared memory. The first six have a part for each stage."""

    latents: gl.shared_memory_descriptor
    ropes: gl.shared_memory_descriptor
    weights: (
        gl.shared_memory_descriptor
    )  # With a 16-bit cache, they take the place of the scored `ropes`.
    decays: gl.shared_memory_descriptor  # An item's last, like its weights, also normalizes.
    loaded: gl.shared_memory_descriptor
    scored: gl.shared_memory_descriptor
    q_first: gl.shared_memory_descriptor
    q_rope: gl.shared_memory_descriptor
    q_part: gl.shared_memory_descriptor  # Queries pass through it on their way to registers.
    dequantized: (
        gl.shared_memory_descriptor
    )  # An FP8 tile in fp16: tensor cores cannot transpose 8-bit operands.


@gluon.constexpr_function
def _swizzled(columns: int, bits: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank)


@gluon.constexpr_function
def _by_rows(columns: int, bits: int, warps: int) -> gl.BlockedLayout:
    """16 bytes for each thread."""
    threads = min(8, columns * bits // 128)
    return gl.BlockedLayout([1, 128 // bits], [32 // threads, threads], [warps, 1], [1, 0])


@gluon.jit
def _load_q(
    queries: _Queries, source: tl.tuple, item: WorkItem, HEADS: gl.constexpr,
    COLUMNS: gl.constexpr, PARTS: gl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    q_ptr, token_stride, head_stride = source
    layout: gl.constexpr = _by_rows(COLUMNS, q_ptr.dtype.element_ty.primitive_bitwidth, 4)
    lane = gl.arange(0, BLOCK_Q, gl.SliceLayout(1, layout))
    real, token = lane < item.rows, (item.first_row + lane) // HEADS
    place = token - queries.num_tokens
    grouped = real & (place >= 0)
    token = gl.where(grouped, gl.load(queries.grouped_tokens_ptr + place, grouped), token)
    row_ptrs = q_ptr + token.to(gl.int64) * token_stride
    row_ptrs += (item.first_row + lane) % HEADS * head_stride
    ptrs = row_ptrs[:, None] + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]
    parts = ()
    for part in gl.static_range(PARTS):
        parts += (gl.load(ptrs + part * COLUMNS, real[:, None], 0.0),)  # type: ignore
    return parts


@gluon.jit
def _mask(scores: tl.tensor, item: WorkItem, left: tl.tensor, HEADS: gl.constexpr) -> tl.tensor:
    first = tile_at(item, item.tiles - left) * TILE
    early = gl.maximum(first + TILE - item.kv_len, 0)  # See `_load_tile`.
    token = (item.first_row + gl.arange(0, BLOCK_Q, gl.SliceLayout(1, scores.type.layout))) // HEADS
    visible = token + item.causal_offset - first + early
    column = gl.arange(0, TILE, gl.SliceLayout(0, scores.type.layout))[None, :]
    return gl.where((column >= early) & (column < visible[:, None]), scores, float("-inf"))


@gluon.jit
def _hold_queries(
    shared: _Shared, queries: _Queries, item: WorkItem, operand: gl.constexpr, HEADS: gl.constexpr
) -> tl.tuple:
    """Bring a q tile's latents into registers, in pieces, but for what `shared` keeps.

    ptxas leaves products 158 of a thread's 184 registers. The scores take 32 and all 512 channels
    would take 128, so the first 32 bytes of each row stay in shared memory, as do the ropes.
    """
    FIRST: gl.constexpr = shared.q_first.shape[1]
    PART: gl.constexpr = shared.q_part.shape[1]
    parts = _load_q(queries, queries.latent, item, HEADS, PART, shared.latents.shape[2] // PART)
    ropes = _load_q(queries, queries.rope, item, HEADS, shared.q_rope.shape[1], 1)
    shared.q_part.store(parts[0])
    _sync()
    shared.q_first.store(shared.q_part.slice(0, FIRST, 1).load(operand))
    pieces = (
        shared.q_part.slice(FIRST, FIRST, 1).load(operand),
        shared.q_part.slice(2 * FIRST, 2 * FIRST, 1).load(operand),
    )
    for part in gl.static_range(1, len(parts)):
        _sync()
        shared.q_part.store(parts[part])
        _sync()
        pieces += (shared.q_part.load(operand),)  # type: ignore
    _sync()
    shared.q_rope.store(ropes[0])
    hopper.fence_async_shared()
    _sync()
    return pieces


@gluon.jit
def _add_product(
    scores: tl.tensor, q: tl.tensor, keys: gl.shared_memory_descriptor, START: gl.constexpr
) -> tl.tensor:
    keys = keys.slice(START, q.shape[1], 1).permute((1, 0))
    return hopper.warpgroup_mma(q, keys, scores, is_async=True)


@gluon.jit
def _multiply(
    shared: _Shared, pieces: tl.tuple, stage: tl.tensor, owed: tl.tensor, layout: gl.constexpr
) -> tl.tensor:
    """A tile's scores. If the tile before is `owed` to the summing warps, they get it near the end.

    Their product then runs beside this tile's softmax. Any sooner, it would only delay these.
    """
    FIRST: gl.constexpr = shared.q_first.shape[1]
    latents, ropes = shared.latents.index(stage), shared.ropes.index(stage).permute((1, 0))
    scores = gl.zeros([BLOCK_Q, TILE], gl.float32, layout)
    scores = hopper.warpgroup_mma(shared.q_rope, ropes, scores, use_acc=False, is_async=True)
    scores = _add_product(scores, shared.q_first, latents, 0)
    scores = _add_product(scores, pieces[0], latents, FIRST)
    scores = _add_product(scores, pieces[1], latents, 2 * FIRST)
    for piece in gl.static_range(2, len(pieces)):
        if piece == len(pieces) - 2:
            mbarrier.arrive(shared.scored.index((stage + _STAGES - 1) % _STAGES), pred=owed)
        scores = _add_product(scores, pieces[piece], latents, (piece - 1) * 4 * FIRST)
    return hopper.warpgroup_mma_wait(0, [scores])


@gluon.jit
def _score(
    shared: _Shared, queries: _Queries, items_ptr: tl.tensor, lse_ptr: tl.tensor, scale: tl.tensor,
    HEADS: gl.constexpr,
) -> None:  # fmt: skip
    BITS: gl.constexpr = shared.latents.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 256 // BITS])
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    # Registers are short, so the item is loaded again wherever it is needed.
    index, count = gl.program_id(0), 0
    while load_item(items_ptr, index).tiles > 0:
        item = load_item(items_ptr, index)
        q = _hold_queries(shared, queries, item, gl.DotOperandLayout(0, layout, 32 // BITS), HEADS)
        peak = gl.full([BLOCK_Q], -1e30, gl.float32, by_row)
        total = gl.zeros([BLOCK_Q], gl.float32, by_row)
        unmasked = gl.minimum(item.first_row // HEADS + item.causal_offset, item.kv_len) // TILE
        masked_from = count + unmasked - item.first_tile - item.rotation
        wraps_at, end = count + item.tiles - item.rotation, count + item.tiles
        owed = gl.to_tensor(False)
        while count < end:
            stage = count % _STAGES
            mbarrier.wait(shared.loaded.index(stage), count // _STAGES & 1)
            scores = _multiply(shared, q, stage, owed, layout)
            if gl.where(count < wraps_at, count, count - item.tiles) >= masked_from:
                scores = _mask(scores, load_item(items_ptr, index), end - count, HEADS)
            new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
            weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + gl.sum(weights, 1)
            count += 1
            if count == end:
                inverse = 1 / gl.maximum(
                    total, 1e-30
                )  # A split may lie wholly after a row's token.
                weights, decay = weights * inverse[:, None], decay * inverse
            _sync()  # Every warp has read the ropes.
            shared.weights.index(stage).store(weights.to(shared.weights.dtype))
            shared.decays.index(stage).store(decay)
            hopper.fence_async_shared()
            _sync()
            owed = count < end
            mbarrier.arrive(shared.scored.index(stage), pred=not owed)
        item, lane = load_item(items_ptr, index), gl.arange(0, BLOCK_Q, by_row)
        gl.store(lse_ptr + item.out_row + lane, peak + gl.log2(total), lane < item.rows)
        index = item.next


@gluon.jit
def _point_at(pages: _Pages, item: WorkItem, step: tl.tensor, BLOCK_SIZE: gl.constexpr) -> _Cursor:
    row_ptr = pages.block_table_ptr + item.req.to(gl.int64) * pages.table_row_stride
    block = gl.load(row_ptr + tile_at(item, step) // (BLOCK_SIZE // TILE), step < item.tiles, 0)
    return _Cursor(item, step, block)


@gluon.jit
def _load_tile(
    shared: _Shared, pages: _Pages, cursor: _Cursor, items_ptr: tl.tensor, stage: tl.tensor,
    BLOCK_SIZE: gl.constexpr,
) -> _Cursor:  # fmt: skip
    """Start to load the cursor's tile, if there is one, and move on.

    A last tile is loaded early enough to end with the request, since what follows may be NaN. It
    then starts with earlier tokens, or with the zeros that TMA reads before a block.
    """
    LATENT: gl.constexpr = shared.latents.shape[2]
    ROPE: gl.constexpr = shared.ropes.shape[2]
    BYTES: gl.constexpr = TILE * (LATENT + ROPE) * shared.latents.dtype.primitive_bitwidth // 8
    item, step, block = cursor
    first, exists, loaded = (
        tile_at(item, step) * TILE,
        step < item.tiles,
        shared.loaded.index(stage),
    )
    slot = first % BLOCK_SIZE - gl.maximum(first + TILE - item.kv_len, 0)
    latents = shared.latents.index(stage).reshape([1, TILE, LATENT])
    ropes = shared.ropes.index(stage).reshape([1, TILE, ROPE])
    mbarrier.expect(loaded, BYTES, pred=exists)
    tma.async_copy_global_to_shared(pages.latents, [block, slot, 0], loaded, latents, pred=exists)
    tma.async_copy_global_to_shared(pages.ropes, [block, slot, LATENT], loaded, ropes, pred=exists)
    step += 1
    if step == item.tiles:
        item, step = load_item(items_ptr, item.next), 0
    return _point_at(pages, item, step, BLOCK_SIZE)


@gluon.jit
def _sum_values(
    shared: _Shared, pages: _Pages, cursor: _Cursor, items_ptr: tl.tensor, out_ptr: tl.tensor,
    k_scale: tl.tensor, BLOCK_SIZE: gl.constexpr,
) -> None:  # fmt: skip
    LATENT: gl.constexpr = shared.latents.shape[2]
    FP8: gl.constexpr = shared.latents.dtype.primitive_bitwidth == 8
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, LATENT // 2, 16])
    index, count = gl.program_id(0), 0
    while load_item(items_ptr, index).tiles > 0:
        acc = gl.zeros([BLOCK_Q, LATENT], gl.float32, layout)
        for _ in range(load_item(items_ptr, index).tiles):
            free = (count + _STAGES - 1) % _STAGES
            cursor = _load_tile(shared, pages, cursor, items_ptr, free, BLOCK_SIZE)
            stage, phase = count % _STAGES, count // _STAGES & 1
            mbarrier.wait(shared.loaded.index(stage), phase)
            if FP8:
                values = shared.dequantized
                for column in gl.static_range(0, LATENT, 256):
                    codes = shared.latents.index(stage).slice(column, 256, 1)
                    codes = codes.load(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0]))
                    values.slice(column, 256, 1).store(codes.to(gl.float16))
                hopper.fence_async_shared()
                _sync()
            else:
                values = shared.latents.index(stage)
            mbarrier.wait(shared.scored.index(stage), phase)
            acc *= shared.decays.index(stage).load(gl.SliceLayout(1, layout))[:, None]
            acc = hopper.warpgroup_mma(shared.weights.index(stage), values, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, [acc])
            _sync()
            count += 1

        # The output passes through the values' memory, so that each thread stores 16 bytes.
        item = load_item(items_ptr, index)
        dtype: gl.constexpr = out_ptr.dtype.element_ty
        staged = shared.dequantized if FP8 else shared.latents.index((count - 1) % _STAGES)
        staged.store((acc * k_scale if FP8 else acc).to(dtype).to(staged.dtype, bitcast=True))
        _sync()
        wide: gl.constexpr = _by_rows(LATENT, 16, 8)
        out = staged.load(wide).to(dtype, bitcast=True)
        hopper.fence_async_shared()
        _sync()
        lane = gl.arange(0, BLOCK_Q, gl.SliceLayout(1, wide))[:, None]
        ptrs = out_ptr + (item.out_row + lane).to(gl.int64) * LATENT
        gl.store(
            ptrs + gl.arange(0, LATENT, gl.SliceLayout(0, wide))[None, :], out, lane < item.rows
        )
        index = item.next


@gluon.jit
def _allocate(DTYPE: gl.constexpr, LATENT: gl.constexpr, ROPE: gl.constexpr) -> _Shared:
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    wide: gl.constexpr = _swizzled(LATENT, BITS)
    narrow: gl.constexpr = _swizzled(ROPE, BITS)
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    latents = gl.allocate_shared_memory(DTYPE, [_STAGES, TILE, LATENT], wide)
    ropes = gl.allocate_shared_memory(DTYPE, [_STAGES, TILE, ROPE], narrow)
    q_rope = gl.allocate_shared_memory(DTYPE, [BLOCK_Q, ROPE], narrow)
    q_first = gl.allocate_shared_memory(DTYPE, [BLOCK_Q, 256 // BITS], _swizzled(256 // BITS, BITS))
    if BITS == 8:
        halves: gl.constexpr = _swizzled(TILE, 16)
        weights = gl.allocate_shared_memory(gl.float16, [_STAGES, BLOCK_Q, TILE], halves)
        values = gl.allocate_shared_memory(gl.float16, [TILE, LATENT], halves)
        q_part = gl.allocate_shared_memory(DTYPE, [BLOCK_Q, 128], wide)
    else:
        gl.static_assert(ROPE == TILE)
        weights, values, q_part = ropes, latents, q_rope
    decays = gl.allocate_shared_memory(gl.float32, [_STAGES, BLOCK_Q], flat)
    loaded = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    scored = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(loaded.index(stage), count=1)
        mbarrier.init(scored.index(stage), count=1)
    hopper.fence_async_shared()
    return _Shared(latents, ropes, weights, decays, loaded, scored, q_first, q_rope, q_part, values)


@gluon.jit(
    do_not_specialize=["table_row_stride", "num_tokens"],
    do_not_specialize_on_alignment=["block_table_ptr", "q_scale_ptr", "k_scale_ptr"],
)
def attention_kernel(
    latent_desc: tma.tensor_descriptor, rope_desc: tma.tensor_descriptor,
    q_ptr: tl.tensor, q_token_stride: tl.tensor, q_head_stride: tl.tensor,
    q_rope_ptr: tl.tensor, q_rope_token_stride: tl.tensor, q_rope_head_stride: tl.tensor,
    block_table_ptr: tl.tensor, table_row_stride: tl.tensor, items_ptr: tl.tensor,
    grouped_tokens_ptr: tl.tensor, num_tokens: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    scale: tl.tensor, q_scale_ptr: tl.tensor, k_scale_ptr: tl.tensor,
    HEADS: gl.constexpr, LATENT: gl.constexpr, ROPE: gl.constexpr, BLOCK_SIZE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    shared = _allocate(latent_desc.dtype, LATENT, ROPE)
    dependent_launch.wait(PDL)
    dependent_launch.release(PDL)
    pages = _Pages(latent_desc, rope_desc, block_table_ptr, table_row_stride)
    cursor = _point_at(pages, load_item(items_ptr, gl.program_id(0)), gl.to_tensor(0), BLOCK_SIZE)
    for stage in gl.static_range(_STAGES - 1):
        cursor = _load_tile(shared, pages, cursor, items_ptr, stage, BLOCK_SIZE)
    k_scale = gl.to_tensor(1.0)
    if k_scale_ptr is not None:
        k_scale = gl.load(k_scale_ptr)
        scale *= gl.load(q_scale_ptr) * k_scale
    queries = _Queries(
        (q_ptr, q_token_stride, q_head_stride),
        (q_rope_ptr, q_rope_token_stride, q_rope_head_stride), grouped_tokens_ptr, num_tokens,
    )  # fmt: skip
    SCORING_REGISTERS: gl.constexpr = 152 if k_scale_ptr is not None else 184
    gl.warp_specialize(
        [
            (_sum_values, (shared, pages, cursor, items_ptr, out_ptr, k_scale, BLOCK_SIZE)),
            (_score, (shared, queries, items_ptr, lse_ptr, scale, HEADS)),
        ],
        [4], [SCORING_REGISTERS],
    )  # fmt: skip


class _Address(NamedTuple):
    """What a descriptor needs of a tensor. Unlike the tensor, it keeps no memory alive."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


def describe(kv_cache: torch.Tensor, latent: int) -> tuple[TensorDescriptor, ...]:
    """TMA's views of a tile's latents and of its ropes."""
    address = _Address(kv_cache.data_ptr(), kv_cache.dtype)
    return _describe(address, kv_cache.shape[1:], kv_cache.stride(), latent)


@cache
def _describe(
    address: _Address, page: tuple[int, ...], strides: tuple[int, ...], latent: int
) -> tuple[TensorDescriptor, ...]:
    # They do not end with the cache, which vLLM may extend after a graph has captured them.
    whole, bits = (address, [2**31 - 1, *page], [*strides]), 8 * address.dtype.itemsize
    return tuple(
        TensorDescriptor(*whole, [1, TILE.value, size], _swizzled(size, bits, 3))
        for size in (latent, page[1] - latent)
    )
