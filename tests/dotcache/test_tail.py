"""The exact tail and sliding windows in decode steps, against attention written out."""

import random
from dataclasses import replace

import pytest
import torch

from support.coded_cache import BF16, FP16, Case, error
from support.paged import Ragged, seeds
from support.plans import splits_are_apart
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.reference import attend
from vllm_overlay.dotcache.ops import decode, reference
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.tail import TailIndex, TailPool, Tails


class Steps:
    """One layer's steps, over sequences whose blocks are all there from the start."""

    def __init__(self, geometry, lengths, device, *, length=16, capacity=200, **options):
        block_size, dtype = options.get("block_size", 16), options.get("dtype", BF16)
        self.whole = Ragged(lengths, [1] * len(lengths), block_size, device)
        self.case = Case(geometry, options.get("key_bits", 4), self.whole, dtype)
        pool = TailPool.allocate(capacity, geometry.kv_heads, geometry.head_size, dtype, device)
        pool.vectors.fill_(torch.nan)
        self.cache = replace(self.case.coded, tail=pool)
        self.index = TailIndex(capacity, device)
        self.buffers = Tails.allocate(len(lengths), length, sum(lengths), device)
        self.sizes = {"block_size": block_size, "capacity": capacity, "length": length}

    def write(self, ranges):
        """A step that computes each row's (first, end) anew. Returns the tails' lengths."""
        case, whole, device = self.case, self.whole, self.cache.pages.device
        widths = [end - first for first, end in ranges]
        self.batch = batch = Ragged([end for _, end in ranges], widths, whole.block_size, device)
        batch.table, case.batch = whole.table.clone(), batch
        new = [], [], [], []
        for row, (first, end) in enumerate(ranges):
            case.keys[row][first:end] += torch.randn_like(case.keys[row][first:end]) / 2
            case.values[row][first:end].normal_()
            places = torch.arange(end, dtype=torch.int32, device=device)
            tensors = case.keys[row], case.values[row], case.slots(row), places
            for joined, tensor in zip(new, tensors, strict=True):
                joined.append(tensor[first:end])
        keys, values, slots, positions = map(torch.cat, new)
        self.tails = self.index.plan(
            (batch.query_start_loc, batch.seq_lens, slots), batch.table, self.buffers,
            max_decode_len=case.geometry.max_query_len, **self.sizes,
        )  # fmt: skip
        encode(keys, values, self.cache, slots, positions, tails=self.tails)
        return self.tails.lengths.tolist()

    def check(self, settings=None, **softmax):
        """The decodes read as many tokens exactly as their tails say, and the rest as codes."""
        case, batch, window = self.case, self.batch, self.case.geometry.sliding_window
        seen = {}
        for row, exact in enumerate(self.tails.lengths.tolist()):
            if 0 < batch.queries[row] <= case.geometry.max_query_len:
                seen[row] = torch.stack(reference.decode(*case.stored(row), case.basis)).double()
                tail = slice(batch.lengths[row] - exact, batch.lengths[row])
                seen[row][:, tail] = torch.stack([case.keys[row][tail], case.values[row][tail]])
        if window:
            batch.free_before(window)
        query = case.query.new_empty(batch.offsets[-1], *case.query.shape[1:]).normal_()
        out, plan = torch.full_like(query, torch.nan), case.plan(**settings or {})
        decode.attend(query, self.cache, batch.table, plan, 0.07, out, tails=self.tails, **softmax)
        for row, vectors in seen.items():
            own = batch.tokens(row)
            wanted = attend(query[own].double(), *vectors, 0.07, sliding_window=window, **softmax)
            assert error(out[own], wanted) < 7e-3, row


@pytest.mark.parametrize(
    ("geometry", "separate_merge", "options"),
    [
        (Geometry(8, 2, 128, 1), True, {"block_size": 64}),
        (Geometry(4, 2, 128, 1, 100), False, {}),
        (Geometry(3, 1, 64, 4, 9), False, {"dtype": FP16, "block_size": 48}),
        (Geometry(8, 1, 256, 8, 130), True, {"key_bits": 8}),
        (Geometry(5, 1, 128, 16), False, {}),
        pytest.param(Geometry(8, 1, 64, 8, 128), True, {}, marks=pytest.mark.gpu),
        pytest.param(Geometry(8, 1, 128, 4, 200), True, {"dtype": FP16}, marks=pytest.mark.gpu),
        (Geometry(4, 1, 512, 2), True, {}),
    ],
    ids=str,
)
def test_decodes_read_their_tails_and_their_windows(device, geometry, separate_merge, options):
    """One tail crosses a split's end, one is the whole sequence, and one row is padding."""
    most = geometry.max_query_len
    steps = Steps(geometry, [330, 20, 16, 300], device, length=15 + most, **options)
    assert steps.write([(0, 257 - most), (0, 2), (0, 0), (0, 150)])[2:] == [0, 0]
    lengths = steps.write([(257 - most, 257), (2, 3), (0, 0), (150, 150 + most)])
    assert lengths == [15 + most, 3, 0, 15 + most]
    settings = {"items": 8, "separate_merge": separate_merge}
    steps.check(settings)
    if device.type == "cuda" or geometry.head_size == 64:
        steps.check(settings, soft_cap=2.0, sinks=torch.randn(geometry.heads, device=device))


