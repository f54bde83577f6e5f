"""The MLA kernels against their reference, with NaN in all unused memory."""

import random

import pytest
import torch

from support.aot import CAPABILITIES, SHARED_MEMORY, compile_launches
from support.paged import Ragged, nan_when_empty, seeds
from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.split_kv import ScheduleCounts
from vllm_overlay.common.trials.trial import Gap
from vllm_overlay.fish_kvcache.mla.ops import decode, merge, reference
from vllm_overlay.fish_kvcache.mla.ops.schedule import Planner
from vllm_overlay.fish_kvcache.mla.ops.work_items import WorkItem

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
SCALE, PADDING = 0.1, 3
# Hopper sums FP8 products in about 14 bits, which doubles the error of 16-bit ones.
LIMITS = {BF16: 6e-3, FP16: 1e-3, FP8: 1.2e-2}


class Case:
    """A batch whose last tokens are padding."""

    def __init__(self, batch, heads, dtype=BF16, latent=512, programs=None, max_query_len=4):
        self.batch, self.heads, self.dtype, self.latent = batch, heads, dtype, latent
        self.device = device = batch.table.device
        self.programs = programs or gpu.gpu_limits(device).sms
        self.counts = ScheduleCounts.allocate(device)
        self.planner = Planner(
            heads, self.programs, 32, 1024, max_query_len, batch.block_size, self.counts, device
        )
        self.query = torch.randn(batch.offsets[-1] + PADDING, heads, latent + 64, device=device)
        self.query[-PADDING:] = torch.nan
        self.query = self.query.to(dtype)
        # Pages are padded, as beside a hybrid's larger ones.
        size = (batch.blocks, batch.block_size + 1, latent + 64)
        cache = torch.full(size, torch.nan, device=device)
        for row, length in enumerate(batch.lengths):
            cache[batch.places(row)] = torch.randn(length, latent + 64, device=device)
        self.cache = cache.to(dtype)[:, :-1]
        self.factors = (0.75, 1.25) if dtype == FP8 else (1.0, 1.0)
        self.scales = tuple(torch.tensor([factor], device=device) for factor in self.factors)

    def plan(self):
        batch = self.batch
        return self.planner.plan(
            batch.query_start_loc, batch.seq_lens, batch.table, len(self.query)
        )

    def run(self, **options):
        with nan_when_empty():
            return decode.attend(
                *self.query.split(self.latent, dim=-1), self.cache, self.batch.table, self.plan(),
                SCALE, FP16 if self.dtype == FP16 else BF16,
                self.scales if self.dtype == FP8 else None, **options,
            )  # fmt: skip

    def check(self, out=None):
        out, batch = self.run() if out is None else out, self.batch
        query, cache = self.query.float() * self.factors[0], self.cache.float() * self.factors[1]
        for row, (length, queries) in enumerate(zip(batch.lengths, batch.queries, strict=True)):
            tokens = batch.tokens(row)
            if length and queries:
                wanted = reference.attend(
                    query[tokens], cache[batch.places(row)], self.latent, SCALE
                )
                assert Gap.between("", out[tokens], wanted, 0).error < LIMITS[self.dtype], row
            else:
                assert (out[tokens] == 0).all()
        assert (out[batch.offsets[-1] :] == 0).all()

    def items(self):
        """Each program's work items."""
        table, lists = self.plan().schedule.items.tolist(), []
        for program in range(self.programs):
            lists.append([])
            item = WorkItem(*table[program])
            while item.tiles:
                lists[-1].append(item)
                item = WorkItem(*table[item.next])
        return lists


def skip_without(dtype):
    if dtype == FP8 and 0 < gpu.capability() < 89:
        pytest.skip("this GPU has no FP8")


@pytest.mark.parametrize(
    ("dtype", "heads", "latent", "block_size", "programs"),
    [(BF16, 16, 512, 64, 7), (FP8, 20, 512, 128, 5), (FP16, 5, 256, 192, 1)],
)
def test_odd_sizes_without_sharing(device, dtype, heads, latent, block_size, programs):
    skip_without(dtype)
    batch = Ragged([1, 63, 64, 0, 65, 300, 130, 0], [1, 1, 2, 0, 4, 1, 9, 1], block_size, device)
    Case(batch, heads, dtype, latent, programs).check()


