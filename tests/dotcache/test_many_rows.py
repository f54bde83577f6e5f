"""The Gluon decode kernel. On Hopper, other files' cases of many rows take it too."""

from dataclasses import replace

import pytest
import torch

from support.aot import check_transposed, compile_launches
from support.coded_cache import BF16, FP16, Case, error
from support.paged import Ragged
from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.reference import attend
from vllm_overlay.dotcache.ops import decode, reference
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.hopper.tuning import occupancy
from vllm_overlay.dotcache.ops.tail import TailPool, Tails

COMMON, WIDE = Geometry(8, 2, 128, 16), Geometry(16, 2, 256, 8)
KINDS = [
    (COMMON, 4, 64, BF16, False),
    (Geometry(12, 1, 128, 4), 8, 16, FP16, True),
    (Geometry(7, 1, 64, 9), 4, 48, BF16, True),
    (WIDE, 4, 528, BF16, False),
    (Geometry(11, 1, 128, 16), 4, 128, BF16, False),
    (Geometry(8, 1, 256, 8), 8, 64, BF16, False),
    (Geometry(10, 2, 128, 4), 4, 64, BF16, False),
]


def softmax_of(geometry, capped, device):
    sinks = torch.linspace(6, 0, geometry.heads, device=device)
    return {"soft_cap": 3.0, "sinks": sinks} if capped else {}


@pytest.mark.hopper
@pytest.mark.parametrize(("geometry", "key_bits", "block_size", "dtype", "capped"), KINDS, ids=str)
def test_equals_the_reference(device, geometry, key_bits, block_size, dtype, capped):
    most, softmax = geometry.max_query_len, softmax_of(geometry, capped, device)
    batch = Ragged([1025, 0, most, 30, 0, 65], [most, most, most, 20, 0, 1], block_size, device)
    case = Case(geometry, key_bits, batch, dtype)
    assert case.geometry.gluon
    case.encode()
    for items in (1, 12):
        case.check(case.attend(softmax, items=items), **softmax)