@pytest.mark.parametrize(
    ("geometry", "settings"),
    [
        (Geometry(4, 1, 64, 2), {"separate_merge": False, "sharing": True}),
        pytest.param(Geometry(8, 2, 128, 1), {"separate_merge": True}, marks=pytest.mark.gpu),
        pytest.param(Geometry(8, 2, 128, 8), {"sharing": True}, marks=pytest.mark.gpu),
        pytest.param(Geometry(8, 2, 128, 16), {}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_stream_k(device, geometry, settings):
    lengths, most = [130, 580, 40, 450], geometry.max_query_len
    steps = Steps(geometry, lengths, device, length=15 + most)
    steps.write([(0, length - most) for length in lengths])
    steps.write([(length - most, length) for length in lengths])
    settings = settings | {"items": 5, "stream_k": True}
    assert splits_are_apart(steps.case.plan(**settings))
    steps.check(settings)


def test_many_rows_read_a_tail_of_several_tiles(device):
    steps = Steps(Geometry(8, 1, 64, 4), [400], device, length=150)
    steps.write([(0, 396)])
    assert steps.write([(396, 400)]) == [150]
    steps.check({"items": 3})


def test_the_check_can_fail(device):
    steps = Steps(Geometry(2, 1, 64, 1), [40], device)
    steps.write([(0, 30)])
    steps.write([(30, 31)])
    steps.cache.tail.vectors[steps.tails.entries[0, 15]] *= 2
    with pytest.raises(AssertionError):
        steps.check()


def test_rejected_drafts_are_replaced_and_take_no_further_entries(device):
    steps = Steps(Geometry(2, 1, 64, 4), [60], device, length=19, capacity=40)
    steps.write([(0, 30)])
    for first in range(30, 40):  # Without reuse, these would go round the pool.
        assert steps.write([(first, first + 4)])[0] == 19
    steps.check()


@pytest.mark.parametrize("part", ["key", "value"])
def test_a_slot_that_a_connector_wrote_ends_the_tail(device, part):
    steps = Steps(Geometry(2, 2, 64, 1), [40, 40], device)
    steps.write([(0, 30), (0, 30)])
    case, other = steps.case, {"key": steps.case.keys, "value": steps.case.values}[part]
    other[1][25, 1].normal_()  # In one head alone.
    slot = case.slots(1)[25:26].clone()
    encode(case.keys[1][25:26], case.values[1][25:26], case.coded, slot, slot.int() * 0 + 25)
    assert steps.write([(30, 31), (30, 31)]) == [16, 5]
    steps.check()


def test_prefix_hits_find_entries_or_do_without(device):
    steps = Steps(Geometry(2, 1, 64, 1), [400] * 3, device)
    case, table = steps.case, steps.whole.table
    steps.write([(0, 325), (0, 0), (0, 0)])
    for row, blocks in ((1, 20), (2, 16)):
        table[row, :blocks] = table[0, :blocks]
        case.keys[row][:], case.values[row][:] = case.keys[0], case.values[0]
    assert steps.write([(325, 326), (320, 321), (256, 257)]) == [16, 12, 1]
    steps.check({"items": 4})
    steps.tails.lengths[1] = 1  # The other entries lie in the prefix, which is read as codes.
    steps.check({"items": 4, "sharing": True})


def test_a_prefill_retires_the_entries_of_the_slots_that_it_writes(device):
    """A request that hits them in the same step could check them before they change."""
    steps = Steps(Geometry(2, 1, 64, 1), [80, 80], device)
    steps.write([(0, 32), (0, 0)])
    steps.whole.table[1, :2] = steps.whole.table[0, :2]
    steps.write([(0, 70), (32, 33)])
    assert steps.tails.entries[1, 1:].max() == -1


def test_a_small_pool_shortens_the_tails(device):
    """Whatever the index held, as after a sleep."""
    for seed in seeds(20, device):
        draw, ends = random.Random(seed), [0] * 5
        steps = Steps(Geometry(2, 1, 64, 3), [200] * 5, device, length=18, capacity=23)
        for tensor in vars(steps.index).values():
            tensor.random_(-50, 400)
        for step in range(6):
            widths = [draw.randint(1, 30 if step in (0, 3) else 3) for _ in ends]
            firsts = [max(end - draw.randint(0, 1), 0) for end in ends]
            ends = [first + width for first, width in zip(firsts, widths, strict=True)]
            lengths = steps.write(list(zip(firsts, ends, strict=True)))
            if step in (1, 3, 5):
                steps.check({"items": 4})
        assert 10 < sum(lengths) <= 23