def random_sharing(seed, device):
    """Trees of prefixes, with a prefill and an empty row among them."""
    draw, large = random.Random(seed), device.type == "cuda"
    torch.manual_seed(seed)
    count = draw.randint(2, 30) if large else 5
    lengths = [draw.randint(270, draw.choice([450, 5000]) if large else 450) for _ in range(count)]
    queries = [draw.choice([1, 1, 2, 4]) for _ in lengths]
    place, prefill = draw.randrange(count), draw.randint(5, 200 if large else 6)
    lengths[place:place], queries[place:place] = [prefill + draw.choice([0, 260]), 0], [prefill, 0]
    batch = Ragged(lengths, queries, draw.choice([64, 64, 128]) if large else 64, device)
    for row in range(1, len(lengths)):
        batch.share(row, draw.randrange(row), draw.choice([4, 5, 30, 99, 99]))
    return batch


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_random_sharing(device, dtype):
    skip_without(dtype)
    shared = 0
    for seed in seeds(40, device):
        heads, programs = [(8, 6), (16, None), (20, 6), (16, 6), (128, None)][seed % 5]
        case = Case(random_sharing(seed, device), heads, dtype, 512, programs)
        case.check()
        shared += int(case.counts.shared_tokens)
    assert shared > 0


def one_group(rows, shared, own, device, queries=1):
    batch = Ragged([shared + own] * rows, [queries] * rows, 64, device)
    for row in range(1, rows):
        batch.share(row, 0, shared // 64)
    return batch


def test_a_split_may_lie_after_a_rows_token(device):
    Case(Ragged([70], [70], 64, device), 1, latent=256, programs=16).check()


def test_a_prefix_is_read_once_for_each_q_tile(device):
    case = Case(one_group(8, 1024, 64, device), 16, latent=256, programs=5)
    read = sum(item.tiles for items in case.items() for item in items) * 64
    assert read == 2 * 1024 + 8 * 64
    assert int(case.counts.shared_tokens) == 7 * 1024
    assert (int(case.counts.split_batches), int(case.counts.unsplit_batches)) == (1, 0)


def test_without_prefix_caching_nothing_is_shared(device):
    case = Case(one_group(2, 256, 1, device), 2, latent=256, programs=1, max_query_len=0)
    case.check()
    assert (int(case.counts.shared_tokens), int(case.counts.unsplit_batches)) == (0, 1)


def test_programs_get_equal_work_and_read_a_prefix_in_step(device):
    case = Case(one_group(16, 8192, 1, device), 16, latent=256, programs=33)
    lists = case.items()
    chunk = int(case.plan().schedule.chunk)
    assert max(sum(item.tiles for item in items) for items in lists) <= chunk
    whole = [items[0] for items in lists if items and items[0].tiles == chunk]
    assert len(whole) > 16
    assert {(item.first_tile + item.rotation) % chunk for item in whole} == {0}


@pytest.mark.gpu
def test_one_graph_serves_every_length_and_grouping(device):
    case = Case(one_group(24, 4096, 900, device, queries=2), 16)
    case.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = case.run()
    for seed in range(8):
        draw = random.Random(seed)
        case.batch.lengths = [draw.choice([0, 2, 700, 4096, 4996]) for _ in range(24)]
        case.batch.seq_lens.copy_(torch.tensor(case.batch.lengths))
        graph.replay()
        case.check(out)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_every_run_gives_the_same_bits(device, dtype):
    """A race between the warp groups would not."""
    skip_without(dtype)
    case = Case(one_group(32, 8192, 333, device, queries=3), 16, dtype)
    case.check(first := case.run())
    assert all(torch.equal(case.run(), first) for _ in range(100))


def launch_each_kind(capability):
    for dtype in (BF16, FP8) if capability >= 90 else (BF16,):
        Case(Ragged([8, 8], [1, 1], 64, "cpu"), 16, dtype).run(warm_up=True)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_compiles_within_the_gpus_limits(capability):
    kernels = compile_launches(launch_each_kind, capability, capability)
    assert [kernel.name for kernel in kernels].count("_merge_kernel") == len(merge.SHAPES)
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY[capability], kernel.name
        # Hopper's keeps a few addresses there. Queries or outputs would take hundreds of bytes.
        assert kernel.stack_bytes <= 96, kernel.name
    assert any("setmaxnreg" in kernel.ptx for kernel in kernels) == (capability == 90)
