"""A work item in a Gluon decode kernel: its tokens, its query rows, and where its result goes.

These kernels take the work items of `split_kv` and leave the partials of `merge`, as the Triton
ones do. The grid is (q tiles, work items).
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_overlay.common import dependent_launch
from vllm_overlay.common.attention.ops import variants
from vllm_overlay.common.attention.ops.frame import Queries, Work
from vllm_overlay.common.attention.ops.geometry import QTiling
from vllm_overlay.common.attention.ops.merge import Results, store_lse
from vllm_overlay.common.attention.ops.work_items import PrefixGroup, Request, load_record


class Launch(NamedTuple):
    queries: Queries
    work: Work
    results: Results
    tiling: QTiling
    WINDOW: gl.constexpr
    SOFT_CAP: gl.constexpr


class Span(NamedTuple):
    """The tokens that are read. Tiles begin at `start`, and no token before `first` counts."""

    start: gl.tensor
    first: gl.tensor
    end: gl.tensor
    table_row_ptr: gl.tensor
    kv_head: gl.tensor


class Mask(NamedTuple):
    """Row i sees `seen + (first_row + i) // GROUP` tokens, or a window of the last of them."""

    seen: gl.tensor
    first_row: gl.tensor
    seq_len: gl.tensor  # No live row sees more.


class Item(NamedTuple):
    req: gl.tensor
    span: Span
    seq_len: gl.tensor
    request: Request  # Or a prefix group.
    live_rows: gl.tensor  # From this q tile's first on. With none, the program has no work.


class Rows(NamedTuple):
    token: gl.tensor
    head: gl.tensor
    live: gl.tensor
    partial: gl.tensor  # The row's index in the scratch.


@gluon.jit
def _first_row(tiling: QTiling) -> gl.tensor:
    return gl.program_id(0) % tiling.Q_TILES_PER_KV_HEAD * tiling.BLOCK_Q


@gluon.jit
def load(launch: Launch) -> Item:
    """This program's. It may be read while the kernel before still runs."""
    item_ptr = launch.work.items_ptr + gl.program_id(1) * 8
    req, start, end, seq_len = load_record(item_ptr)
    request, first = Request(*load_record(item_ptr + 4)), start
    live_rows = request.query_len * launch.tiling.GROUP - _first_row(launch.tiling)
    if launch.work.PREFIX_BLOCK_Q:
        members = PrefixGroup(*request).num_members
        live_rows = gl.where(request.num_splits < 0, members * launch.work.MEMBER_ROWS, live_rows)
    if launch.WINDOW:  # Blocks before the first query's window are freed, and may hold NaN.
        first = gl.maximum(start, seq_len - request.query_len + 1 - launch.WINDOW)
    kv_head = (gl.program_id(0) // launch.tiling.Q_TILES_PER_KV_HEAD).to(gl.int64)
    table_row_ptr = launch.work.block_table_ptr + req * launch.work.table_row_stride
    span = Span(start, first, end, table_row_ptr, kv_head)
    return Item(req, span, seq_len, request, gl.where(request.num_splits == 0, 0, live_rows))


@gluon.jit
def wait(item: Item, PDL: gl.constexpr) -> None:
    """Wait for the kernel before, and let the merge launch."""
    loaded = item.req + item.span.start + item.span.end + item.seq_len + item.request.first_token
    dependent_launch.wait_with(loaded + item.live_rows, PDL)
    dependent_launch.release(PDL)


@gluon.jit
def rows(launch: Launch, item: Item, place: gl.tensor) -> Rows:
    """The rows at these places of the q tile."""
    tiling: gl.constexpr = launch.tiling
    MEMBER_ROWS: gl.constexpr = launch.work.MEMBER_ROWS
    request, nought = item.request, place * 0
    row = _first_row(tiling) + place
    first_token, query_len = request.first_token + nought, request.query_len + nought
    partial = gl.load(launch.work.partial_idx_ptr + gl.program_id(1) * 2).to(gl.int64) + nought
    if launch.work.PREFIX_BLOCK_Q:  # noqa: SIM102 (the first test is decided at compile time)
        if request.num_splits < 0:
            first_member, num_members, split, _ = request
            member, row = place // MEMBER_ROWS, place % MEMBER_ROWS
            record_ptrs = launch.work.members_ptr + (first_member + member) * 4
            first_token = gl.load(record_ptrs, member < num_members, 0).to(gl.int64)
            query_len = gl.load(record_ptrs + 1, member < num_members, 0)
            partial = gl.load(record_ptrs + 2, member < num_members, 0).to(gl.int64) + split
            place = row
    offset, head = row // tiling.GROUP, item.span.kv_head * tiling.GROUP + row % tiling.GROUP
    partial = (partial * tiling.Q_TILES + gl.program_id(0)) * tiling.BLOCK_Q + place
    return Rows(first_token + offset, head, offset < query_len, partial)


@gluon.jit
def query_ptrs(queries: Queries, rows: Rows) -> gl.tensor:
    return queries.ptr + rows.token * queries.token_stride + rows.head * queries.head_stride


@gluon.jit
def mask(launch: Launch, item: Item) -> Mask:
    """The causal one. The rows of a prefix group see their whole span."""
    seen = item.seq_len - gl.where(item.request.num_splits < 0, 0, item.request.query_len - 1)
    return Mask(seen, _first_row(launch.tiling), item.seq_len)


@gluon.jit
def finish(launch: Launch, item: Item, rows: Rows, output: gl.tensor, lse: gl.tensor) -> None:
    """Add any sinks to a normalised output [rows, channels], and store it."""
    if launch.queries.sinks_ptr is not None:
        is_last = (item.span.end == item.seq_len) & (item.request.num_splits > 0)
        sink = variants.load_sink(launch.queries.sinks_ptr, rows.head, rows.live, is_last)
        output, lse = variants.add_sink(output, lse, sink)
    _store(output, lse, rows, item.request.num_splits == 1, launch.results, launch.tiling)


@gluon.jit
def _store(
    output: gl.tensor, lse: gl.tensor, rows: Rows, is_final: gl.tensor, results: Results,
    tiling: QTiling,
) -> None:  # fmt: skip
    SIZE: gl.constexpr = results.VALUE_SIZE
    DV: gl.constexpr = output.shape[1]
    channel = gl.arange(0, DV, gl.SliceLayout(0, output.type.layout))[None, :]
    stored = rows.live[:, None] & (channel < SIZE)
    if is_final:
        out_ptrs = results.out_ptr + rows.token * results.out_token_stride + rows.head * SIZE
        gl.store(out_ptrs[:, None] + channel, output.to(out_ptrs.dtype.element_ty), stored)
        store_lse(results.lse_ptr, lse, rows.token, rows.head, rows.live, tiling)
    else:
        gl.store(results.partials_ptr + rows.partial[:, None] * DV + channel, output, stored)
        gl.store(results.partial_lse_ptr + rows.partial, lse, rows.live)
