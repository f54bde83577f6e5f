"""Rings, convs and the chunked prefill through whole steps, against float64, on poisoned memory."""

import random

import pytest
import torch

from support.gdn import FP32_ROUNDING, NAN, Layer, Shape, commit, error, ints, moves_of
from support.rings import Decoding, layout_for
from vllm_overlay.recoverssm.gdn.ops.prefill import gdn_prefill
from vllm_overlay.recoverssm.ops import reference
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.layout import BatchLayout, fill_layout
from vllm_overlay.recoverssm.ops.tensors import ShortConv


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        (Shape(), 16),
        (Shape(max_query_len=2, dtype=torch.float16), None),
        (Shape(max_query_len=1), 24),
        (Shape(max_query_len=9, beta_scale=2.0), 24),
        (Shape(1, 1, max_query_len=16), 16),
    ],
)
def test_pages_hold_the_state_of_the_last_fold_and_of_each_boundary(device, shape, block_size):
    draw, interval = random.Random(1), 8 if block_size == 24 else 16
    starts, intervals = [13, 16, 6], [interval, interval, 1]
    run = Decoding(shape, device, starts, intervals, block_size, columns=12 if block_size else 1)
    for turn in range(9 if device.type == "cpu" else 10):
        order = draw.sample(range(3), draw.randint(2, 3))
        lengths = [draw.choice([1, shape.max_query_len, shape.max_query_len]) for _ in order]
        accepted = [draw.choice([draw.randint(1, n), n]) for n in lengths]
        run.step(order, lengths, accepted, persistent=turn % 2)
        for i in order:
            length = run.computed[i]
            folded = max(length // intervals[i] * intervals[i], starts[i])
            assert run.folded[i] == folded
            assert error(run.page(i, length), run.states[i][folded]) < FP32_ROUNDING
            for boundary in range(block_size, length, block_size) if block_size else ():
                if boundary >= starts[i]:
                    assert error(run.page(i, boundary), run.states[i][boundary]) < FP32_ROUNDING
    assert run.layer.states[0].isnan().all()


def test_a_full_ring_takes_the_longest_row(device):
    run = Decoding(Shape(1, 1, max_query_len=16), device, [16], [16])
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
    batch = BatchLayout.allocate(1, 4, device)
    offsets, table, rows = ints([0, 4], device), ints([[1]], device), batch.first_rows(1)
    requests = ints([[0, 0, run.size, 16, has_pending, 0, 0] for has_pending in (0, 1)], device)
    seq_lens = ints([0, *counts], device).cumsum(0).int() + 20
    fill_layout(requests[:1], offsets, seq_lens[:1], table, None, run.folded, batch)
    moves, first = {n: moves_of([n], rows) for n in range(1, 5)}, 0
    for count in counts:
        seq_len, row = seq_lens[:1] + first, requests[first > 0 :][:1].clone()
        fill_layout(row, offsets, seq_len, table, None, run.folded, batch)
        layer.verify(tokens[first : first + 4], gate[first : first + 4], rows)
        commit([layer], moves[count], rows, run.folded)
        first += count
    for start in range(0, first, 512):
        state = layer.expected(state, tokens, gate, start, min(start + 512, first))[1][-1]
    print(f"relative error of the state after {first} tokens: {error(layer.states[1], state):.1e}")
    assert error(layer.states[1], state) < 5 * FP32_ROUNDING


@pytest.mark.parametrize("channels_first", [False, True], ids=["SD", "DS"])
@pytest.mark.parametrize("dilation", [1, 3], ids=["GDN", "PLE"])
def test_convs_read_and_leave_the_right_states(device, channels_first, dilation):
    state_len, channels = 3 * dilation, 160
    conv_state = torch.randn(12, state_len + 3, channels).bfloat16().to(device).mT
    conv_state = conv_state.contiguous() if channels_first else conv_state
    # Two verify; then prefills: a first, one shorter than the conv state, a checkpoint, a dummy.
    lengths, computed = [4, 1, 70, 2, 131, 5], [9, 30, 0, 40, 64, 0]
    table = [[1, 0], [2, 0], [3, 0], [4, 0], [0, 5], [0, 0]]
    requests = [[0, 0, 4, 1, 0, 0, 0]] * 2
    requests += [[-1, 0, 0, 0, 0, *checkpoint] for checkpoint in ((0, 0), (0, 0), (64, 6), (0, 0))]
    seq_lens = [n + before for n, before in zip(lengths, computed, strict=True)]
    batch = layout_for(device, lengths, seq_lens, table, requests, block_size=128)
    conv_state[[0, 3, 6]] = NAN
    conv = ShortConv(torch.randn(channels, 4).bfloat16().to(device), conv_state, dilation)
    x = torch.randn(sum(lengths), channels + 16).bfloat16().to(device)[:, :channels]
    out = torch.randn(x.shape).bfloat16().to(device)
    residual = torch.randn_like(out) if dilation > 1 else None
    added = 0 * out.double() if residual is None else out.double() + residual
    before, wanted = conv_state.clone(), conv_state.clone()

    conv_verify(x, conv, batch.first_rows(1, persistent=True), out, residual)
    conv_prefill(x, conv, batch.prefills, out, residual)
    parts = zip(*(tensor.split(lengths) for tensor in (x, out, added)), strict=True)
    for row, (block, (inputs, outputs, extra)) in enumerate(
        zip([1, 2, 3, 4, 5, 0], parts, strict=True)
    ):
        past = before[block, :, :state_len].T if computed[row] else x.new_zeros(state_len, channels)
        every = torch.cat([past, inputs])
        assert error(outputs, reference.short_conv(every.double(), conv) + extra) < 2**-8
        if block:
            kept = every[1:] if row < 2 else every[-state_len:]
            wanted[block, :, : len(kept)] = kept.T
        if row == 4:
            wanted[6, :, :state_len] = every[64 : 64 + state_len].T
    torch.testing.assert_close(conv_state, wanted, atol=0, rtol=0, equal_nan=True)


def l2_normalize(tokens, shape):
    heads = tokens.qkv[:, : 2 * shape.key_heads * shape.key_size].unflatten(1, (-1, shape.key_size))
    heads.copy_(torch.nn.functional.normalize(heads.float(), dim=-1))


@pytest.mark.parametrize(
    "shape",
    [
        Shape(),
        Shape(1, 1, 16, 64, dtype=torch.float16, beta_scale=2.0, sigmoid=True),
        Shape(1, 1, state_dtype=torch.bfloat16),
        pytest.param(Shape(16, 48, 128, 128, sigmoid=True), marks=pytest.mark.gpu),
        pytest.param(Shape(1, 2, 256, 256), marks=pytest.mark.gpu),
    ],
)
def test_prefills_equal_token_by_token_decoding(device, shape):
    # After a verifying row, more prefills and chunks than the grids have programs for.
    lengths, computed = [4, 1, 64, 3, 0, 65, 2, 2, 1, 150], [9, 0, 0, 70, 0, 0, 0, 5, 1, 128]
    blocks = [1, 2, 3, 4, 0, 5, 0, 6, 7, 8]
    table = [[block, 0, 0] for block in blocks[:-1]] + [[0, 0, 8]]
    requests = [[0, 0, 4, 1, 0, 0, 0], *[[-1, *[0] * 6]] * 8, [-1, 0, 0, 0, 0, 128, 9]]
    seq_lens = [n + before for n, before in zip(lengths, computed, strict=True)]
    batch, layer = layout_for(device, lengths, seq_lens, table, requests, 128), Layer(shape, device)
    layer.fill([4, 6, 7, 8])
    before = layer.states.clone()
    tokens, gate = layer.tokens(sum(lengths))
    tokens.qkv[-40:-20] = tokens.qkv[-41].clone()  # Repeated keys make the hardest system.
    l2_normalize(tokens, shape)
    tokens.qkv[:4] = NAN
    out = torch.full_like(gate, NAN).contiguous()
    gdn_prefill(tokens, layer.gates, layer.states, batch.prefills, out, layer.norm(gate))

    # Each product's operands are rounded to 16 bits, as in stock's prefill.
    limit, start = 2 * torch.finfo(shape.dtype).eps, 4
    assert out[:4].isnan().all()
    for length, done, block in zip(lengths[1:], computed[1:], blocks[1:], strict=True):
        if length:
            state = before[block] if done else torch.zeros_like(before[block])
            outputs, states = layer.expected(state, tokens, gate, start, start + length)
            assert error(out[start:][:length], outputs) < limit
            assert not block or error(layer.states[block], states[-1]) < limit
        start += length
    assert error(layer.states[9], states[127]) < limit
    layer.states[2:10] = NAN
    assert layer.pages.isnan().all(), "another block was written"
