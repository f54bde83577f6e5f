"""Rings, convs and the chunked prefill through whole steps, against float64, on poisoned memory."""

import random
from dataclasses import replace

import pytest
import torch

from support.gdn import FP32_ROUNDING, NAN, Layer, Shape, commit, error, ints, planned
from vllm_overlay.recoverssm.ops import batch, reference, rings
from vllm_overlay.recoverssm.ops.batch import BatchPlan, plan_batch
from vllm_overlay.recoverssm.ops.conv import conv_prefills, conv_rows
from vllm_overlay.recoverssm.ops.plan import Paging
from vllm_overlay.recoverssm.ops.prefill import gdn_prefill
from vllm_overlay.recoverssm.ops.tensors import GatedNorm, ShortConv, Tokens
from vllm_overlay.recoverssm.ops.verify import gdn_verify


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plan_for(device, lengths, seq_lens, table, requests=(), block_size=None, folded=None):
    """Rows beyond `requests` are prefills with no checkpoint."""
    rest = [[-1] + [0] * (batch.COLUMNS - 1)] * (len(lengths) - len(requests))
    plan = BatchPlan.allocate(len(lengths) + 1, sum(lengths), device)
    offsets = ints([0, *lengths], device).cumsum(0).int()
    folded = ints([-99], device) if folded is None else folded
    inputs = (
        ints([*requests, *rest], device),
        offsets,
        ints(seq_lens, device),
        ints(table, device),
    )
    plan_batch(*inputs, block_size, folded, plan)
    return plan


