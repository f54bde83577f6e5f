"""Decode rows that share prefixes get the reference's answers, beside rows that are skipped."""

import random

import pytest
import torch

from support.coded_cache import BF16, FP16, Case
from support.paged import Ragged, seeds
from support.plans import make_planner, plan_batch
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import reserve_scratch
from vllm_overlay.dotcache.ops.tuning import choose, for_codes

KINDS = [
    (Geometry(8, 2, 128, 1), 4, 64, BF16, False, False),
    (Geometry(2, 1, 128, 4), 8, 16, BF16, False, True),
    (Geometry(3, 1, 64, 2), 4, 48, FP16, True, False),
    (Geometry(4, 1, 256, 4), 4, 80, BF16, True, True),
    (Geometry(8, 1, 256, 1), 8, 128, BF16, False, False),
    (Geometry(4, 1, 512, 1), 4, 64, BF16, False, True),
    pytest.param(Geometry(10, 2, 128, 4), 4, 64, BF16, False, True, marks=pytest.mark.hopper),
    pytest.param(Geometry(8, 1, 64, 4), 4, 48, BF16, True, True, marks=pytest.mark.hopper),
]


def branch(batch, draw):
    """Each row but a few starts with some of an earlier row's blocks. The first two always do."""
    batch.share(1, 0, 256 // batch.block_size)
    for row in range(2, len(batch.lengths)):
        blocks = draw.randrange(batch.lengths[row] * 3 // 2) // batch.block_size
        batch.share(row, draw.randrange(row), blocks * (draw.random() < 0.85))


@pytest.mark.parametrize(
    ("geometry", "key_bits", "block_size", "dtype", "capped", "separate_merge"), KINDS, ids=str
)
def test_random_sharing(device, geometry, key_bits, block_size, dtype, capped, separate_merge):
    softmax = {"soft_cap": 3.0, "sinks": torch.linspace(6, 0, geometry.heads, device=device)}
    softmax = softmax if capped else {}
    on_gpu = device.type == "cuda"
    for seed in seeds(10, device):
        draw = random.Random(f"{geometry} {seed}")
        torch.manual_seed(seed)
        rows = draw.randint(17, 31) if on_gpu else 4
        lengths = [draw.randint(140, 3000 if on_gpu else 350) for _ in range(rows + 1)]
        queries = [draw.randint(1, geometry.max_query_len) for _ in range(rows)]
        queries.insert(draw.randint(2, rows), geometry.max_query_len + 1)  # A prefill's row.
        batch = Ragged(lengths, queries, block_size, device)
        case, saved = Case(geometry, key_bits, batch, dtype), batch.seq_lens.new_zeros(1).long()
        case.encode()
        branch(batch, draw)
        items = draw.choice([6, 50]) if on_gpu else 6
        plan = case.plan(items=items, separate_merge=separate_merge, sharing=True, saved=saved)
        assert saved > 0
        for _ in range(1 + on_gpu):  # The next layer reuses the counts of arrivals.
            case.check(case.run(plan, **softmax), **softmax)


@pytest.mark.parametrize("sharing", [False, True])
@pytest.mark.parametrize("geometry", [Geometry(32, 8, 128, 1), Geometry(16, 2, 512, 4)], ids=str)
def test_a_planner_finds_the_scratch_that_was_reserved(device, geometry, sharing):
    scratch = reserve_scratch(geometry := for_codes(geometry), choose, 300, device, 16 * sharing)
    assert make_planner(geometry, choose, 300, device, 48 * sharing).scratch is scratch


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [12, 150])
def test_one_graph_follows_prefixes_that_come_and_go(device, rows):
    batch = Ragged([2100] * rows, [1] * rows, 16, device)
    case, saved = Case(Geometry(32, 8, 128, 1), 4, batch), batch.seq_lens.new_zeros(1).long()
    case.encode()
    planner = make_planner(case.geometry, choose, 256, device, 16, shared_tokens=saved)
    apart = batch.table.clone()

    def step():
        plan = plan_batch(planner, batch)
        return [case.run(plan) for _layer in range(2)][-1]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for seed, shares in enumerate([True, False, True, True]):
        batch.table.copy_(apart)
        if shares:
            branch(batch, random.Random(seed))
        saved.zero_()
        graph.replay()
        assert (saved.item() > 0) == shares
        case.check(out)
