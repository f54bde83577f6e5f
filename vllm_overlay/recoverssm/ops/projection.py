"""A request's current state times a few vectors, from its page and its pending records."""

import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops import rings

LARGEST_TILE = 8192  # Elements of the state. Two tiles then fit in any GPU's shared memory.
_BULK_PREFETCH = tl.constexpr(
    "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
    "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def project(
    state_ptr: tl.tensor, vector_ptrs: tl.tensor, is_vector: tl.tensor, values: tl.tensor,
    V: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return state @ vectors on tensor cores, for the rows `values` [rows, 1] of a head's state.

    16-bit keys are exact in tf32, and two tf32 terms hold an fp32 state. The queries need both
    terms too: with one, several percent of the 16-bit outputs round the other way.
    """
    channels = tl.arange(0, BLOCK_K)
    state_ptrs = state_ptr + values * K + channels[None, :]
    vector_ptrs += channels[:, None]
    total = tl.zeros([values.shape[0], is_vector.shape[1]], tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        vectors = tl.load(vector_ptrs + start, mask=is_vector, other=0.0).to(tl.float32)
        state = tl.load(state_ptrs + start, mask=rings.in_head(values, V), other=0.0).to(tl.float32)
        if state_ptr.dtype.element_ty == tl.float32:
            high = rings.round_to_tf32(state)
            # Triton 3.8 copies an operand through shared memory if an earlier product has computed
            # it. This order and these signs give the second product operands of its own.
            total = tl.dot(high, vectors, total, input_precision="tf32")
            total = tl.dot(high - state, -vectors, total, input_precision="tf32")
        else:
            total = tl.dot(state, vectors, total, input_precision="tf32")
    return total


@triton.jit
def add_records(
    total: tl.tensor, vector_ptrs: tl.tensor, is_vector: tl.tensor, records: tl.tuple,
    pending: tl.tensor, has_ring: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Add the pending records to `project`'s product. Their state is never built."""
    keys, updates, since, decay = records
    vectors = tl.load(vector_ptrs + tl.arange(0, keys.shape[1])[:, None], mask=is_vector, other=0.0)
    overlaps = tl.zeros([keys.shape[0], vectors.shape[1]], tl.float32)
    total *= decay
    # In one block, both products would get the small one's layout, and every warp do all the work.
    if pending > 0:
        overlaps = tl.dot(keys, vectors) * since[:, None]
    if has_ring:
        total += tl.dot(tl.trans(updates), overlaps, input_precision="tf32x3")
    return total


@triton.jit
def multiply(
    state_ptr: tl.tensor, vector_ptrs: tl.tuple, records: tl.tuple, values: tl.tensor,
    V: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the current state times each vector, for its rows `values`, without tensor cores."""
    keys, updates, since, decay = records
    channels, inside = tl.arange(0, BLOCK_K)[None, :], rings.in_head(values[:, None], V)
    tiles, products = (), ()
    for start in tl.static_range(0, K, BLOCK_K):
        tile_ptrs = state_ptr + values[:, None] * K + start + channels
        tiles += (tl.load(tile_ptrs, mask=inside, other=0.0),)  # type: ignore[assignment]
    for i in tl.static_range(len(vector_ptrs)):
        whole = tl.load(vector_ptrs[i] + tl.arange(0, K)[None, :]).to(tl.float32)
        overlaps = tl.sum(keys.to(tl.float32) * whole, axis=1) * since
        from_records = tl.sum(updates * overlaps[:, None], axis=0)
        # Summed across tiles first, so that few lanes exchange their sums.
        total = tl.zeros([values.shape[0], BLOCK_K], tl.float32)
        for j in tl.static_range(K // BLOCK_K):
            part = tl.load(vector_ptrs[i] + j * BLOCK_K + channels).to(tl.float32)
            total += tiles[j].to(tl.float32) * part
        products += (decay * tl.sum(total, axis=1) + from_records,)  # type: ignore[assignment]
    return products


@triton.jit
def prefetch(
    head_ptr: tl.tensor, ELEMENTS: tl.constexpr, block_stride: tl.tensor, blocks_ptr: tl.tensor,
    count_ptr: tl.tensor, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Start a head's state on its way into L2: in this program's row, and AHEAD rows later.

    It needs no wait for the conv, which has itself waited for the layout.
    """
    BITS: tl.constexpr = head_ptr.dtype.element_ty.primitive_bitwidth
    if PDL and AHEAD is not None:
        rows = tl.num_programs(1) if count_ptr is None else tl.load(count_ptr)
        for turn in tl.static_range(2 if AHEAD else 1):
            row = tl.program_id(1) + turn * AHEAD
            block = tl.load(blocks_ptr + row, mask=row < rows, other=0).to(tl.int64)
            if block != 0:
                address = (head_ptr + block * block_stride).to(tl.int64) & -16
                size = tl.full([], ELEMENTS * BITS // 8, tl.int32)
                tl.inline_asm_elementwise(
                    _BULK_PREFETCH, "=&r,l,r", [address, size], tl.int32, is_pure=False, pack=1
                )
