"""The kernels against the reference, with NaN's bit pattern wherever no token is."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.aot import CAPABILITIES, compile_launches
from support.coded_cache import BF16, FP16, Case, error
from support.paged import Ragged
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.dotcache.ops import reference
from vllm_overlay.dotcache.ops.dequantize import cut_into_chunks, dequantize, dequantize_ends
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.positions import find_positions


@pytest.mark.parametrize(
    ("head_size", "key_bits", "dtype"),
    [(64, 4, FP16), (128, 4, BF16), (128, 8, BF16), (256, 8, FP16)],
)
def test_encode_writes_the_references_codes(device, head_size, key_bits, dtype):
    case = Case(Geometry(2, 2, head_size, 1), key_bits, Ragged([300], [1], 48, device), dtype)
    case.keys[0][5], case.values[0][6], case.values[0][7] = 0, 0, 1
    case.encode()
    wanted = reference.encode(case.keys[0], case.values[0], case.basis, case.form)
    for ours, theirs in zip(case.stored(0), wanted, strict=True):
        # The two sum in different orders, so a tie may fall either way.
        for field in ("codes", "scale", "zero_byte", "share_byte"):
            assert (getattr(ours, field) != getattr(theirs, field)).float().mean() < 0.01, field
        assert error(ours.dequantize(), theirs.dequantize()) < 0.02
    assert (case.cache != 255).any(-1).any(1).sum() <= 304


def test_padding_is_not_written_and_a_slot_can_be_overwritten(device):
    case = Case(Geometry(1, 1, 64, 1), 4, Ragged([20], [1], 16, device))
    case.encode()
    before, slots = case.cache.clone(), case.slots(0)
    positions = torch.arange(20, dtype=torch.int32, device=device)
    encode(case.values[0], case.keys[0], case.coded, slots * 0 - 1, positions)
    assert torch.equal(case.cache, before)
    # As when drafts are rejected.
    encode(case.values[0][:3], case.keys[0][:3], case.coded, slots[17:], positions[17:])
    assert not torch.equal(case.cache, before)
    case.encode()
    assert torch.equal(case.cache, before)


@pytest.mark.parametrize(
    ("geometry", "key_bits", "block_size", "dtype", "separate_merge"),
    [
        (Geometry(8, 2, 128, 1), 4, 64, BF16, True),
        (Geometry(8, 2, 128, 1), 8, 16, BF16, False),
        (Geometry(3, 1, 64, 4), 4, 48, FP16, False),
        (Geometry(2, 2, 64, 2), 8, 320, FP16, True),
        (Geometry(8, 1, 256, 8), 4, 64, BF16, True),
        (Geometry(4, 1, 64, 9), 4, 64, BF16, True),  # A draft model's first step, with 7 drafts.
        (Geometry(16, 1, 256, 16), 4, 80, BF16, False),
        (Geometry(5, 1, 128, 16), 8, 64, FP16, True),
        (Geometry(4, 1, 512, 3), 4, 16, BF16, False),
        (Geometry(2, 1, 512, 1), 8, 64, FP16, True),
    ],
    ids=str,
)
def test_decode_equals_attention_on_the_decoded_pages(
    device, geometry, key_bits, block_size, dtype, separate_merge
):
    most = geometry.max_query_len
    batch = Ragged([513, 0, most, 30, 0, 65], [most, most, most, 20, 0, 1], block_size, device)
    case = Case(geometry, key_bits, batch, dtype)
    case.encode()
    case.check(case.attend(items=6, separate_merge=separate_merge))


@pytest.mark.parametrize(("soft_cap", "separate_merge"), [(0.0, True), (2.0, False), (50.0, True)])
def test_decode_with_sinks_and_soft_caps(device, soft_cap, separate_merge):
    case = Case(Geometry(6, 2, 64, 2), 4, Ragged([200, 0, 2], [2, 2, 2], 64, device))
    sinks = torch.tensor([-torch.inf, -3, 0, 3, 6, 9], dtype=BF16, device=device)
    softmax = {"soft_cap": soft_cap, "sinks": None if soft_cap == 50 else sinks}
    case.encode()
    out = case.attend(softmax, items=4, separate_merge=separate_merge)
    case.check(out, **softmax)


@pytest.mark.parametrize("step", [-30.0, 0.5, 4.7, 30.0])
def test_decode_follows_scores_that_change_from_tile_to_tile(device, step):
    """Sums are rescaled only when a weight would pass 2^7, which is e^4.85."""
    case = Case(Geometry(2, 1, 64, 1), 4, Ragged([520], [1], 64, device), mean_size=0.0)
    query, tile = case.query[0, 0].float(), torch.arange(520, device=device) // 64
    case.keys[0] *= 0.01
    case.keys[0] += (step * tile)[:, None, None] * query / (0.07 * query.square().sum())
    case.values[0][:] = case.values[0][0] + 0.3 * case.values[0]  # So that sums grow most.
    case.encode()
    case.check(case.attend(items=1))


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [128, 256])
def test_one_token_can_outweigh_a_very_long_item(device, head_size):
    """The output is rotated in fp16, on a scale that only the item's length sets."""
    case = Case(Geometry(4, 1, head_size, 1), 4, Ragged([2**17], [1], 64, device), mean_size=0.0)
    case.keys[0][77] = 4 * case.query[0, 0]
    case.encode()
    case.check(case.attend(items=1))


