"""The decode kernel against the reference, with NaN wherever no token is."""

import random
from dataclasses import replace

import pytest
import torch

from support.aot import CAPABILITIES, SHARED_MEMORY, compile_launches
from support.dense_decode import BF16, FP8, FP16, LAYOUTS, Case, plan_for, with_each_merge
from support.paged import Ragged
from support.plans import make_planner, plan_batch, plan_with, splits_are_apart
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import reserve_scratch
from vllm_overlay.common.gpu import H100, GpuLimits
from vllm_overlay.fish_kvcache.ops.tuning import choose


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("geometry", "dtype", "block_size", "layout", "separate_merge"),
    with_each_merge(
        [
            (Geometry(8, 2, 128, 1), BF16, 64, "LBNH"),
            (Geometry(2, 2, 64, 1), FP16, 16, "LBHN"),
            (Geometry(6, 2, 256, 4), BF16, 48, "LHBN"),
            (Geometry(7, 1, 64, 8), FP16, 576, "BLHN"),
            (Geometry(8, 2, 128, 1), FP8, 32, "BLNH"),
            (Geometry(10, 2, 64, 3), FP8, 128, "BHLN"),
            (Geometry(8, 1, 256, 8), FP8, 64, "LBNH"),
            (Geometry(71, 1, 64, 1), BF16, 64, "LBNH"),
            (Geometry(3, 1, 512, 3), BF16, 64, "LBNH"),
            (Geometry(4, 2, 128, 2, head_size_v=64), BF16, 16, "LBNH"),
            (Geometry(4, 1, 64, 1, head_size_v=128), FP8, 64, "LBHN"),
            (Geometry(2, 2, 96, 1), BF16, 16, "LBNH"),
            (Geometry(2, 1, 96, 9), FP8, 64, "LBHN"),
            (Geometry(4, 2, 192, 2, head_size_v=128), BF16, 64, "LBNH"),
            (Geometry(4, 1, 192, 1), FP8, 48, "LBNH"),
        ]
    ),
    ids=str,
)
def test_equals_the_reference(device, geometry, dtype, block_size, layout, separate_merge):
    most = geometry.max_query_len
    # A split whose last part early queries cannot see, padding of both kinds, and short rows.
    lengths, queries = [513, 0, most, 0, 65], [most, most, most, 0, 1]
    batch = Ragged(lengths, queries, block_size, device)
    case = Case(geometry, dtype, batch, layout, scales=geometry.kv_heads if separate_merge else 1)
    plan = plan_for(case, separate_merge, items=12)
    assert plan.planner.schedule.requests[0, 3] > 2
    for _ in range(2):  # The next layer reuses the plan.
        case.run(plan)
    case.check()


@pytest.mark.parametrize(
    ("geometry", "dtype", "block_size", "layer", "separate_merge"),
    with_each_merge(
        [
            (Geometry(8, 1, 64, 1, sliding_window=128), BF16, 64, {"sinks": True}),
            (Geometry(4, 2, 256, 4, sliding_window=257), BF16, 16, {"soft_cap": 2.0}),
            (Geometry(8, 1, 64, 8, sliding_window=3), FP16, 16, {}),
            (Geometry(4, 1, 128, 2), FP8, 64, {"sinks": True, "soft_cap": 5.0}),
            (Geometry(4, 1, 512, 1, sliding_window=300), FP8, 64, {"query": BF16}),
        ]
    ),
    ids=str,
)
def test_windows_sinks_and_caps(device, geometry, dtype, block_size, layer, separate_merge):
    most, window = geometry.max_query_len, geometry.sliding_window or 200
    # The window starts inside a tile, at a tile's first and last token, and before the sequence.
    lengths = [600, window + most + 63, window + most + 62, most + 1, 0]
    if "sinks" in layer:  # From one that drowns every token to one that is not there.
        sinks = torch.linspace(9, -3, geometry.heads, device=device).bfloat16()
        layer = layer | {"sinks": sinks.where(sinks > -3, -torch.inf)}
    case = Case(geometry, dtype, Ragged(lengths, [most] * 5, block_size, device), **layer)
    plan = plan_for(case, separate_merge, items=12)
    assert (plan.planner.schedule.requests[0, 3] > 1) == (window > 64)
    case.run(plan)
    case.check()


