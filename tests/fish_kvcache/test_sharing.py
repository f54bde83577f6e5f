"""Rows that share prefixes get the reference's answers."""

import random
from dataclasses import replace

import pytest
import torch

from support.dense_decode import BF16, FP8, FP16, Case, plan_for, with_each_merge
from support.paged import Ragged, seeds
from support.plans import make_planner, plan_batch
from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.fish_kvcache.ops.tuning import choose

KINDS = [
    (Geometry(8, 2, 128, 1), BF16, 64, {}),
    (Geometry(4, 1, 128, 4), FP8, 16, {}),
    (Geometry(7, 1, 64, 3), FP16, 48, {"soft_cap": 3.0, "sinks": True}),
    (Geometry(8, 1, 256, 4), BF16, 128, {}),
    (Geometry(4, 1, 512, 1), FP8, 64, {"query": BF16}),
    (Geometry(4, 1, 128, 1, head_size_v=64), BF16, 64, {}),
    (Geometry(2, 2, 96, 2), BF16, 16, {}),
    (Geometry(8, 1, 192, 1, head_size_v=128), FP8, 64, {}),
]


def share_at_random(batch, draw):
    """Trees of any shape, with the rows in any order."""
    order = draw.sample(range(len(batch.lengths)), len(batch.lengths))
    for place, row in enumerate(order[1:], 1):
        if place == 1 or draw.random() < 0.8:
            tokens = draw.choice([128, 256, 256, 2000, 10_000])
            batch.share(row, draw.choice(order[:place]), tokens // batch.block_size)


@pytest.mark.parametrize(
    ("geometry", "dtype", "block_size", "layer", "separate_merge"), with_each_merge(KINDS), ids=str
)
def test_random_sharing(device, geometry, dtype, block_size, layer, separate_merge):
    if "sinks" in layer:
        layer = layer | {"sinks": torch.linspace(6, 0, geometry.heads, device=device)}
    on_gpu = device.type == "cuda"
    for seed in seeds(12, device):
        draw = random.Random(f"{geometry} {separate_merge} {seed}")
        torch.manual_seed(seed)
        rows = draw.randint(17, 32) if on_gpu else 5
        lengths = [draw.randint(140, 4000 if on_gpu else 350) for _ in range(rows)]
        batch = Ragged(
            lengths, [draw.randint(1, geometry.max_query_len) for _ in lengths], block_size, device
        )
        share_at_random(batch, draw)
        case, saved = (
            Case(geometry, dtype, batch, **layer),
            torch.zeros(1, dtype=torch.int64, device=device),
        )
        plan = plan_for(case, separate_merge, draw.choice([8, 60]) if on_gpu else 8, True, saved)
        assert saved > 0
        for _ in range(2 - separate_merge):  # The next layer reuses the counts of arrivals.
            case.run(plan)
        case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [12, 64, 200])
def test_one_graph_serves_groups_that_come_and_go(device, rows):
    geometry, draw = Geometry(32, 8, 128, 1), random.Random(rows)
    case = Case(geometry, BF16, Ragged([2560] * rows, [1] * rows, 64, device))
    batch, saved = case.batch, torch.zeros(1, dtype=torch.int64, pin_memory=True)
    planner = make_planner(geometry, choose, 256, device, 64, shared_tokens=saved)
    own = batch.table.clone()

    def step():
        plan = plan_batch(planner, batch)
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
def test_a_request_waits_for_its_prefix_only_on_hopper(monkeypatch, hopper):
    monkeypatch.setattr(gpu, "gpu_limits", lambda _: replace(gpu.H100, hopper=hopper))
    tunings = make_planner(Geometry(32, 8, 128, 1), choose, 256, "cpu", 16).tunings.values()
    assert any(tuning.prefix and not tuning.separate_merge for tuning in tunings) == hopper