@pytest.mark.parametrize("value_size", [1e-12, 3e3, 1e30])
def test_decode_with_huge_key_means_and_extreme_values(device, value_size):
    case = Case(Geometry(4, 1, 128, 1), 4, Ragged([250], [1], 64, device), mean_size=40.0)
    case.values[0] *= value_size
    case.encode()
    case.check(case.attend())


@pytest.mark.parametrize(
    ("where", "size", "dtype"),
    [("values", 4e4, BF16), ("values", 65e3, FP16), ("keys", 4e4, BF16), ("query", 2e5, BF16)],
)
def test_one_huge_vector_stays_finite(device, where, size, dtype):
    case = Case(Geometry(4, 1, 128, 1), 4, Ragged([150], [1], 64, device), dtype)
    if where == "query":
        case.query[0, 1] = size
    else:
        getattr(case, where)[0][70] = size
    case.encode()
    out, dense = case.attend(), case.dequantize(0)
    assert out.isfinite().all() and dense.isfinite().all()
    case.check(out)
    assert error(dense[1], case.values[0].double()) < 0.12


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, from numpy.
@pytest.mark.parametrize("separate_merge", [True, False])
@pytest.mark.parametrize(
    ("where", "number"),
    [("keys", torch.nan), ("keys", -torch.inf), ("values", torch.inf), ("values", torch.nan)],
)
def test_a_number_that_is_not_finite_shows_where_it_is_seen(device, where, number, separate_merge):
    case = Case(Geometry(2, 1, 64, 2), 4, Ragged([130, 70], [2, 2], 64, device))
    getattr(case, where)[0][129, 0, 3] = number  # The first query comes before it, as with drafts.
    case.encode()
    out = case.attend(items=4, separate_merge=separate_merge)
    assert out[1].isnan().all() and out[[0, 2, 3]].isfinite().all()
    assert case.dequantize(0)[int(where == "values"), 129].isnan().all()


def test_a_cache_of_more_than_2_31_bytes(device):
    case = Case(Geometry(2, 1, 64, 1), 4, Ragged([70], [1], 64, device))
    far = 2**31 // case.cache[0].numel() + 1
    case.cache = torch.empty(far + 3, *case.cache.shape[1:], dtype=torch.uint8, device=device)
    case.batch.table += far
    case.encode()
    assert error(reference.decode(*case.stored(0), case.basis)[1], case.values[0].double()) < 0.12
    case.check(case.attend())