@pytest.mark.parametrize("separate_merge", [False, True])
def test_the_lse_of_whole_and_of_split_requests(device, separate_merge):
    sinks, batch = torch.linspace(-2, 8, 4, device=device), Ragged([300, 9], [1, 1], 64, device)
    case = Case(Geometry(4, 1, 64, 1), BF16, batch, sinks=sinks)
    plan, lse = plan_for(case, separate_merge), torch.full((2, 4), torch.nan, device=device)
    assert [splits > 1 for splits in plan.planner.schedule.requests[:, 3]] == [True, False]
    case.run(plan, lse=lse)
    for row, query in enumerate(case.query.float()):
        blocks, slots = batch.places(row)
        scores = query @ case.cache[blocks, 0, slots, :64].float().T * 0.1
        torch.testing.assert_close(lse[row], scores.logsumexp(1).logaddexp(sinks))


@pytest.mark.parametrize(
    ("geometry", "dtype", "sharing", "separate_merge"),
    with_each_merge(
        [
            (Geometry(8, 2, 128, 1), FP8, True),
            (Geometry(4, 1, 64, 4), BF16, False),
        ]
    )
    + [
        pytest.param(Geometry(8, 2, 128, n), BF16, True, True, marks=pytest.mark.gpu)
        for n in (8, 16)
    ],
    ids=str,
)
def test_stream_k(device, geometry, dtype, sharing, separate_merge):
    lengths = [200, 900, 0, 70, 770]
    batch = Ragged(lengths, [geometry.max_query_len] * 5, 64, device)
    case = Case(geometry, dtype, batch, sinks=torch.linspace(6, 0, geometry.heads, device=device))
    case.run(plan := plan_for(case, separate_merge, items=5, sharing=sharing, stream_k=True))
    assert splits_are_apart(plan)
    case.check()


@pytest.mark.parametrize("seed", range(6))
def test_random_ragged_batches(device, seed):
    draw = random.Random(seed)
    rows = draw.randint(1, 80 if device.type == "cuda" else 5)
    lengths = [
        2 + int((8000 if device.type == "cuda" else 600) * draw.random() ** 3) for _ in range(rows)
    ]
    batch = Ragged(lengths, [draw.randint(1, 2) for _ in lengths], 16, device)
    case = Case(Geometry(6, 2, 64, 2), BF16, batch, LAYOUTS[seed])
    case.run(plan_for(case, seed % 2, items=draw.choice([8, 40])))
    case.check()


def test_a_cache_of_more_than_2_31_elements(device):
    case = Case(Geometry(4, 2, 64, 1), BF16, Ragged([150], [1], 64, device))
    # Untouched pages cost no memory on the CPU.
    far = 2**31 // case.cache[0].numel()
    pool = torch.empty(far + 4, *case.cache.shape[1:], dtype=BF16, device=device)
    pool[far:] = case.cache
    case.cache, case.batch.table = pool, case.batch.table + far
    case.run(plan_for(case, separate_merge=False))
    case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 24])
def test_one_graph_serves_every_length(device, rows):
    geometry = Geometry(32, 8, 128, 1)
    case = Case(geometry, BF16, Ragged([6000] * rows, [1] * rows, 64, device))
    batch, counts = case.batch, torch.zeros(2, dtype=torch.int64, pin_memory=True)
    planner = make_planner(
        geometry, choose, rows, device, unsplit_batches=counts[:1], split_batches=counts[1:]
    )
    case.run(plan_batch(planner, batch))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        case.run(plan_batch(planner, batch))
    counts.zero_()
    for first, others in [(1, 1), (6000, 70), (64, 0), (3000, 900)]:
        batch.lengths = [first] + [others] * (rows - 1)
        batch.seq_lens.copy_(torch.tensor(batch.lengths))
        for _ in range(50):
            graph.replay()
        case.check()
    assert counts.tolist() == [100, 100]


@pytest.mark.parametrize(
    "geometry", [Geometry(32, 8, 128, 1), Geometry(128, 1, 256, 8), Geometry(256, 256, 64, 2)]
)
def test_the_scratch_is_small_and_serves_every_layer_of_a_shape(geometry):
    scratch = reserve_scratch(geometry, choose, 1024, torch.device("cpu"), 0)
    assert scratch.partials.nbytes < 32 * 2**20
    for other in (replace(geometry, element_size=1), replace(geometry, sliding_window=128)):
        assert make_planner(other, choose, 1024, "cpu").scratch is scratch


