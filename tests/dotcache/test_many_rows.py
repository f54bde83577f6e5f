"""The warp-specialised decode kernel. On Hopper, other files' cases of many rows take it too."""

from dataclasses import replace

import pytest
import torch

from support.aot import check_warp_specialized, compile_launches
from support.coded_cache import BF16, FP16, Case, error
from support.paged import Ragged
from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.reference import attend
from vllm_overlay.dotcache.ops import decode, reference
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.tail import TailPool, Tails

hopper = pytest.mark.skipif(not gpu.runs_on_hopper(), reason="needs a Hopper GPU")
COMMON = Geometry(8, 2, 128, 16)
KINDS = [
    (COMMON, 4, 64, BF16, False),
    (Geometry(12, 1, 128, 4), 8, 16, FP16, True),
    (Geometry(7, 1, 64, 9), 4, 48, BF16, True),
    (Geometry(16, 2, 256, 8), 4, 528, BF16, False),
    (Geometry(11, 1, 128, 16), 4, 128, BF16, False),
    (Geometry(8, 1, 256, 8), 8, 64, BF16, False),
]


def softmax_of(geometry, capped, device):
    sinks = torch.linspace(6, 0, geometry.heads, device=device)
    return {"soft_cap": 3.0, "sinks": sinks} if capped else {}


@hopper
@pytest.mark.parametrize(("geometry", "key_bits", "block_size", "dtype", "capped"), KINDS, ids=str)
def test_equals_the_reference(device, geometry, key_bits, block_size, dtype, capped):
    most, softmax = geometry.max_query_len, softmax_of(geometry, capped, device)
    batch = Ragged([1025, 0, most, 30, 0, 65], [most, most, most, 20, 0, 1], block_size, device)
    case = Case(geometry, key_bits, batch, dtype)
    assert case.geometry.warp_specialized
    case.encode()
    for items in (1, 12):
        case.check(case.attend(softmax, items=items), **softmax)


@hopper
def test_shifted_means_over_many_spans(device):
    case = Case(COMMON, 4, batch := Ragged([9000], [16], 64, device))
    cache, positions = replace(case.coded, shifted=True), torch.arange(9000, device=device).int()
    shifts = (positions // 256 % 3).minimum(positions // 256)
    encode(case.keys[0], case.values[0], cache, case.slots(0), positions, shifts=shifts)
    for items in (1, 5):
        out = torch.full_like(case.query, torch.nan)
        decode.attend(case.query, cache, batch.table, case.plan(items=items), 0.07, out)
        case.check(out)
    with pytest.raises(AssertionError):
        case.check(case.attend())


@hopper
@pytest.mark.parametrize("value_size", [1e-12, 3e3, 1e30])
def test_extreme_values(device, value_size):
    case = Case(COMMON, 4, Ragged([250], [16], 64, device))
    case.values[0] *= value_size
    case.encode()
    case.check(case.attend())


@hopper
def test_huge_key_means_cost_far_less_than_in_a_bf16_cache(device):
    """Unlike the Triton kernel, this one rounds a key together with its mean, to fp16."""
    case = Case(COMMON, 4, Ragged([250], [16], 64, device), mean_size=40.0)
    case.encode()
    keys, values = (each.double() for each in reference.decode(*case.stored(0), case.basis))
    wanted, rounded = (
        attend(case.query.double(), each, values, 0.07) for each in (keys, keys.bfloat16().double())
    )
    assert error(case.attend(), wanted) < error(rounded, wanted) / 3


@hopper
@pytest.mark.parametrize(("where", "size"), [("values", 4e4), ("keys", 4e4), ("query", 2e5)])
def test_one_huge_vector_stays_finite(device, where, size):
    case = Case(COMMON, 4, Ragged([150], [16], 64, device))
    (case.query if where == "query" else getattr(case, where)[0])[7, 1] = size
    case.encode()
    case.check(case.attend())


@hopper
@pytest.mark.parametrize("where", ["keys", "values"])
def test_a_nan_stays_in_its_request(device, where):
    case = Case(COMMON, 4, Ragged([130, 70], [16, 16], 64, device))
    getattr(case, where)[0][100, :, 3] = torch.nan
    case.encode()
    out = case.attend(items=4)
    assert out[:16].isnan().all() and out[16:].isfinite().all()


def launch(geometry, key_bits, block_size, dtype, capped, shifted=False):
    """With a tail, as a server has one."""
    gpu.runs_on_hopper = lambda: True
    case = Case(geometry, key_bits, Ragged([8], [1], block_size, "cpu"), dtype)
    pool = TailPool.allocate(16, geometry.kv_heads, geometry.head_size, dtype, "cpu")
    decode.attend(
        case.query, replace(case.coded, tail=pool, shifted=shifted), case.batch.table, case.plan(),
        0.07, torch.empty_like(case.query), **softmax_of(geometry, capped, "cpu"),
        tails=Tails.allocate(1, 15 + geometry.max_query_len, 16, "cpu"),
    )  # fmt: skip


RARER = [
    *KINDS[1:],
    (Geometry(8, 1, 64, 8, sliding_window=128), 4, 64, BF16, True),
    (Geometry(16, 1, 256, 4), 4, 2176, BF16, False, True),
]


@pytest.mark.parametrize(
    "kind", [KINDS[0], *(pytest.param(kind, marks=pytest.mark.slow) for kind in RARER)], ids=str
)
def test_compiles_with_its_products_in_flight(kind):
    check_warp_specialized(compile_launches(launch, 90, *kind))
