"""The frame of a warp-specialised decode kernel: all but the reading of a feature's pages.

It takes the work items of `split_kv` and leaves the partials of `merge`, as the Triton frame does.
The grid is (q tiles, work items), and each consumer takes 64 of a program's query rows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.attention.ops import variants
from vllm_overlay.common.attention.ops.frame import Queries, Work
from vllm_overlay.common.attention.ops.geometry import QTiling
from vllm_overlay.common.attention.ops.hopper import pipeline
from vllm_overlay.common.attention.ops.hopper.pipeline import ROWS, Mask, Source, Span, Stages
from vllm_overlay.common.attention.ops.merge import Results
from vllm_overlay.common.attention.ops.variants import LOG2_E
from vllm_overlay.common.attention.ops.work_items import PrefixGroup, Request, load_record


class Reader(NamedTuple):
    """A feature's functions, and what they put in the stages.

    query, scale = load_queries(pages, kv_head, query_ptrs, live)
    output = finish(pages, kv_head, output, out_ptr)
    """

    source: Source
    load_queries: gl.constexpr
    finish: gl.constexpr
    KEY_TYPE: gl.constexpr
    VALUE_TYPE: gl.constexpr
    D: gl.constexpr  # Padded to a power of two.
    DV: gl.constexpr  # Likewise.
    FILLED: gl.constexpr  # See `pipeline.COPIED`.


class Tail(NamedTuple):
    """A request's last tokens, which lie elsewhere as the layer got them. A WIDTH of 0 is none.

    `fill` gets this for its pages. Its span's table is the entries, to be indexed by -position.
    """

    fill: gl.constexpr
    vectors_ptr: gl.tensor | None
    lengths_ptr: gl.tensor | None  # [requests]
    entries_ptr: gl.tensor | None  # [requests, WIDTH], from the last token backwards
    scale: gl.tensor
    WIDTH: gl.constexpr
    KV_HEADS: gl.constexpr


class Launch(NamedTuple):
    queries: Queries
    work: Work
    results: Results
    tiling: QTiling
    tail: Tail
    WINDOW: gl.constexpr
    SOFT_CAP: gl.constexpr


class _Item(NamedTuple):
    span: Span
    tail: Span  # The rest of the work item's tokens.
    seq_len: gl.tensor
    request: Request  # Or a prefix group.
    consumers: gl.tensor  # Those that have rows.


class _Rows(NamedTuple):
    offset: gl.tensor  # Among its request's query tokens.
    token: gl.tensor
    head: gl.tensor
    live: gl.tensor
    partial: gl.tensor  # The row's index in the scratch.


@gluon.jit
def _rows(
    item: _Item, work: Work, tiling: QTiling, CONSUMER: gl.constexpr, COLUMNS: gl.constexpr
) -> _Rows:
    q_tile, request = gl.program_id(0), item.request
    place = CONSUMER * ROWS + gl.arange(
        0, ROWS, gl.SliceLayout(1, pipeline.product_layout(COLUMNS))
    )
    row, nought = q_tile % tiling.Q_TILES_PER_KV_HEAD * tiling.BLOCK_Q + place, place * 0
    first_token, query_len = request.first_token + nought, request.query_len + nought
    partial = gl.program_id(1).to(gl.int64) + nought
    if work.PREFIX_BLOCK_Q:
        if request.num_splits < 0:
            first_member, num_members, split, _ = request
            member, row = place // work.MEMBER_ROWS, place % work.MEMBER_ROWS
            record_ptrs = work.members_ptr + (first_member + member) * 4
            first_token = gl.load(record_ptrs, member < num_members, 0).to(gl.int64)
            query_len = gl.load(record_ptrs + 1, member < num_members, 0)
            partial = gl.load(record_ptrs + 2, member < num_members, 0).to(gl.int64) + split
            place = row
        else:
            partial = gl.load(work.partial_idx_ptr + gl.program_id(1) * 2).to(gl.int64) + nought
    offset, head = row // tiling.GROUP, item.span.kv_head * tiling.GROUP + row % tiling.GROUP
    partial = (partial * tiling.Q_TILES + q_tile) * tiling.BLOCK_Q + place
    return _Rows(offset, first_token + offset, head, offset < query_len, partial)


@gluon.jit
def _query_ptrs(queries: Queries, rows: _Rows) -> gl.tensor:
    return queries.ptr + rows.token * queries.token_stride + rows.head * queries.head_stride


@gluon.jit
def _attend(
    query: gl.tensor, scale: gl.tensor, span: Span, stages: Stages, step: gl.tensor, item: _Item,
    launch: Launch, CONSUMER: gl.constexpr, FILLED: gl.constexpr, so_far: gl.tuple | None,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """`pipeline.attend`, under the causal mask. The rows of a prefix group see their whole span."""
    tiling: gl.constexpr = launch.tiling
    WINDOW: gl.constexpr = launch.WINDOW
    by_row: gl.constexpr = gl.SliceLayout(1, pipeline.product_layout(stages.key_tiles.shape[1]))
    row = gl.program_id(0) % tiling.Q_TILES_PER_KV_HEAD * tiling.BLOCK_Q + CONSUMER * ROWS
    least = item.seq_len - gl.where(item.request.num_splits < 0, 0, item.request.query_len - 1)
    seen = least + (row + gl.arange(0, ROWS, by_row)) // tiling.GROUP
    return pipeline.attend(
        query, scale, span,
        Mask(
            seen - WINDOW if WINDOW else None, gl.minimum(seen, span.end), item.seq_len - WINDOW,
            gl.minimum(least, span.end),
        ),
        stages, step, launch.SOFT_CAP, FILLED, so_far,
    )  # fmt: skip


@gluon.jit
def _consume(
    reader: Reader, pages: gl.tuple, launch: Launch, item: _Item, stages: Stages,
    CONSUMER: gl.constexpr, ROLES: gl.constexpr,
) -> None:  # fmt: skip
    TILE: gl.constexpr = stages.key_tiles.shape[1]
    if item.consumers > CONSUMER:
        rows = _rows(item, launch.work, launch.tiling, CONSUMER, reader.D)
        kv_head, query_ptrs = item.span.kv_head, _query_ptrs(launch.queries, rows)
        query, scale = reader.load_queries(pages, kv_head, query_ptrs, rows.live)
        operand = pipeline.as_operand(query, TILE, ROLES.shared_queries)
        output, lse, step = _attend(
            operand, scale, item.span, stages, gl.to_tensor(0), item, launch, CONSUMER,
            reader.FILLED, None,
        )  # fmt: skip
        output = reader.finish(pages, kv_head, output, launch.results.out_ptr)
        rows = _rows(item, launch.work, launch.tiling, CONSUMER, reader.DV)
        if launch.tail.WIDTH:  # noqa: SIM102 (the first test is decided at compile time)
            if item.tail.start < item.tail.end:
                channel = gl.arange(0, reader.D, gl.SliceLayout(0, output.type.layout))[None, :]
                plain_ptrs = _query_ptrs(launch.queries, rows)[:, None] + channel
                plain = gl.load(plain_ptrs, rows.live[:, None], 0.0)
                output, lse, step = _attend(
                    pipeline.as_operand(plain, TILE, ROLES.shared_queries, operand),
                    launch.tail.scale, item.tail, pipeline.viewed_as(stages, plain.dtype), step,
                    item, launch, CONSUMER, pipeline.COPIED, (output, lse),
                )  # fmt: skip
                rows = _rows(item, launch.work, launch.tiling, CONSUMER, reader.DV)
        if launch.queries.sinks_ptr is not None:
            is_last = (item.tail.end == item.seq_len) & (item.request.num_splits > 0)
            sink = variants.load_sink(launch.queries.sinks_ptr, rows.head, rows.live, is_last)
            output, lse = variants.add_sink(output, lse, sink)
        is_final = item.request.num_splits == 1
        _store(output, lse, rows, is_final, launch.results, launch.tiling)


@gluon.jit
def _store(
    output: gl.tensor, lse: gl.tensor, rows: _Rows, is_final: gl.tensor, results: Results,
    tiling: QTiling,
) -> None:  # fmt: skip
    SIZE: gl.constexpr = results.VALUE_SIZE
    DV: gl.constexpr = output.shape[1]
    channel = gl.arange(0, DV, gl.SliceLayout(0, output.type.layout))[None, :]
    mask = rows.live[:, None] & (channel < SIZE)
    if is_final:
        out_ptrs = results.out_ptr + rows.token * results.out_token_stride + rows.head * SIZE
        gl.store(out_ptrs[:, None] + channel, output.to(out_ptrs.dtype.element_ty), mask)
        if results.lse_ptr is not None:
            HEADS: gl.constexpr = tiling.Q_TILES // tiling.Q_TILES_PER_KV_HEAD * tiling.GROUP
            gl.store(results.lse_ptr + rows.token * HEADS + rows.head, lse / LOG2_E, rows.live)
    else:
        gl.store(results.partials_ptr + rows.partial[:, None] * DV + channel, output, mask)
        gl.store(results.partial_lse_ptr + rows.partial, lse, rows.live)


@gluon.jit
def _stateless(tail: Tail, span: Span) -> gl.tensor:
    return span.start


@gluon.jit
def _produce(
    reader: Reader, pages: gl.tuple, launch: Launch, item: _Item, stages: Stages,
    ROLES: gl.constexpr,
) -> None:  # fmt: skip
    buffers = reader.source.make_buffers(pages, ROLES.depth) if ROLES.depth else None
    step = pipeline.produce(
        reader.source, pages, buffers, item.span, stages, gl.to_tensor(0), ROLES.depth
    )
    if launch.tail.WIDTH:  # noqa: SIM102 (the first test is decided at compile time)
        if item.tail.start < item.tail.end:
            pipeline.produce(
                Source(None, _stateless, None, launch.tail.fill), launch.tail, None, item.tail,
                pipeline.viewed_as(stages, launch.queries.ptr.dtype.element_ty), step, 0,
            )  # fmt: skip


@gluon.jit
def run(
    reader: Reader, pages: gl.tuple, launch: Launch, ROLES: gl.constexpr, TILE: gl.constexpr,
    STAGES: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Run this program's work item. ROLES is a `RoleConstants`."""
    tiling: gl.constexpr = launch.tiling
    item_ptr = launch.work.items_ptr + gl.program_id(1) * 8
    req, start, end, seq_len = load_record(item_ptr)
    request = Request(*load_record(item_ptr + 4))
    live_rows = request.query_len * tiling.GROUP
    live_rows -= gl.program_id(0) % tiling.Q_TILES_PER_KV_HEAD * tiling.BLOCK_Q
    if launch.work.PREFIX_BLOCK_Q:
        members = PrefixGroup(*request).num_members
        live_rows = gl.where(request.num_splits < 0, members * launch.work.MEMBER_ROWS, live_rows)
    consumers = gl.minimum(gl.cdiv(live_rows, ROWS), ROLES.consumers)
    stages = pipeline.allocate(
        consumers, reader.KEY_TYPE, reader.VALUE_TYPE, reader.D, reader.DV, TILE, STAGES
    )
    dependent_launch.wait_with(req + start + end + seq_len + request[0] + request[3], PDL)
    dependent_launch.release(PDL)
    if (request.num_splits != 0) & (live_rows > 0):
        first, tail_start, entries_ptr = start, end, launch.work.block_table_ptr
        if launch.WINDOW:  # Blocks before the first query's window are freed, and may hold NaN.
            first = gl.maximum(start, seq_len - request.query_len + 1 - launch.WINDOW)
        if launch.tail.WIDTH:
            length = gl.load(launch.tail.lengths_ptr + req, request.num_splits > 0, 0)
            tail_start = gl.minimum(gl.maximum(seq_len - length, first), end)
            entries_ptr = launch.tail.entries_ptr + req * launch.tail.WIDTH + seq_len - 1
        kv_head = (gl.program_id(0) // tiling.Q_TILES_PER_KV_HEAD).to(gl.int64)
        table_row_ptr = launch.work.block_table_ptr + req * launch.work.table_row_stride
        item = _Item(
            Span(start, first, tail_start, table_row_ptr, kv_head),
            Span(tail_start, tail_start, end, entries_ptr, kv_head), seq_len, request, consumers,
        )  # fmt: skip
        if ROLES.consumers == 1:
            gl.warp_specialize(
                [
                    (_consume, (reader, pages, launch, item, stages, gl.constexpr(0), ROLES)),
                    (_produce, (reader, pages, launch, item, stages, ROLES)),
                ],
                [ROLES.producer_warps], [ROLES.producer_registers],
            )  # fmt: skip
        else:
            gl.warp_specialize(
                [
                    (_consume, (reader, pages, launch, item, stages, gl.constexpr(0), ROLES)),
                    (_consume, (reader, pages, launch, item, stages, gl.constexpr(1), ROLES)),
                    (_produce, (reader, pages, launch, item, stages, ROLES)),
                ],
                [4, ROLES.producer_warps], [ROLES.consumer_registers, ROLES.producer_registers],
            )  # fmt: skip