def launch_each_kind(capability):
    kinds = [(Geometry(32, 8, 128, 1), BF16, 2), (Geometry(16, 2, 256, 8), FP16, 1000)]
    kinds += [(Geometry(32, 8, 128, 1), FP8, n) for n in (32, 72, 1000)] if capability >= 90 else []
    kinds += [(Geometry(32, 8, 128, 4), FP8, 32)] if capability == 90 else []
    kinds += [(Geometry(16, 2, 512, 1), BF16, 1000)] if capability <= 90 else []
    kinds += [(Geometry(64, 8, 64, 1, sliding_window=128), BF16, 32)]
    gpu = GpuLimits(132, SHARED_MEMORY[capability], hopper=capability == 90)
    for geometry, dtype, rows in kinds:
        case = Case(geometry, dtype, Ragged([8], [1], 64, "cpu"))
        case.run(plan_with(case.geometry, choose(case.geometry, rows, gpu, 64), case.batch))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_compiles_without_spills(capability):
    kernels = compile_launches(launch_each_kind, capability, capability)
    assert {"_fish_decode_kernel", "_merge_kernel"} <= {kernel.name for kernel in kernels}
    for kernel in kernels:
        # Under a limit on registers, a few words may wait on the stack while a loop runs.
        assert kernel.stack_bytes == 0 or ".maxnreg" in kernel.ptx, kernel.name
        assert kernel.spills_in_loops == 0, kernel.name
        assert kernel.shared_bytes <= SHARED_MEMORY[capability], kernel.name
        plans = kernel.name in ("_link_kernel", "_schedule_kernel")
        assert ("griddepcontrol" in kernel.ptx) == (capability >= 90 and not plans)


def launch_one_wave(heads, rows):
    case = Case(geometry := Geometry(*heads, 1), BF16, Ragged([8], [1], 64, "cpu"))
    case.run(plan_with(geometry, choose(geometry, rows, H100, 64), case.batch))


@pytest.mark.parametrize(
    ("heads", "rows", "per_sm"), [((32, 8, 128), 64, 4), ((16, 2, 256), 80, 2)]
)
def test_a_batch_that_is_tuned_for_one_wave_fits_in_it(heads, rows, per_sm):
    (kernel,) = (k for k in compile_launches(launch_one_wave, 90, heads, rows) if "fish" in k.name)
    assert kernel.programs_per_sm >= per_sm


@pytest.mark.parametrize(
    ("head_size", "block_size", "queries"), [(128, 16, 1), (96, 48, 1), (128, 64, 4)]
)
def test_fp8_takes_long_tiles_where_an_sm_has_two_programs(device, head_size, block_size, queries):
    batch = Ragged([700, 400, 130, 1], [queries] * 3 + [1], block_size, device)
    batch.share(1, 0, 384 // block_size)
    case = Case(Geometry(4, 1, head_size, queries), FP8, batch)
    tuning = choose(case.geometry, 200, H100, block_size)
    assert tuning.rule.tile == 128
    sharing = replace(tuning.rule.sharing, min_saved_tokens=0)
    tuning = replace(tuning, rule=replace(tuning.rule, items=8, sharing=sharing))
    case.run(plan_with(case.geometry, tuning, batch, saved := batch.seq_lens.new_zeros(1).long()))
    assert saved > 0
    case.check()


def launch_starved():
    case = Case(geometry := Geometry(32, 8, 128, 1), BF16, Ragged([8], [1], 64, "cpu"))
    tuning = replace(choose(geometry, 2, H100, 0), registers=32)
    case.run(plan_with(geometry, tuning, case.batch))


def test_a_spill_in_a_loop_is_seen():
    assert any(kernel.spills_in_loops for kernel in compile_launches(launch_starved, 90))


def launch_batches(*sizes):
    geometry = Geometry(32, 8, 128, 1)
    planner = make_planner(geometry, choose, 128, "cpu")
    for rows in sizes:
        case = Case(geometry, BF16, Ragged([8] * rows, [1] * rows, 64, "cpu"))
        case.run(plan_batch(planner, case.batch))


def test_the_first_batch_compiles_for_every_size():
    first, later = (compile_launches(launch_batches, 90, *n) for n in ([128], [128, 1, 20, 40, 64]))
    assert [kernel.name for kernel in first].count("_fish_decode_kernel") == 4
    assert first == later
