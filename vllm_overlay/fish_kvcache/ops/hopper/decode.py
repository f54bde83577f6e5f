"""The kernel and its consumers, each of which takes 64 of a program's query rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_overlay.common.attention.ops.frame import Queries, Work
from vllm_overlay.common.attention.ops.geometry import QTiling, padded
from vllm_overlay.common.attention.ops.hopper import items
from vllm_overlay.common.attention.ops.hopper.items import Item, Launch
from vllm_overlay.common.attention.ops.hopper.layouts import product_layout
from vllm_overlay.common.attention.ops.merge import Results
from vllm_overlay.fish_kvcache.ops import scales
from vllm_overlay.fish_kvcache.ops.hopper import pipeline, producer
from vllm_overlay.fish_kvcache.ops.hopper.pipeline import ROWS, Mask, Stages
from vllm_overlay.fish_kvcache.ops.hopper.producer import Pages


@gluon.jit
def _load_queries(
    pages: Pages, kv_head: gl.tensor, query_ptrs: gl.tensor, live: gl.tensor
) -> tuple[gl.tensor, ...]:
    channel = gl.arange(0, padded(pages.D), gl.SliceLayout(0, live.type.layout.parent))[None, :]
    query = gl.load(query_ptrs[:, None] + channel, live[:, None] & (channel < pages.D), 0.0)
    return query, scales.of_scores(pages, kv_head)


@gluon.jit
def _places(CONSUMER: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return CONSUMER * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(COLUMNS)))


@gluon.jit
def _consume(
    pages: Pages, launch: Launch, item: Item, stages: Stages, CONSUMER: gl.constexpr
) -> None:
    WINDOW: gl.constexpr = launch.WINDOW
    if item.live_rows > CONSUMER * ROWS:
        rows, span = items.rows(launch, item, _places(CONSUMER, padded(pages.D))), item.span
        query_ptrs, causal = items.query_ptrs(launch.queries, rows), items.mask(launch, item)
        query, scale = _load_queries(pages, span.kv_head, query_ptrs, rows.live)
        row = causal.first_row + _places(CONSUMER, pages.TILE)
        seen = causal.seen + row // launch.tiling.GROUP
        output, lse = pipeline.attend(
            query, scale, span,
            Mask(
                seen - WINDOW if WINDOW else None, gl.minimum(seen, span.end),
                item.seq_len - WINDOW, gl.minimum(causal.seen, span.end),
            ),
            stages, launch.SOFT_CAP, pages.k_scale_ptr is not None,
        )  # fmt: skip
        if pages.v_scale_ptr is not None:
            output *= scales.of_values(pages, span.kv_head)
        rows = items.rows(launch, item, _places(CONSUMER, padded(pages.DV)))
        items.finish(launch, item, rows, output, lse)


@gluon.jit
def _run(
    pages: Pages, launch: Launch, ROLES: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr
) -> None:
    KEY_TYPE: gl.constexpr = launch.queries.ptr.dtype.element_ty
    CONVERTS: gl.constexpr = pages.k_scale_ptr is not None
    item = items.load(launch)
    stages = pipeline.allocate(
        producer.arrivals(not CONVERTS or KEY_TYPE.is_fp8(), CONVERTS),
        gl.minimum(gl.cdiv(item.live_rows, ROWS), ROLES.consumers), KEY_TYPE,
        gl.float16 if CONVERTS else KEY_TYPE, padded(pages.D), padded(pages.DV), pages.TILE, STAGES,
    )  # fmt: skip
    items.wait(item, PDL)
    if item.live_rows > 0:
        if ROLES.consumers == 1:
            gl.warp_specialize(
                [
                    (_consume, (pages, launch, item, stages, gl.constexpr(0))),
                    (producer.run, (pages, item.span, stages)),
                ],
                [4], [ROLES.producer_registers],
            )  # fmt: skip
        else:
            gl.warp_specialize(
                [
                    (_consume, (pages, launch, item, stages, gl.constexpr(0))),
                    (_consume, (pages, launch, item, stages, gl.constexpr(1))),
                    (producer.run, (pages, item.span, stages)),
                ],
                [4, 4], [ROLES.consumer_registers, ROLES.producer_registers],
            )  # fmt: skip


@gluon.jit
def _fish_many_rows_kernel(
    out_ptr: gl.tensor, out_token_stride: gl.tensor, lse_ptr: gl.tensor | None,
    items_ptr: gl.tensor, partial_idx_ptr: gl.tensor, partials_ptr: gl.tensor,
    partial_lse_ptr: gl.tensor, query_ptr: gl.tensor, cache_ptr: gl.tensor,
    block_table_ptr: gl.tensor, q_scale_ptr: gl.tensor, k_scale_ptr: gl.tensor,
    v_scale_ptr: gl.tensor, sinks_ptr: gl.tensor, scale: gl.tensor, query_token_stride: gl.tensor,
    query_head_stride: gl.tensor, cache_block_stride: gl.tensor, cache_head_stride: gl.tensor,
    table_row_stride: gl.tensor,
    SLOT_STRIDE: gl.constexpr, SCALE_STRIDES: gl.constexpr, BLOCK_SIZE: gl.constexpr,
    WINDOW: gl.constexpr, SOFT_CAP: gl.constexpr, D: gl.constexpr, DV: gl.constexpr,
    GROUP: gl.constexpr, Q_TILES_PER_KV_HEAD: gl.constexpr, Q_TILES: gl.constexpr,
    BLOCK_Q: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr, ROLES: gl.constexpr,
    PDL: gl.constexpr, members_ptr: gl.tensor | None = None, MEMBER_ROWS: gl.constexpr = 0,
    PREFIX_BLOCK_Q: gl.constexpr = 0,
) -> None:  # fmt: skip
    QUERY_TYPE: gl.constexpr = query_ptr.dtype.element_ty
    # FP8 keys that are converted take more room than the settings have counted.
    KV_TILE: gl.constexpr = TILE if k_scale_ptr is None or QUERY_TYPE.is_fp8() else TILE // 2
    _run(
        Pages(
            cache_ptr, cache_block_stride, cache_head_stride, scale,
            q_scale_ptr if QUERY_TYPE.is_fp8() else None, k_scale_ptr, v_scale_ptr, SCALE_STRIDES,
            SLOT_STRIDE, BLOCK_SIZE, D, DV, KV_TILE,
        ),
        Launch(
            Queries(query_ptr, query_token_stride, query_head_stride, sinks_ptr),
            Work(
                items_ptr, block_table_ptr, table_row_stride, BLOCK_SIZE, partial_idx_ptr,
                members_ptr, MEMBER_ROWS, PREFIX_BLOCK_Q,
            ),
            Results(
                out_ptr, out_token_stride, lse_ptr, partials_ptr, partial_lse_ptr, None, True, 0, DV
            ),
            QTiling(GROUP, Q_TILES_PER_KV_HEAD, Q_TILES, BLOCK_Q), WINDOW, SOFT_CAP,
        ),
        ROLES, STAGES, PDL,
    )  # fmt: skip


KERNEL = _fish_many_rows_kernel
