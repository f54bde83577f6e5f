"""Extends on the codes, and the dense kernel, against attention written out."""

from itertools import product

import pytest
import torch

from support.aot import SHARED_MEMORY, check_transposed, compile_launches
from support.paged import Ragged
from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops import dense
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.dotcache.ops.basis import Basis, rotate
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.extend import add_context, make_schedule
from vllm_overlay.dotcache.ops.format import PageFormat
from vllm_overlay.dotcache.ops.hopper.tuning import occupancy
from vllm_overlay.dotcache.ops.tuning import choose_for_extends
from vllm_overlay.dotcache.pages import Page, PageCodec

SCALE, MAX_QUERY_LEN = 0.09, 80
SMALL = 2, 1, 128 if gpu.runs_on_hopper() else 64  # The smallest heads that its own kernel takes.


def written_out(query, keys, values, soft_cap=0.0, visible=None):
    """Outputs [tokens, heads, D] and the logarithms of the sums [heads, tokens], in float64."""
    group = query.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
    scores = torch.einsum("qhd,nhd->hqn", query.double(), keys) * SCALE
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("hqn,nhd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)


def worst(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


class Step:
    """Contexts in a cache that has NaN's bit pattern elsewhere, and some result for the chunks."""

    def __init__(self, device, rows, shape=(4, 2, 64), key_bits=4, block_size=16, **sizes):
        self.contexts, widths = map(list, zip(*rows, strict=True))
        self.batch = Ragged([n + w for n, w in rows], widths, block_size, device)
        self.geometry, form = Geometry(*shape, 1), PageFormat(shape[2], key_bits)
        key_size, dtype = sizes.get("keys", 1.0), sizes.get("dtype", torch.bfloat16)
        means = sizes.get("means", 2.0) * torch.randn(max(self.contexts) // 256 + 1, *shape[1:])
        gain = torch.rand(shape[1:]) + 0.5
        self.codec = PageCodec(form, Basis(gain, rotate(means * gain).half()).to(device))
        size = (self.batch.blocks, 2, shape[1], block_size, form.token_bytes)
        self.cache = torch.full(size, 255, dtype=torch.uint8, device=device)[:, 1]
        for row, context in enumerate(self.contexts):
            if context:
                keys, values = torch.randn(2, context, *shape[1:])
                keys = keys * key_size + means[torch.arange(context) // 256]
                values *= sizes.get("values", 1.0)
                page = self.codec.encode_page(keys.to(device), values.to(device)).data
                for block, part in zip(
                    self.batch.table[row], page.split(block_size, 1), strict=False
                ):
                    self.cache[block, :, : part.shape[1]] = part
        self.tokens = sum(widths) + 3  # With padding.
        query, chunk = torch.randn(2, self.tokens, shape[0], shape[2], device=device)
        self.query, self.chunk = (query / key_size).to(dtype), chunk.to(dtype)
        self.chunk_sums = torch.randn(shape[0], self.tokens, device=device) + 3

    def run(self, soft_cap=0.0):
        batch, codec = self.batch, self.codec
        self.schedule = schedule = make_schedule(
            self.geometry, 40, self.tokens, self.cache.device, batch.block_size
        )
        schedule.programs = schedule.programs if self.cache.is_cuda else 7
        schedule.refresh(
            batch.query_start_loc, batch.seq_lens, batch.table, self.tokens, MAX_QUERY_LEN
        )
        out, sums = self.chunk.clone(), self.chunk_sums.clone()
        cache = CodedCache(self.cache, codec.basis, codec.form)
        add_context(self.query, cache, batch.table, schedule, SCALE, out, sums, soft_cap=soft_cap)
        return out, sums

    def check(self, soft_cap=0.0, limit=0.012):
        out, sums = self.run(soft_cap)
        untouched = torch.ones(self.tokens, dtype=torch.bool)
        for row, context in enumerate(self.contexts):
            if not (context and 0 < self.batch.queries[row] <= MAX_QUERY_LEN):
                continue
            untouched[own := self.batch.tokens(row)] = False
            page = self.cache[self.batch.table[row].long()].transpose(0, 1).flatten(1, 2)
            cached = self.codec.decode_page(Page(page, context, 0))
            far, far_sums = written_out(self.query[own], *cached, soft_cap)
            weight = (far_sums - self.chunk_sums[:, own]).sigmoid().T[:, :, None]
            assert worst(out[own], weight * far + (1 - weight) * self.chunk[own]) < limit, row
            wanted_sums = far_sums.logaddexp(self.chunk_sums[:, own])
            assert (sums[:, own] - wanted_sums).abs().max() < 2 * limit
        assert out[untouched].equal(self.chunk[untouched])
        assert sums[:, untouched].equal(self.chunk_sums[:, untouched])


# Context and new tokens: no row, no context, one token of it, two q tiles a head, and too wide.
ROWS = [(0, 0), (0, 9), (1, 2), (300, 70), (64, 33), (500, 81), (0, 0)]


@pytest.mark.parametrize(
    ("shape", "key_bits", "block_size", "soft_cap", "dtype"),
    [
        ((4, 2, 64), 4, 16, 0.0, torch.bfloat16),
        ((3, 1, 128), 8, 64, 0.0, torch.float16),
        ((2, 1, 128), 4, 48, 2.0, torch.bfloat16),
        ((1, 1, 256), 4, 16, 0.0, torch.bfloat16),
        ((1, 1, 512), 8, 64, 0.0, torch.bfloat16),
    ],
)
def test_extends_equal_attention_on_the_decoded_cache(
    device, shape, key_bits, block_size, soft_cap, dtype
):
    rows = ROWS if shape[2] < 256 or device.type == "cuda" else [(1, 2), (270, 5)]
    step = Step(device, rows, shape, key_bits, block_size, dtype=dtype)
    step.check(soft_cap)
    if device.type == "cuda":  # The careful loop is compiled apart for each shape.
        step.chunk_sums -= 300
        step.check(soft_cap)


def test_a_long_context_is_divided_among_the_programs(device):
    step = Step(device, [(1700, 5)], SMALL)
    step.check()
    work, share, _ = step.schedule.totals.tolist()
    assert work > 3 * share


def test_a_prefix_that_rows_share_is_one_segment(device):
    rows = [(330, 5), (300, 40), (256, 7), (390, 3), (400, 30), (320, 81), (200, 4)]
    step = Step(device, rows, SMALL)
    for row, source, blocks in ((2, 0, 16), (4, 0, 19), (3, 1, 18), (5, 0, 19)):
        step.batch.share(row, source, blocks)
    step.check()
    segments = step.schedule.segments[: step.schedule.totals[2]].tolist()
    found = [(places, start, end) for _, places, _, _, _, start, end, _ in segments]
    shared, rest = [(42, 0, 256), (43, 0, 256)], [(5, 256, 330), (40, 256, 300), (3, 256, 390)]
    assert found == [*shared, *rest, (30, 256, 400), (4, 0, 200)]


def test_values_that_fp16_does_not_hold(device):
    Step(device, [(100, 6)], SMALL, values=1e30).check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The first try overflows.
@pytest.mark.parametrize(("shift", "values"), [(-300, 1.0), (-40, 1e30), (300, 1.0)])
def test_a_context_that_weighs_far_more_or_less_than_the_new_tokens(device, shift, values):
    step = Step(device, [(100, 6)], SMALL, values=values)
    step.chunk_sums[:, ::2] += shift
    step.check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_keys_that_fp16_does_not_hold(device):
    step = Step(device, [(100, 6)], SMALL, keys=2e5)
    step.query *= 20
    step.check(limit=0.15)  # Queries so small are subnormal in fp16.


def test_a_nan_stays_in_its_row(device):
    step = Step(device, [(40, 3), (40, 3)], SMALL)
    step.cache[step.batch.table[0, 1]] = 255
    out, _ = step.run()
    assert out[:3].isnan().all() and out[3:].isfinite().all()


@pytest.mark.gpu
def test_many_rows_on_long_contexts(device):
    rows = [(int(n), int(w)) for n, w in torch.rand(40, 2) * torch.tensor([5000, 90])]
    step = Step(device, rows, (32, 8, 128), block_size=64)
    for row in range(3, 30):
        step.batch.share(row, row % 3, 25)
    step.check()
    step.chunk_sums -= 300
    step.check()


@pytest.mark.parametrize(("causal", "soft_cap"), [(True, 0.0), (False, 2.0)])
def test_the_dense_kernel(device, causal, soft_cap):
    # The first token and the last are in no row, and one row has no keys.
    starts, key_starts = [1, 1, 4, 75, 80], [0, 0, 3, 90, 95 if causal else 90]
    query = torch.randn(81, 2, 512, device=device).bfloat16() / 2
    keys, values = torch.randn(2, 96, 1, 512, device=device).bfloat16()
    values[95] = torch.nan
    offsets = (torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, key_starts))
    out = torch.zeros_like(query)
    sums = dense.attend(query, keys, values, out, *offsets, SCALE, causal=causal, soft_cap=soft_cap)
    for row in (1, 2, 3) if causal else (1, 2):
        own, seen = slice(*starts[row : row + 2]), slice(*key_starts[row : row + 2])
        shape = own.stop - own.start, seen.stop - seen.start
        visible = torch.ones(shape, dtype=torch.bool, device=device)
        visible = visible.tril(shape[1] - shape[0]) if causal else visible
        wanted, wanted_sums = written_out(query[own], keys[seen], values[seen], soft_cap, visible)
        assert worst(out[own], wanted) < 0.01 and (sums[:, own] - wanted_sums).abs().max() < 0.01
    assert not out[[0, 80]].any()
    assert causal or (sums[:, 75:80].max() < -1e29 and not out[75:80].any())


def launch_an_extend(head_size, key_bits, shared_bytes):
    gpu.H100 = gpu.GpuLimits(132, shared_bytes)  # What a CPU stands for, in this child.
    step = Step(torch.device("cpu"), [(16, 2), (16, 2)], (8, 2, head_size), key_bits)
    step.run()
    if head_size == 512:
        query, offsets = step.query, step.batch.query_start_loc
        dense.attend(query, query[:, :2], query[:, :2], query, offsets, offsets, 1.0, causal=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "head_size", "key_bits"),
    [
        (90, 64, 4),
        (90, 128, 4),
        (90, 256, 8),
        (90, 512, 4),
        (86, 128, 8),
        (86, 256, 8),
        (86, 512, 8),
        (100, 128, 4),
    ],
)
def test_the_kernels_compile(capability, head_size, key_bits):
    limit = SHARED_MEMORY.get(capability, 99 * 1024)
    kernels = compile_launches(launch_an_extend, capability, head_size, key_bits, limit)
    assert "_extend_kernel" in [kernel.name for kernel in kernels]
    assert max(kernel.shared_bytes for kernel in kernels) <= limit


def test_hoppers_kernel_takes_only_the_layers_on_which_it_is_faster(monkeypatch):
    monkeypatch.setattr(gpu, "runs_on_hopper", lambda: True)
    layers, uncached = product((64, 128, 256, 512), (0, 1024)), choose_for_extends.__wrapped__
    taken = [layer for layer in layers if uncached(*layer, gpu.H100).registers]
    assert taken == [(128, 0), (128, 1024), (256, 0)]


def launch_on_hopper(head_size, key_bits, block_size, soft_cap):
    gpu.runs_on_hopper = lambda: True
    shape = 8, 2, head_size
    Step(torch.device("cpu"), [(16, 2), (16, 2)], shape, key_bits, block_size).run(soft_cap)


RARER = [(128, 8, 48, 2.0), (128, 4, 16, 0.0), (256, 4, 4160, 0.0), (256, 8, 64, 0.0)]


@pytest.mark.parametrize(
    "kind",
    [(128, 4, 64, 0.0), *(pytest.param(kind, marks=pytest.mark.slow) for kind in RARER)],
    ids=str,
)
def test_hoppers_kernel_compiles_soundly(kind):
    programs, _ = occupancy(kind[0])
    check_transposed(compile_launches(launch_on_hopper, 90, *kind), programs)
