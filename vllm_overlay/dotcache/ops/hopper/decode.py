"""The warp-specialised decode kernel. A consumer rotates its queries and outputs in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from vllm_overlay.common.attention.ops.frame import Queries, Work
from vllm_overlay.common.attention.ops.geometry import QTiling
from vllm_overlay.common.attention.ops.hopper import frame
from vllm_overlay.common.attention.ops.hopper.pipeline import DIVIDED, Source, Span, Stages
from vllm_overlay.common.attention.ops.merge import Results
from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.half_rotation import SHRINK
from vllm_overlay.dotcache.ops.hopper import producer
from vllm_overlay.dotcache.ops.hopper.producer import Pages


@gluon.jit
def _channels(x: gl.tensor) -> gl.tensor:
    return gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]


@gluon.jit
def _scrambling(channel: gl.tensor) -> gl.tensor:
    """The signs of `basis.hadamard`. Bit by bit, as the compiler knows most of a channel's bits."""
    odd = channel & channel >> 1 & 1
    for bit in gl.static_range(1, 7):
        odd ^= (channel >> bit & 1) & (channel >> (bit + 1) & 1)
    return (odd << 31 | 0x3F800000).to(gl.float32, bitcast=True)


@gluon.jit
def _butterfly(x: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    """Sums and differences of the channels that lie STRIDE apart, in the layout of a product."""
    if STRIDE == 2 or STRIDE == 4:  # Those lie in a neighbouring thread.
        other = gl.inline_asm_elementwise(
            f"shfl.sync.bfly.b32 $0, $1, {STRIDE // 2}, 31, 0xffffffff;", "=f,f", [x], gl.float32,
            is_pure=False, pack=1,
        )  # fmt: skip
        return x * gl.where((_channels(x) & STRIDE) == 0, 1.0, -1.0) + other
    else:
        pairs = gl.reshape(x, [x.shape[0], x.shape[1] // (2 * STRIDE), 2, STRIDE])
        a, b = gl.split(gl.permute(pairs, (0, 1, 3, 2)))
        mixed = gl.reshape(gl.permute(gl.join(a + b, a - b), (0, 1, 3, 2)), x.shape)
        return gl.convert_layout(mixed, x.type.layout, assert_trivial=True)


@gluon.jit
def _hadamard(x: gl.tensor) -> gl.tensor:
    """Without its norm."""
    for bit in gl.static_range(8):
        if x.shape[1] > (1 << bit):
            x = _butterfly(x, 1 << bit)
    return x


@gluon.jit
def _load_queries(
    pages: Pages, kv_head: gl.tensor, query_ptrs: gl.tensor, live: gl.tensor
) -> tuple[gl.tensor, ...]:
    channel = gl.arange(0, pages.D, gl.SliceLayout(0, live.type.layout.parent))[None, :]
    query = gl.load(query_ptrs[:, None] + channel, live[:, None], 0.0).to(gl.float32)
    inverse_gain = producer.reciprocal(gl.load(pages.key_gain_ptr + kv_head * pages.D + channel))
    query *= inverse_gain * (_scrambling(channel) * (pages.D**-0.5 / SHRINK))
    return _hadamard(query).to(gl.float16), pages.scale * SHRINK


@gluon.jit
def _finish(pages: Pages, kv_head: gl.tensor, output: gl.tensor, out_ptr: gl.tensor) -> gl.tensor:
    output = _hadamard(output) * (_scrambling(_channels(output)) * pages.D**-0.5)
    return quarters.saturate(output, out_ptr)


@gluon.jit
def _copy_from_tail(
    target: gl.shared_memory_descriptor, tail: frame.Tail, span: Span, position: gl.tensor,
    PART: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = target.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    token = position + gl.arange(0, target.shape[0], gl.SliceLayout(1, layout))
    filled = (token >= span.start) & (token < span.end)
    entry = gl.load(span.table_row_ptr - token, filled, 0)
    vector_ptrs = tail.vectors_ptr + ((entry * tail.KV_HEADS + span.kv_head) * 2 + PART) * D
    ptrs = vector_ptrs[:, None] + gl.arange(0, D, gl.SliceLayout(0, layout))[None, :]
    async_copy.async_copy_global_to_shared(target, ptrs, filled[:, None])


@gluon.jit
def _fill_tail(
    tail: frame.Tail, span: Span, position: gl.tensor, state: gl.tensor, buffers: None,
    slot: gl.tensor, stages: Stages, index: gl.tensor,
) -> gl.tensor:  # fmt: skip
    keys, values = stages.key_tiles.index(index), stages.value_tiles.index(index)
    _copy_from_tail(keys, tail, span, position, 0)
    _copy_from_tail(values, tail, span, position - keys.shape[0], 1)
    async_copy.mbarrier_arrive(stages.full.index(index))
    return state


@gluon.jit
def _dotcache_many_rows_kernel(
    out_ptr: gl.tensor, out_token_stride: gl.tensor, lse_ptr: gl.tensor | None,
    items_ptr: gl.tensor, partials_ptr: gl.tensor, partial_lse_ptr: gl.tensor,
    query_ptr: gl.tensor, cache_ptr: gl.tensor, block_table_ptr: gl.tensor,
    key_gain_ptr: gl.tensor, key_means_ptr: gl.tensor, scale: gl.tensor, spans: gl.tensor,
    query_token_stride: gl.tensor, query_head_stride: gl.tensor, cache_block_stride: gl.tensor,
    cache_head_stride: gl.tensor, table_row_stride: gl.tensor, sinks_ptr: gl.tensor | None,
    SOFT_CAP: gl.constexpr, KEY_BITS: gl.constexpr, BLOCK_SIZE: gl.constexpr, D: gl.constexpr,
    GROUP: gl.constexpr, Q_TILES_PER_KV_HEAD: gl.constexpr, Q_TILES: gl.constexpr,
    BLOCK_Q: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr, ROLES: gl.constexpr,
    PDL: gl.constexpr, WARPS: gl.constexpr, WINDOW: gl.constexpr, SHIFTED: gl.constexpr,
    vectors_ptr: gl.tensor | None = None, lengths_ptr: gl.tensor | None = None,
    entries_ptr: gl.tensor | None = None, WIDTH: gl.constexpr = 0,
) -> None:  # fmt: skip
    KV_HEADS: gl.constexpr = Q_TILES // Q_TILES_PER_KV_HEAD
    frame.run(
        frame.Reader(
            Source(producer.make_buffers, producer.begin, producer.fetch, producer.fill),
            _load_queries, _finish, gl.float16, gl.bfloat16, D, D, DIVIDED,
        ),
        Pages(
            cache_ptr, cache_block_stride, cache_head_stride, key_gain_ptr, key_means_ptr, spans,
            scale, KV_HEADS, D, KEY_BITS, BLOCK_SIZE, SHIFTED, TILE,
        ),
        frame.Launch(
            Queries(query_ptr, query_token_stride, query_head_stride, sinks_ptr),
            Work(items_ptr, block_table_ptr, table_row_stride, BLOCK_SIZE, None, None, 0, 0),
            Results(
                out_ptr, out_token_stride, lse_ptr, partials_ptr, partial_lse_ptr, None, True, 0, D
            ),
            QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q),
            frame.Tail(_fill_tail, vectors_ptr, lengths_ptr, entries_ptr, scale, WIDTH, KV_HEADS),
            WINDOW, SOFT_CAP,
        ),
        ROLES, TILE, STAGES, PDL,
    )  # fmt: skip


KERNEL = _dotcache_many_rows_kernel
