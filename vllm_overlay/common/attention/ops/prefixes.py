"""The device finds the requests whose block tables start alike.

Each request is linked to the earlier one with which it has the most blocks in common. The links
form trees, and a cut through a tree gives its prefix groups. A group reads its prefix once, and
each of its members reads only the rest.
"""

import torch
import triton
import triton.language as tl

# Requests that one cut leaves out may find a group in the next.
_CUTS = tl.constexpr(3)
# More tiles than any sequence has.
_ENDLESS = tl.constexpr(2**24)


@triton.jit
def _past_blocks(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, req: tl.tensor, mask: tl.tensor,
    max_query_len: tl.tensor, block_size: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A decode's whole blocks before its query tokens. They need no causal mask."""
    first_token = tl.load(query_start_loc_ptr + req, mask=mask, other=0)
    query_len = tl.load(query_start_loc_ptr + req + 1, mask=mask, other=0) - first_token
    past = tl.maximum(tl.load(seq_lens_ptr + req, mask=mask, other=0) - query_len, 0)
    return tl.where((query_len > 0) & (query_len <= max_query_len), past // block_size, 0)


@triton.jit(
    do_not_specialize=["table_row_stride", "max_query_len", "block_size", "tile", "min_blocks"]
)
def _link_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, block_table_ptr: tl.tensor,
    links_ptr: tl.tensor, table_row_stride: tl.tensor, max_query_len: tl.tensor,
    block_size: tl.tensor, tile: tl.tensor, min_blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    req, other = tl.program_id(0), tl.arange(0, BLOCK)
    own_ptr = block_table_ptr + req.to(tl.int64) * table_row_stride
    other_ptrs = block_table_ptr + other.to(tl.int64) * table_row_stride
    own = _past_blocks(query_start_loc_ptr, seq_lens_ptr, req, req >= 0, max_query_len, block_size)
    high = _past_blocks(
        query_start_loc_ptr, seq_lens_ptr, other, other < req, max_query_len, block_size
    )
    high = tl.minimum(high, own)
    tree = tl.load(own_ptr + min_blocks - 1, mask=own >= min_blocks, other=0)
    related = tl.load(other_ptrs + min_blocks - 1, mask=high >= min_blocks, other=-1) == tree
    low, high = tl.where(related, min_blocks, 0), tl.where(related, high, 0)
    # In a prefix cache, tables that agree in one place agree before it. So bisect...
    while tl.max(high - low) > 0:
        middle, unsure = (low + high + 1) // 2, low < high
        ours = tl.load(own_ptr + middle - 1, mask=unsure, other=0)
        same = tl.load(other_ptrs + middle - 1, mask=unsure, other=0) == ours
        low, high = tl.where(same, middle, low), tl.where(same, high, middle - 1)
    likely = tl.max(low)
    parent = tl.min(tl.where(low == likely, other, req))
    # ...and then compare every block, so that any table gives a right answer.
    common, parent_ptr = likely, block_table_ptr + parent.to(tl.int64) * table_row_stride
    for start in range(0, likely, 512):
        block = start + tl.arange(0, 512)
        mine = tl.load(own_ptr + block, mask=block < likely, other=0)
        differs = tl.load(parent_ptr + block, mask=block < likely, other=0) != mine
        common = tl.minimum(common, tl.min(tl.where(differs, block, likely)))
    tl.store(links_ptr + req * 3, parent)
    tl.store(
        links_ptr + req * 3 + 1, tl.where(common >= min_blocks, common * block_size // tile, 0)
    )
    tl.store(links_ptr + req * 3 + 2, tree)


def link_requests(
    query_start_loc: torch.Tensor, seq_lens: torch.Tensor, block_table: torch.Tensor,
    max_query_len: int, tile: int, block_size: int, min_prefix_len: int, links: torch.Tensor,
) -> None:  # fmt: skip
    """Write `links` [requests, 3]: the earlier request, the tiles in common, and the tree."""
    if len(seq_lens) == 1:  # No one reads the first request's link.
        return
    block = max(32, triton.next_power_of_2(len(links)))
    _link_kernel[(len(seq_lens),)](
        query_start_loc, seq_lens, block_table, links, block_table.stride(0), max_query_len,
        block_size, tile, triton.cdiv(min_prefix_len, block_size), BLOCK=block,
        num_warps=min(block // 32, 4),
    )  # fmt: skip


@triton.jit
def _peers(key: tl.tensor, value: tl.tensor, num_reqs: tl.tensor) -> tuple[tl.tensor, ...]:
    """Describe the peers of each request, which are those with its key.

    Returns their count, its rank, the first, how many have at least its value, and the largest.
    """
    req = tl.arange(0, key.shape[0])
    size, rank, at_least = tl.zeros_like(req), tl.zeros_like(req), tl.zeros_like(req)
    first, largest = req, value
    for start in range(0, num_reqs, 16):
        other = start + tl.arange(0, 16)
        peer = tl.gather(key, other, 0)[:, None] == key[None, :]
        values = tl.gather(value, other, 0)[:, None]
        size += tl.sum(peer.to(tl.int32), axis=0)
        rank += tl.sum((peer & (other[:, None] < req[None, :])).to(tl.int32), axis=0)
        first = tl.minimum(first, tl.min(tl.where(peer, other[:, None], req[None, :]), axis=0))
        at_least += tl.sum((peer & (values >= value[None, :])).to(tl.int32), axis=0)
        largest = tl.maximum(largest, tl.max(tl.where(peer, values, value[None, :]), axis=0))
    return size, rank, first, at_least, largest


@triton.jit
def find_groups(
    links_ptr: tl.tensor, num_reqs: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each request's shared tiles (0 with no group), its group's size and leader, and its rank.

    A cut at depth d saves d tiles for each link that is at least as deep. Each tree takes its best
    cut, and each group then shares all that its members have in common.
    """
    req = tl.arange(0, BLOCK)
    parent = tl.load(links_ptr + req * 3, mask=(req > 0) & (req < num_reqs), other=0)
    common = tl.load(links_ptr + req * 3 + 1, mask=(req > 0) & (req < num_reqs), other=0)
    tree = tl.load(links_ptr + req * 3 + 2, mask=req < num_reqs, other=0)
    depth, size, rank, first = tl.zeros_like(req), tl.zeros_like(req), tl.zeros_like(req), req
    # A link leads to an earlier request, so no group reaches past the last that has one.
    used, cuts = tl.max(tl.where(common > 0, req + 1, 0)), tl.zeros([], tl.int32)
    while (cuts < _CUTS) & (tl.max(tl.where(depth == 0, common, 0)) > 0):
        linked = (depth == 0) & (common > 0)
        key = tl.where(linked, tree, -1)
        saving = _peers(key, common, used)[3].to(tl.int64) * common
        cut = (_peers(key, saving * _ENDLESS + common, used)[4] % _ENDLESS).to(tl.int32)

        climbs = linked & (common >= cut)
        source, reach = req, tl.full([BLOCK], _ENDLESS, tl.int32)
        while tl.max(climbs.to(tl.int32)) > 0:
            reach = tl.where(climbs, tl.minimum(reach, tl.gather(common, source, 0)), reach)
            source = tl.where(climbs, tl.gather(parent, source, 0), source)
            climbs &= tl.gather(common, source, 0) >= cut

        group = _peers(tl.where(depth == 0, source, -1), -reach, used)
        joins = (depth == 0) & (group[0] > 1)
        size, rank = tl.where(joins, group[0], size), tl.where(joins, group[1], rank)
        first, depth = tl.where(joins, group[2], first), tl.where(joins, -group[4], depth)
        cuts += 1
    return depth, size, first, rank