@pytest.mark.hopper
@pytest.mark.parametrize(("geometry", "block_size"), [(COMMON, 64), (WIDE, 4160)], ids=str)
def test_shifted_means_over_many_spans(device, geometry, block_size):
    case = Case(geometry, 4, batch := Ragged([9000], [geometry.max_query_len], block_size, device))
    cache, positions = replace(case.coded, shifted=True), torch.arange(9000, device=device).int()
    shifts = (positions // 256 % 3).minimum(positions // 256)
    encode(case.keys[0], case.values[0], cache, case.slots(0), positions, shifts=shifts)
    for items in (1, 5):
        out = torch.full_like(case.query, torch.nan)
        decode.attend(case.query, cache, batch.table, case.plan(items=items), 0.07, out)
        case.check(out)
    with pytest.raises(AssertionError):
        case.check(case.attend())


@pytest.mark.hopper
@pytest.mark.parametrize("value_size", [1e-12, 3e3, 1e30])
def test_extreme_values(device, value_size):
    case = Case(COMMON, 4, Ragged([250], [16], 64, device))
    case.values[0] *= value_size
    case.encode()
    case.check(case.attend())


@pytest.mark.hopper
def test_huge_key_means_cost_far_less_than_in_a_bf16_cache(device):
    """Unlike the Triton kernel, this one holds a mean's dot in 16 bits."""
    case = Case(COMMON, 4, Ragged([250], [16], 64, device), mean_size=40.0)
    case.encode()
    keys, values = (each.double() for each in reference.decode(*case.stored(0), case.basis))
    wanted, rounded = (
        attend(case.query.double(), each, values, 0.07) for each in (keys, keys.bfloat16().double())
    )
    assert error(case.attend(), wanted) < error(rounded, wanted) / 3


@pytest.mark.hopper
@pytest.mark.parametrize(("where", "size"), [("values", 4e4), ("keys", 4e4), ("query", 2e5)])
def test_one_huge_vector_stays_finite(device, where, size):
    case = Case(COMMON, 4, Ragged([150], [16], 64, device))
    (case.query if where == "query" else getattr(case, where)[0])[7, 1] = size
    case.encode()
    case.check(case.attend())


@pytest.mark.hopper
@pytest.mark.parametrize("where", ["keys", "values"])
def test_a_nan_stays_in_its_request(device, where):
    case = Case(COMMON, 4, Ragged([130, 70], [16, 16], 64, device))
    getattr(case, where)[0][100, :, 3] = torch.nan
    case.encode()
    out = case.attend(items=4)
    assert out[:16].isnan().all() and out[16:].isfinite().all()


@pytest.mark.hopper
@pytest.mark.parametrize("step", [-30.0, 4.7, 9.0, 30.0, 200.0])
@pytest.mark.parametrize("geometry", [COMMON, KINDS[-1][0]], ids=str)
def test_scores_that_change_from_tile_to_tile(device, geometry, step):
    """From a rise of e^61 in all, the span is read again with an online softmax."""
    case = Case(geometry, 4, Ragged([520], [geometry.max_query_len], 64, device), mean_size=0.0)
    query, tile = case.query[0, 0].float(), torch.arange(520, device=device) // 64
    case.keys[0] *= 0.01
    case.keys[0] += (step * tile)[:, None, None] * query / (0.07 * query.square().sum())
    case.query[:, ::2] = query
    case.query[:, 1::2] *= 0.01
    case.values[0][:] = case.values[0][0] + 0.3 * case.values[0]  # So that sums grow most.
    case.encode()
    case.check(case.attend(items=1))


@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [slice(0, 1), slice(0, 64), slice(64, 250)], ids=str)
def test_values_of_zero(device, tokens):
    """Their scale is 2^-66, and it joins their weights."""
    case = Case(COMMON, 4, Ragged([250], [16], 64, device))
    case.values[0][tokens] = 0
    case.encode()
    case.check(case.attend(items=1))


@pytest.mark.hopper
def test_a_very_long_item(device):
    case = Case(COMMON, 4, Ragged([2**17], [16], 64, device), mean_size=0.0)
    case.keys[0][77_777] = 4 * case.query[0, ::4]
    case.values[0] += 1
    case.encode()
    case.check(case.attend(items=1))


@pytest.mark.hopper
def test_blank_pages_give_finite_numbers(device):
    """vLLM's dummy runs read such."""
    case = Case(COMMON, 4, Ragged([250], [16], 64, device))
    case.cache.zero_()
    assert case.attend().isfinite().all()


@pytest.mark.hopper
@pytest.mark.parametrize("where", ["keys", "values"])
def test_a_nan_in_a_later_draft_spares_the_earlier_ones(device, where):
    case = Case(COMMON, 4, Ragged([130], [16], 64, device))
    getattr(case, where)[0][129, :, 3] = torch.nan
    case.encode()
    out = case.attend(items=1)
    assert out[15].isnan().all() and out[:15].isfinite().all()


def launch(geometry, key_bits, block_size, dtype, capped, shifted=False):
    """With a tail, as a server has one."""
    gpu.runs_on_hopper = lambda: True
    case = Case(geometry, key_bits, Ragged([8], [1], block_size, "cpu"), dtype)
    pool = TailPool.allocate(16, geometry.kv_heads, geometry.head_size, dtype, "cpu")
    decode.attend(
        case.query, replace(case.coded, tail=pool, shifted=shifted), case.batch.table,
        case.plan(sharing=True), 0.07, torch.empty_like(case.query),
        **softmax_of(geometry, capped, "cpu"),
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
def test_compiles_soundly(kind):
    programs, _ = occupancy(kind[0].head_size)
    check_transposed(compile_launches(launch, 90, *kind), programs)