class Decoding:
    """Requests with rings of these intervals, whose blocks vLLM would move as `step` does."""

    def __init__(self, shape, device, starts, intervals, block_size=None, columns=1):
        self.size, count = rings.INTERVAL - 1 + shape.window, len(starts)
        slots = -(-count * self.size // shape.window)
        self.layer = Layer(shape, device, blocks=1 + count * columns, rows=slots)
        for record in vars(self.layer.records).values():
            record.fill_(NAN)
        self.device, self.block_size, self.intervals = device, block_size, intervals
        self.table = torch.arange(1, 1 + count * columns).view(count, columns).tolist()
        self.computed, self.waits = list(starts), [0] * count
        self.folded = ints([-99] * count, device)
        self.layer.fill(self.block(i, start) for i, start in enumerate(starts))
        # By request and length.
        self.states = [{n: self.page(i, n).double()} for i, n in enumerate(starts)]

    def block(self, request, length):
        return self.table[request][(length - 1) // self.block_size if self.block_size else 0]

    def page(self, request, length):
        return self.layer.states[self.block(request, length)]

    def step(self, order, lengths, accepted, counted=False, spoil=None):
        layer, seq_lens = (
            self.layer,
            [self.computed[i] + n for i, n in zip(order, lengths, strict=True)],
        )
        for i, seq_len in zip(order, seq_lens, strict=True):
            self.page(i, seq_len).copy_(self.page(i, self.computed[i]).clone())
        requests = [
            [i, i * self.size, self.size, self.intervals[i], self.waits[i], 0, 0] for i in order
        ]
        table = [self.table[i] for i in order]
        plan = plan_for(
            self.device, lengths, seq_lens, table, requests, self.block_size, self.folded
        )
        tokens, gate = layer.tokens(sum(lengths))
        if spoil:
            spoil(tokens)
        out, rows = torch.full_like(gate, NAN).contiguous(), plan.first_rows(len(order))
        grid = plan.first_rows(2, counted=True) if counted else rows
        gdn_verify(tokens, layer.gates, layer.states, grid, layer.records, out)
        inputs = ints(table, self.device), ints(seq_lens, self.device), self.block_size
        moves = planned(accepted, rows, self.block_size and Paging(*inputs))
        commit([layer], moves, rows.rings, self.folded)

        first = 0
        for i, length, kept in zip(order, lengths, accepted, strict=True):
            before = self.computed[i]
            outputs, states = layer.expected(self.states[i][before], tokens, first, first + kept)
            assert error(out[first : first + kept], outputs) < torch.finfo(out.dtype).eps
            self.states[i] |= {before + 1 + n: state for n, state in enumerate(states)}
            self.computed[i], self.waits[i], first = before + kept, 1, first + length


@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        (Shape(), 16),
        (Shape(window=2, dtype=torch.float16), None),
        (Shape(window=9, beta_scale=2.0), 24),
        (Shape(1, 1, window=16), 16),
    ],
)
def test_pages_hold_the_state_of_the_last_fold_and_of_each_boundary(device, shape, block_size):
    draw, interval = random.Random(1), 8 if block_size == 24 else 16
    starts, intervals = [13, 16, 6], [interval, interval, 1]
    run = Decoding(shape, device, starts, intervals, block_size, columns=12 if block_size else 1)
    for turn in range(9 if device.type == "cpu" else 10):
        order = draw.sample(range(3), draw.randint(2, 3))
        lengths = [draw.choice([1, shape.window, shape.window]) for _ in order]
        accepted = [draw.choice([draw.randint(1, n), n]) for n in lengths]
        run.step(order, lengths, accepted, counted=turn % 2)
        for i in order:
            length = run.computed[i]
            folded = max(length // intervals[i] * intervals[i], starts[i])
            assert run.folded[i] == folded
            assert error(run.page(i, length), run.states[i][folded]) < FP32_ROUNDING
            for boundary in range(block_size, length, block_size) if block_size else ():
                if boundary >= starts[i]:
                    assert error(run.page(i, boundary), run.states[i][boundary]) < FP32_ROUNDING
    assert run.layer.states[0].isnan().all()


def test_a_full_ring_takes_a_whole_window(device):
    run = Decoding(Shape(1, 1, window=16), device, [16], [16])
    for accepted in (15, 16, 16, 1):  # 15 wait beside 16 new ones, twice.
        run.step([0], [16], [accepted])
    assert error(run.page(0, 64), run.states[0][64]) < FP32_ROUNDING


@pytest.mark.parametrize("part", ["query", "key", "value", "a", "b"])
@pytest.mark.parametrize("wild", [torch.inf, NAN])
def test_a_rejected_draft_that_is_not_finite_leaves_no_trace(device, part, wild):
    def spoil(tokens):
        parts = {"query": tokens.qkv[:, :32], "key": tokens.qkv[:, 32:64], "a": tokens.a}
        (parts | {"value": tokens.qkv[:, 64:], "b": tokens.b})[part][2:] = wild

    run = Decoding(Shape(1, 1), device, [12], [16])
    for _ in range(2):
        run.step([0], [4], [2], spoil=spoil)
    assert error(run.page(0, 16), run.states[0][16]) < FP32_ROUNDING


def test_no_drift_over_thirty_thousand_steps(device):
    # A step takes the interpreter 0.2 s, and the GPU's reference is stepped in bulk.
    on_gpu = device.type == "cuda"
    shape, steps = (Shape(2, 4, 128, 128), 30_000) if on_gpu else (Shape(1, 1, 16, 16), 24)
    run, draw = Decoding(shape, device, [16], [16]), random.Random(0)
    layer, state = run.layer, run.states[0][16]
    layer.gates.a_log.fill_(-6)  # Slow decay, so that old errors stay.
    counts = [draw.randint(1, 4) for _ in range(steps)]
    counts += [1] * (-sum(counts) % 16)
    tokens, gate = layer.tokens(sum(counts) + 4)
    out, plan = torch.empty_like(gate[:4]).contiguous(), BatchPlan.allocate(1, 4, device)
    offsets, table, rows = ints([0, 4], device), ints([[1]], device), plan.first_rows(1)
    requests = ints([[0, 0, run.size, 16, waits, 0] for waits in (0, 1)], device)
    seq_lens = ints([0, *counts], device).cumsum(0).int() + 20
    plan_batch(requests[:1], offsets, seq_lens[:1], table, None, run.folded, plan)
    moves, first = {n: planned([n], rows) for n in range(1, 5)}, 0
    for count in counts:
        seq_len, row = seq_lens[:1] + first, requests[first > 0 :][:1].clone()
        plan_batch(row, offsets, seq_len, table, None, run.folded, plan)
        window = Tokens(*(tensor[first : first + 4] for tensor in vars(tokens).values()))
        gdn_verify(window, layer.gates, layer.states, rows, layer.records, out)
        commit([layer], moves[count], rows.rings, run.folded)
        first += count
    for start in range(0, first, 512):
        state = layer.expected(state, tokens, start, min(start + 512, first))[1][-1]
    print(f"relative error of the state after {first} tokens: {error(layer.states[1], state):.1e}")
    assert error(layer.states[1], state) < 5 * FP32_ROUNDING


@pytest.mark.parametrize("channels_first", [False, True], ids=["SD", "DS"])
@pytest.mark.parametrize("dilation", [1, 3], ids=["GDN", "PLE"])
def test_convs_read_and_leave_the_right_windows(device, channels_first, dilation):
    history, channels = 3 * dilation, 160
    windows = torch.randn(12, history + 3, channels).bfloat16().to(device).mT
    windows = windows.contiguous() if channels_first else windows
    # Two verify; then prefills: a first, one shorter than the window, a checkpoint, a dummy.
    lengths, computed = [4, 1, 70, 2, 131, 5], [9, 30, 0, 40, 64, 0]
    table = [[1, 0], [2, 0], [3, 0], [4, 0], [0, 5], [0, 0]]
    requests = [[0, 0, 4, 1, 0, 0, 0]] * 2
    requests += [[-1, 0, 0, 0, 0, *checkpoint] for checkpoint in ((0, 0), (0, 0), (64, 6), (0, 0))]
    seq_lens = [n + before for n, before in zip(lengths, computed, strict=True)]
    plan = plan_for(device, lengths, seq_lens, table, requests, block_size=128)
    windows[[0, 3, 6]] = NAN
    conv = ShortConv(torch.randn(channels, 4).bfloat16().to(device), windows, dilation)
    x = torch.randn(sum(lengths), channels + 16).bfloat16().to(device)[:, :channels]
    out = torch.randn(x.shape).bfloat16().to(device)
    residual = torch.randn_like(out) if dilation > 1 else None
    added = 0 * out.double() if residual is None else out.double() + residual
    before, wanted = windows.clone(), windows.clone()

    conv_rows(x, conv, plan.first_rows(1, counted=True), out, residual)
    conv_prefills(x, conv, plan.prefills, out, residual)
    parts = zip(*(tensor.split(lengths) for tensor in (x, out, added)), strict=True)
    for row, (block, (inputs, outputs, extra)) in enumerate(
        zip([1, 2, 3, 4, 5, 0], parts, strict=True)
    ):
        past = before[block, :, :history].T if computed[row] else x.new_zeros(history, channels)
        every = torch.cat([past, inputs])
        assert error(outputs, reference.short_conv(every.double(), conv) + extra) < 2**-8
        if block:
            kept = every[1:] if row < 2 else every[-history:]
            wanted[block, :, : len(kept)] = kept.T
        if row == 4:
            wanted[6, :, :history] = every[64 : 64 + history].T
    torch.testing.assert_close(windows, wanted, atol=0, rtol=0, equal_nan=True)


def unit_length(tokens, shape):
    heads = tokens.qkv[:, : 2 * shape.key_heads * shape.key_size].unflatten(1, (-1, shape.key_size))
    heads.copy_(torch.nn.functional.normalize(heads.float(), dim=-1))


@pytest.mark.parametrize(
    ("shape", "activation"),
    [
        (Shape(), "silu"),
        (Shape(1, 1, 16, 64, dtype=torch.float16, beta_scale=2.0), "sigmoid"),
        (Shape(1, 1, state_dtype=torch.bfloat16), "silu"),
        pytest.param(Shape(16, 48, 128, 128), "sigmoid", marks=pytest.mark.gpu),
        pytest.param(Shape(1, 2, 256, 256), "silu", marks=pytest.mark.gpu),
    ],
)
def test_prefills_equal_token_by_token_decoding(device, shape, activation):
    # After a verifying row, more prefills and chunks than the grids have programs for.
    lengths, computed = [4, 1, 64, 3, 0, 65, 2, 2, 1, 150], [9, 0, 0, 70, 0, 0, 0, 5, 1, 128]
    blocks = [1, 2, 3, 4, 0, 5, 0, 6, 7, 8]
    table = [[block, 0, 0] for block in blocks[:-1]] + [[0, 0, 8]]
    requests = [[0, 0, 4, 1, 0, 0, 0], *[[-1, *[0] * 6]] * 8, [-1, 0, 0, 0, 0, 128, 9]]
    seq_lens = [n + before for n, before in zip(lengths, computed, strict=True)]
    plan, layer = plan_for(device, lengths, seq_lens, table, requests, 128), Layer(shape, device)
    layer.fill([4, 6, 7, 8])
    before = layer.states.clone()
    tokens, gate = layer.tokens(sum(lengths))
    tokens.qkv[-40:-20] = tokens.qkv[-41].clone()  # Repeated keys make the hardest system.
    unit_length(tokens, shape)
    tokens.qkv[:4] = NAN
    weight = torch.randn(shape.value_size).to(device, shape.dtype)
    norm = GatedNorm(gate, weight, 1e-6, activation == "sigmoid")
    out = torch.full_like(gate, NAN).contiguous()
    gdn_prefill(tokens, layer.gates, layer.states, plan.prefills, out, norm)

    # Each product's operands are rounded to 16 bits, as in stock's prefill.
    limit, start = 2 * torch.finfo(shape.dtype).eps, 4
    assert out[:4].isnan().all()
    for length, done, block in zip(lengths[1:], computed[1:], blocks[1:], strict=True):
        if length:
            state = before[block] if done else torch.zeros_like(before[block])
            outputs, states = layer.expected(state, tokens, start, start + length)
            outputs = reference.gated_norm(outputs, replace(norm, gate=gate[start:][:length]))
            assert error(out[start:][:length], outputs) < limit
            assert not block or error(layer.states[block], states[-1]) < limit
        start += length
    assert error(layer.states[9], states[127]) < limit
    layer.states[2:10] = NAN
    assert layer.pages.isnan().all(), "another block was written"
