"""What the split-KV scheduler writes and the kernels read. A record is four int32.

A *work item* is two records. The first is a request and its `start`, `end` and `seq_len`. The
second is its `Request`, or a `PrefixGroup` if the tokens are a shared prefix. Each work item of a
request is one of its *splits*, and leaves a *partial* result in the scratch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_overlay.common.attention.ops.geometry import QTiling


class Request(NamedTuple):
    first_token: tl.tensor  # Of its query tokens in the batch.
    query_len: tl.tensor
    first_partial: tl.tensor
    num_splits: tl.tensor  # 0 if it has no work.


class PrefixGroup(NamedTuple):
    """The requests whose queries attend to a shared prefix in one program."""

    first_member: tl.tensor  # In the schedule's `members`.
    num_members: tl.tensor
    split: tl.tensor  # The work item's place among each member's splits.
    mark: tl.tensor  # -1, where a `Request` has `num_splits`.


class QueryRows(NamedTuple):
    offset: tl.tensor  # Among its request's query tokens; in a prefix group, query rows.
    token: tl.tensor
    head: tl.tensor
    live: tl.tensor


@triton.jit
def store_record(record_ptr: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for i in tl.static_range(4):
        tl.store(record_ptr + i, fields[i], mask=mask)


@triton.jit
def load_record(record_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    first = tl.load(record_ptr).to(tl.int64)
    return first, tl.load(record_ptr + 1), tl.load(record_ptr + 2), tl.load(record_ptr + 3)


@triton.jit
def request_rows(
    q_tile: tl.tensor, request: Request, tiling: QTiling, BLOCK_M: tl.constexpr
) -> QueryRows:
    GROUP: tl.constexpr = tiling.GROUP
    row = q_tile % tiling.Q_TILES_PER_KV_HEAD * tiling.BLOCK_Q + tl.arange(0, BLOCK_M)
    head = q_tile // tiling.Q_TILES_PER_KV_HEAD * GROUP + row % GROUP
    token = request.first_token + row // GROUP
    return QueryRows(row // GROUP, token, head, row < request.query_len * GROUP)


@triton.jit
def group_rows(
    members_ptr: tl.tensor, group: PrefixGroup,
    GROUP: tl.constexpr, MEMBER_ROWS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[QueryRows, tl.tensor]:  # fmt: skip
    """A prefix group's query rows, and each one's first partial. A KV head must be one q tile."""
    index, row = tl.arange(0, BLOCK_M) // MEMBER_ROWS, tl.arange(0, BLOCK_M) % MEMBER_ROWS
    record_ptrs = members_ptr + (group.first_member + tl.minimum(index, group.num_members - 1)) * 4
    member = Request(*load_record(record_ptrs))
    head, live = tl.program_id(0) * GROUP + row % GROUP, row < member.query_len * GROUP
    token = member.first_token + row // GROUP
    return QueryRows(row, token, head, live & (index < group.num_members)), member.first_partial
