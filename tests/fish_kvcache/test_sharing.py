"""Rows that share prefixes get the reference's answers."""

import random
from dataclasses import replace

import pytest
import torch

from support.dense_decode import BF16, FP8, FP16, Case, plan_for, with_each_merge
from support.paged import Ragged, seeds
from vllm_overlay.common import gpu
from vllm_overlay.common.split_kv.schedule import Geometry
from vllm_overlay.fish_kvcache.ops.tuning import make_planner

KINDS = [
    (Geometry(8, 2, 128, 1), BF16, 64, {}),
    (Geometry(4, 1, 128, 4), FP8, 16, {}),
    (Geometry(7, 1, 64, 3), FP16, 48, {"soft_cap": 3.0, "sinks": True}),
    (Geometry(8, 1, 256, 4), BF16, 128, {}),
    (Geometry(4, 1, 512, 1), FP8, 64, {"query": BF16}),
]


def share_at_random(batch, draw):
    """Trees of any shape, with the rows in any order."""
    order = draw.sample(range(len(batch.lengths)), len(batch.lengths))
    for place, row in enumerate(order[1:], 1):
        if place == 1 or draw.random() < 0.8:
            tokens = draw.choice([128, 256, 256, 2000, 10_000])
            batch.share(row, draw.choice(order[:place]), tokens // batch.block_size)


@pytest.mark.parametrize(
    ("geometry", "dtype", "block_size", "layer", "merge_apart"), with_each_merge(KINDS), ids=str
)
def test_random_sharing(device, geometry, dtype, block_size, layer, merge_apart):
    if "sinks" in layer:
        layer = layer | {"sinks": torch.linspace(6, 0, geometry.heads, device=device)}
    on_gpu = device.type == "cuda"
    for seed in seeds(12, device):
        draw = random.Random(f"{geometry} {merge_apart} {seed}")
        torch.manual_seed(seed)
        rows = draw.randint(17, 32) if on_gpu else 5
        lengths = [draw.randint(140, 4000 if on_gpu else 350) for _ in range(rows)]
        batch = Ragged(
            lengths, [draw.randint(1, geometry.queries) for _ in lengths], block_size, device
        )
        share_at_random(batch, draw)
        case, saved = (
            Case(geometry, dtype, batch, **layer),
            torch.zeros(1, dtype=torch.int64, device=device),
        )
        plan = plan_for(case, merge_apart, draw.choice([8, 60]) if on_gpu else 8, True, saved)
        assert saved > 0
        for _ in range(2 - merge_apart):  # The next layer reuses the counts of arrivals.
            case.run(plan)
        case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [12, 64, 200])
def test_one_graph_serves_groups_that_come_and_go(device, rows):
    geometry, draw = Geometry(32, 8, 128, 1), random.Random(rows)
    case = Case(geometry, BF16, Ragged([2560] * rows, [1] * rows, 64, device))
    planner, batch = make_planner(geometry, 2, 256, device, block_size=64), case.batch
    saved, own = torch.zeros(1, dtype=torch.int64, pin_memory=True), batch.table.clone()

    def step():
        plan = planner.plan(
            batch.query_start_loc, batch.seq_lens, block_table=batch.table, saved=saved
        )
        for _ in range(3):
            case.run(plan)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for kind in ("none", "all", "random", "none", "pairs", "random"):
        batch.table.copy_(own)
        for row in range(rows if kind in ("all", "pairs") else 0):
            batch.share(row, 0 if kind == "all" else row // 2 * 2, 32)
        if kind == "random":
            share_at_random(batch, draw)
        before = saved.item()
        for _ in range(50):
            graph.replay()
        case.check()
        once = {"none": 0, "all": rows - -(-rows // 16), "pairs": rows // 2}
        assert kind == "random" or saved.item() - before == 50 * 2048 * once[kind]


@pytest.mark.parametrize("hopper", [True, False])
def test_a_row_waits_for_its_team_only_on_hopper(monkeypatch, hopper):
    monkeypatch.setattr(gpu, "gpu_limits", lambda _: replace(gpu.H100, hopper=hopper))
    planner = make_planner(Geometry(32, 8, 128, 1), 2, 256, torch.device("cpu"), block_size=16)
    tunings = [planner.plan_of(rows).tuning for rows in range(1, 257)]
    assert any(tuning.team and not tuning.merge_apart for tuning in tunings) == hopper
