"""A request's current state times a few vectors, from its page and its pending records."""

import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops import rings

LARGEST_TILE = 8192  # Elements of the state. Two tiles then fit in any GPU's shared memory.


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
    keys, updates, since, decay = rings.multiply_decays(records)
    vectors = tl.load(vector_ptrs + tl.arange(0, keys.shape[1])[:, None], mask=is_vector, other=0.0)
    overlaps = tl.zeros([keys.shape[0], vectors.shape[1]], tl.float32)
    total *= decay
    # In one block, both products would get the small one's layout, and every warp do all the work.
    if pending > 0:
        overlaps = tl.dot(keys, vectors) * since[:, None]
    if has_ring:
        total += tl.dot(tl.trans(updates), overlaps, input_precision="tf32x3")
    return total
