"""The decode kernel for many query rows on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_overlay.common.attention.ops.frame import Queries, Work
from vllm_overlay.common.attention.ops.geometry import QTiling
from vllm_overlay.common.attention.ops.hopper import items
from vllm_overlay.common.attention.ops.hopper.items import Item, Launch, Span
from vllm_overlay.common.attention.ops.merge import Results
from vllm_overlay.dotcache.ops import quarters
from vllm_overlay.dotcache.ops.half_rotation import SHRINK, scrambling
from vllm_overlay.dotcache.ops.hopper import read_codes, rows, tail, tiles
from vllm_overlay.dotcache.ops.hopper.rows import columns
from vllm_overlay.dotcache.ops.hopper.tiles import Pages
from vllm_overlay.dotcache.ops.tail import Tail


@gluon.jit
def _rows(launch: Launch, item: Item, N: gl.constexpr, layout: gl.constexpr) -> items.Rows:
    return items.rows(launch, item, gl.arange(0, N, gl.SliceLayout(1, layout)))


@gluon.jit
def _run(
    launch: Launch, item: Item, pages: Pages, exact: Tail, key_gain_ptr: gl.tensor,
    scale: gl.tensor, N: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = pages.D
    start, first, end, table_row_ptr, kv_head = item.span
    if exact.WIDTH:
        length = gl.load(exact.lengths_ptr + item.req)
        end = gl.minimum(gl.maximum(item.seq_len - length, first), end)
    own, channel = _rows(launch, item, N, rows.factor(0, N, 8)), columns(D, rows.factor(0, N, 8))
    query_ptrs = items.query_ptrs(launch.queries, own)[:, None] + channel
    query = gl.load(query_ptrs, own.live[:, None], 0.0)
    gain = gl.load(key_gain_ptr + kv_head * D + channel)
    stages = tiles.allocate(pages)
    begun = read_codes.begin(pages, item.span, stages, N)
    coded = Span(start, first, end, table_row_ptr, kv_head)
    query = query.to(gl.float32) * rows.reciprocal(gain * (scrambling(channel) * SHRINK))
    output, factor, lse = read_codes.attend(
        pages, coded, stages, begun, rows.hadamard(query.to(gl.float16)),
        scale * (SHRINK * rows.rest_of_norm(D)),
        items.mask(launch, item), launch.tiling.GROUP, launch.WINDOW, launch.SOFT_CAP,
    )  # fmt: skip

    item = items.load(launch)  # The loop has no register to spare.
    if exact.WIDTH:
        entries_ptr = exact.entries_ptr + item.req * exact.WIDTH + item.seq_len - 1
        rest = Span(end, end, item.span.end, entries_ptr, kv_head)
        own = _rows(launch, item, N, tail.COPY_LAYOUT)
        buffers = tail.begin(exact, rest, items.query_ptrs(launch.queries, own), own.live, D)
    output = rows.hadamard(gl.convert_layout(output, rows.factor(0, N)))
    output *= (factor * rows.rest_of_norm(D))[:, None] * scrambling(columns(D, rows.layout(N)))
    output = quarters.saturate(output, launch.results.out_ptr)
    if exact.WIDTH:
        output, lse = tail.add(
            output, lse, exact, rest, buffers, items.mask(launch, item), scale, launch.tiling.GROUP,
            launch.WINDOW, launch.SOFT_CAP,
        )  # fmt: skip
    items.finish(launch, item, _rows(launch, item, N, rows.layout(N)), output, lse)


@gluon.jit
def _run_item(
    launch: Launch, pages: Pages, exact: Tail, key_gain_ptr: gl.tensor, scale: gl.tensor,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    PREFIX_N: gl.constexpr = launch.work.PREFIX_BLOCK_Q
    item = items.load(launch)
    items.wait(item, PDL)
    if PREFIX_N:  # noqa: SIM102 (the first test is decided at compile time)
        if item.request.num_splits < 0:
            _run(launch, item, pages, Tail(None, None, None, 0, 0), key_gain_ptr, scale, PREFIX_N)
            return
    if item.live_rows > 0:
        _run(launch, item, pages, exact, key_gain_ptr, scale, launch.tiling.BLOCK_Q)


@gluon.jit
def _dotcache_many_rows_kernel(
    out_ptr: gl.tensor, out_token_stride: gl.tensor, lse_ptr: gl.tensor | None,
    items_ptr: gl.tensor, partial_idx_ptr: gl.tensor, partials_ptr: gl.tensor,
    partial_lse_ptr: gl.tensor, query_ptr: gl.tensor, cache_ptr: gl.tensor,
    block_table_ptr: gl.tensor, key_gain_ptr: gl.tensor, key_means_ptr: gl.tensor, scale: gl.tensor,
    spans: gl.tensor, query_token_stride: gl.tensor, query_head_stride: gl.tensor,
    cache_block_stride: gl.tensor, cache_head_stride: gl.tensor, table_row_stride: gl.tensor,
    sinks_ptr: gl.tensor | None,
    SOFT_CAP: gl.constexpr, KEY_BITS: gl.constexpr, BLOCK_SIZE: gl.constexpr, D: gl.constexpr,
    GROUP: gl.constexpr, Q_TILES_PER_KV_HEAD: gl.constexpr, Q_TILES: gl.constexpr,
    BLOCK_Q: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr, WARPS: gl.constexpr,
    PDL: gl.constexpr, WINDOW: gl.constexpr, SHIFTED: gl.constexpr,
    vectors_ptr: gl.tensor | None = None, lengths_ptr: gl.tensor | None = None,
    entries_ptr: gl.tensor | None = None, WIDTH: gl.constexpr = 0,
    members_ptr: gl.tensor | None = None, MEMBER_ROWS: gl.constexpr = 0,
    PREFIX_BLOCK_Q: gl.constexpr = 0,
) -> None:  # fmt: skip
    gl.static_assert(TILE % tiles.TILE == 0 and STAGES == tiles.STAGES and WARPS == 4)
    KV_HEADS: gl.constexpr = Q_TILES // Q_TILES_PER_KV_HEAD
    _run_item(
        Launch(
            Queries(query_ptr, query_token_stride, query_head_stride, sinks_ptr),
            Work(
                items_ptr, block_table_ptr, table_row_stride, BLOCK_SIZE, partial_idx_ptr,
                members_ptr, MEMBER_ROWS, PREFIX_BLOCK_Q,
            ),
            Results(
                out_ptr, out_token_stride, lse_ptr, partials_ptr, partial_lse_ptr, None, True, 0, D
            ),
            QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q), WINDOW, SOFT_CAP,
        ),
        Pages(
            cache_ptr, cache_block_stride, cache_head_stride, key_means_ptr, spans, KV_HEADS, D,
            KEY_BITS, BLOCK_SIZE, SHIFTED,
        ),
        Tail(vectors_ptr, lengths_ptr, entries_ptr, WIDTH, KV_HEADS), key_gain_ptr, scale, PDL,
    )  # fmt: skip


KERNEL = _dotcache_many_rows_kernel
