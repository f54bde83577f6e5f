"""Attention of many query rows on a request's exact tail, after that on its codes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from vllm_overlay.common.attention.ops.hopper.items import Mask, Span
from vllm_overlay.common.attention.ops.hopper.layouts import barrier, shared_layout
from vllm_overlay.common.attention.ops.variants import soft_cap
from vllm_overlay.dotcache.ops.hopper import rows
from vllm_overlay.dotcache.ops.hopper.rows import columns, lines
from vllm_overlay.dotcache.ops.tail import Tail

_TILE = gl.constexpr(32)
COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _fetch(tail: Tail, span: Span, position: gl.tensor, buffers: gl.tuple) -> None:
    D: gl.constexpr = buffers[1].shape[1]
    token = position + lines(_TILE, COPY_LAYOUT)
    entry = gl.load(span.table_row_ptr - token, token < span.end, 0)
    ptrs = tail.vectors_ptr + (entry * tail.KV_HEADS + span.kv_head) * 2 * D
    ptrs += columns(D, COPY_LAYOUT)
    async_copy.async_copy_global_to_shared(buffers[1], ptrs, token < span.end)
    async_copy.async_copy_global_to_shared(buffers[2], ptrs + D, token < span.end)
    async_copy.commit_group()


@gluon.jit
def begin(
    tail: Tail, span: Span, query_ptrs: gl.tensor, live: gl.tensor, D: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, ...]:
    """Start to copy the queries, and the first keys and values. They arrive in that order.

    The span's table is the entries, to be indexed by -position.
    """
    DTYPE: gl.constexpr = query_ptrs.dtype.element_ty
    buffers = (
        gl.allocate_shared_memory(DTYPE, [live.shape[0], D], shared_layout(D, DTYPE)),
        gl.allocate_shared_memory(DTYPE, [_TILE, D], shared_layout(D, DTYPE)),
        gl.allocate_shared_memory(DTYPE, [_TILE, D], shared_layout(D, DTYPE)),
    )
    if span.start < span.end:
        ptrs = query_ptrs[:, None] + columns(D, COPY_LAYOUT)
        async_copy.async_copy_global_to_shared(buffers[0], ptrs, live[:, None])
        _fetch(tail, span, span.start, buffers)
    return buffers


@gluon.jit
def add(
    output: gl.tensor, lse: gl.tensor, tail: Tail, span: Span, buffers: gl.tuple, mask: Mask,
    scale: gl.tensor, GROUP: gl.constexpr, WINDOW: gl.constexpr, SOFT_CAP: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """Add the span to a normalised output [rows, D] and its lse."""
    N: gl.constexpr = output.shape[0]
    for position in range(span.start, span.end, _TILE):
        if position > span.start:
            _fetch(tail, span, position, buffers)
        async_copy.wait_group(0)
        barrier()
        keys = buffers[1].permute((1, 0)).load(rows.factor(1, N))
        scores = soft_cap(rows.times(buffers[0].load(rows.factor(0, N)), keys) * scale, SOFT_CAP)
        token = position + columns(_TILE, rows.layout(N))
        seen = mask.seen + (mask.first_row + lines(N, rows.layout(N))) // GROUP
        visible = token < gl.minimum(seen, span.end)
        if WINDOW:
            visible &= token >= seen - WINDOW
        scores = gl.where(visible, scores, float("-inf"))
        m_i = gl.maximum(lse, gl.max(scores, axis=1))
        weights, kept = gl.exp2(scores - m_i[:, None]), gl.exp2(lse - m_i)
        l_i = kept + gl.sum(weights, axis=1)
        inverse, lse = rows.reciprocal(l_i), m_i + gl.log2(l_i)
        weights = (weights * inverse[:, None]).to(keys.dtype)
        output = mma_v2(
            gl.convert_layout(weights, rows.factor(0, N)), buffers[2].load(rows.factor(1, N)),
            output * (kept * inverse)[:, None],
        )  # fmt: skip
    return output, lse