@pytest.mark.parametrize(("head_size", "key_bits"), [(64, 8), (256, 4)])
def test_dequantize_equals_the_reference(device, head_size, key_bits):
    case = Case(Geometry(2, 2, head_size, 1), key_bits, Ragged([270, 5, 19], [1] * 3, 16, device))
    case.encode()
    buffer = torch.full((2, 48, 2, head_size), torch.nan, dtype=BF16, device=device)
    starts, offsets = (
        torch.tensor(n, dtype=torch.int32, device=device) for n in ([247, 0, 0], [0, 23, 23, 42])
    )
    dequantize(case.coded, case.batch.table, starts, offsets, 23, buffer)
    first, last = (torch.stack(reference.decode(*case.stored(row), case.basis)) for row in (0, 2))
    for ours, wanted in zip(buffer[:, :42], torch.cat([first[:, 247:], last], 1), strict=True):
        assert error(ours, wanted) < 2**-8
    assert buffer[:, 42:].isnan().all()


def test_the_ends_of_sequences_are_dequantized_in_front_of_their_new_tokens(device):
    case = Case(Geometry(2, 2, 128, 1), 4, Ragged([9, 70, 5, 19], [1] * 4, 16, device))
    case.encode()
    memory = torch.full((3, 70, 2, 128), torch.nan, dtype=BF16, device=device)
    buffer = memory[:2]
    new = torch.randn(26, 3, 2, 128, dtype=BF16, device=device)[:, 1:].transpose(0, 1)
    # The rows have 0, 20, 0 and 3 new tokens, and 0, 21, 0 and 16 cached ones in front of those.
    offsets = case.batch.seq_lens.new_tensor([[2, 2, 22, 22, 25], [2, 2, 43, 43, 62]])
    batch = case.batch.table, case.batch.seq_lens, *offsets
    dequantize_ends(case.coded, *batch, tuple(new), buffer)
    second, last = (torch.stack(reference.decode(*case.stored(row), case.basis)) for row in (1, 3))
    assert error(buffer[:, 2:23], second[:, 29:50]) < 2**-8 > error(buffer[:, 43:59], last[:, :16])
    assert buffer[:, 23:43].equal(new[:, 2:22]) and buffer[:, 59:62].equal(new[:, 22:25])
    assert buffer[:, :2].isnan().all() and not buffer[:, 62:].any() and memory[2].isnan().all()


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 50), max_size=8), st.integers(1, 30))
def test_chunks_are_bounded_and_cover_each_context_once(contexts, capacity):
    covered = [[] for _ in contexts]
    for chunk in cut_into_chunks(contexts, capacity):
        assert 0 < sum(chunk.lengths) <= capacity
        for row, (start, length) in enumerate(
            zip(chunk.starts, chunk.lengths, strict=True), chunk.first_req
        ):
            covered[row] += range(start, start + length)
    assert covered == [list(range(context)) for context in contexts]


def test_positions(device):
    batch = Ragged([700, 0, 9], [300, 0, 2], 64, device)
    positions = torch.full((303,), -1, dtype=torch.int32, device=device)
    find_positions(batch.query_start_loc, batch.seq_lens, positions)
    assert positions.tolist() == [*range(400, 700), 7, 8, -1]


def launch_all():
    case = Case(Geometry(32, 8, 128, 1), 4, Ragged([8], [1], 64, "cpu"))
    slots, first = case.slots(0), torch.zeros(2, dtype=torch.int32)
    encode(case.keys[0], case.values[0], case.coded, slots, slots.int())
    find_positions(first, first[:1], first)
    case.attend(separate_merge=True)
    case.attend({"sinks": torch.zeros(32)}, separate_merge=True)
    case.attend({"soft_cap": 50.0, "sinks": torch.zeros(32)}, separate_merge=False)
    pages, buffer = (case.coded, case.batch.table), torch.empty(2, 8, 8, 128, dtype=BF16)
    dequantize(*pages, first, first, 8, buffer)
    dequantize_ends(*pages, first[:1], first, first, tuple(buffer), buffer)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_compiles_with_few_spills(capability):
    kernels = compile_launches(launch_all, capability)
    names = {"_encode_kernel", "_dotcache_decode_kernel", "_dequantize_kernel"}
    names.add("_dequantize_ends_kernel")
    assert names <= {kernel.name for kernel in kernels}
    for kernel in kernels:
        assert kernel.stack_bytes <= 32, kernel.name
        assert kernel.shared_bytes <= 64 * 1024, kernel.name
