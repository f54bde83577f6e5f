"""Many query rows a KV head: the warp-specialised kernel on Hopper, or else its Triton twin."""

import random
from dataclasses import replace

import pytest
import torch

from support.aot import check_warp_specialized, compile_launches
from support.dense_decode import BF16, FP8, FP16, Case, plan_for
from support.paged import Ragged, seeds
from support.plans import make_planner, plan_batch, plan_with
from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.fish_kvcache.ops.tuning import choose

KINDS = [
    (Geometry(8, 2, 128, 16), BF16, 64, {}),
    (Geometry(12, 1, 128, 4), FP8, 16, {}),
    (Geometry(7, 1, 64, 15), FP16, 48, {"soft_cap": 3.0, "sinks": True}),
    (Geometry(11, 1, 256, 16), BF16, 128, {}),
    (Geometry(16, 1, 256, 4), FP8, 64, {"query": BF16}),
    (Geometry(32, 2, 192, 8, head_size_v=128), FP8, 64, {"sinks": True}),
    (Geometry(5, 1, 96, 8), BF16, 16, {}),
    (Geometry(16, 2, 64, 8, sliding_window=130), FP8, 64, {"sinks": True}),
    (Geometry(8, 1, 128, 16, sliding_window=3), BF16, 16, {}),
]
# Two or three requests of these fit one program.
SHARING = [
    (Geometry(8, 2, 128, 8), BF16, 64, {}),
    (Geometry(5, 1, 256, 4), FP16, 16, {"sinks": True}),
]


def make_case(geometry, dtype, batch, layer):
    if "sinks" in layer:
        layer = layer | {"sinks": torch.linspace(6, 0, geometry.heads, device=batch.table.device)}
    return Case(geometry, dtype, batch, scales=geometry.kv_heads, **layer)


@pytest.mark.parametrize(("geometry", "dtype", "block_size", "layer"), KINDS, ids=str)
def test_equals_the_reference(device, geometry, dtype, block_size, layer):
    torch.manual_seed(0)
    most, on_gpu = geometry.max_query_len, device.type == "cuda"
    # A split whose last part early queries cannot see, padding of both kinds, and short rows.
    lengths, queries = [1025 if on_gpu else 129, 0, most, 0, 65], [most, most, most, 0, 1]
    case = make_case(geometry, dtype, Ragged(lengths, queries, block_size, device), layer)
    assert case.geometry.gluon == gpu.runs_on_hopper()
    for items in (12, 1) if on_gpu else (12,):
        case.run(plan_for(case, separate_merge=True, items=items))
        case.check()


@pytest.mark.hopper
@pytest.mark.parametrize(("geometry", "dtype", "block_size", "layer"), SHARING, ids=str)
def test_random_sharing(device, geometry, dtype, block_size, layer):
    for seed in seeds(4, device):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        lengths = [draw.randint(300, 3000) for _ in range(draw.randint(9, 20))]
        queries = [draw.randint(1, geometry.max_query_len) for _ in lengths]
        batch = Ragged(lengths, queries, block_size, device)
        for row in range(1, len(lengths)):
            batch.share(row, draw.randrange(row), draw.choice([0, 256, 2000]) // block_size)
        case, saved = make_case(geometry, dtype, batch, layer), batch.seq_lens.new_zeros(1).long()
        case.run(plan_for(case, True, draw.choice([8, 60]), sharing=True, saved=saved))
        assert saved > 0
        case.check()


@pytest.mark.hopper
def test_the_lse_of_whole_and_of_split_requests(device):
    case = Case(Geometry(8, 2, 128, 16), BF16, batch := Ragged([900, 19], [16, 16], 64, device))
    plan, lse = plan_for(case, True), torch.full((32, 8), torch.nan, device=device)
    assert [splits > 1 for splits in plan.planner.schedule.requests[:, 3]] == [True, False]
    case.run(plan, lse=lse)
    for row in range(2):
        (blocks, slots), last = batch.places(row), 16 * row + 15
        scores = case.query[last, 4:].float() @ case.cache[blocks, 1, slots, :128].float().T * 0.1
        torch.testing.assert_close(lse[last, 4:], scores.logsumexp(1))


@pytest.mark.hopper
@pytest.mark.parametrize("rows", [3, 40])
def test_one_graph_serves_every_length(device, rows):
    case = Case(Geometry(8, 2, 128, 16), BF16, Ragged([6000] * rows, [16] * rows, 64, device))
    batch, planner = case.batch, make_planner(case.geometry, choose, rows, device, 64)
    case.run(plan_batch(planner, batch))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        case.run(plan_batch(planner, batch))
    for first, others in [(16, 16), (6000, 70), (64, 0), (3000, 2900)]:
        batch.lengths = [first] + [others] * (rows - 1)
        batch.seq_lens.copy_(torch.tensor(batch.lengths))
        for _ in range(50):
            graph.replay()
        case.check()


def launch(geometry, dtype, block_size, layer):
    case = make_case(geometry, dtype, Ragged([8], [1], block_size, "cpu"), layer)
    geometry = replace(case.geometry, gluon=True, max_block_q=128)
    case.run(plan_with(geometry, choose(geometry, 64, gpu.H100, block_size), case.batch))


@pytest.mark.parametrize(
    "kind", [KINDS[1], *(pytest.param(k, marks=pytest.mark.slow) for k in KINDS[2:] + SHARING)],
    ids=str,
)  # fmt: skip
def test_compiles_with_its_products_in_flight(kind):
    check_warp_specialized(compile_launches(launch, 90, *kind))
