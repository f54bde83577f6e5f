"""Mamba2's kernels against token-by-token decoding in float64, on poisoned memory."""

import random
from dataclasses import replace

import pytest
import torch

from support.batches import Batch, Row, verifying, without_rings
from support.gdn import FP32_ROUNDING, NAN, Shape, commit, error
from support.mamba2 import Layer
from support.rings import Decoding
from vllm_overlay.recoverssm.checks import Mamba2Prefill, Mamba2Speculation, Sizes
from vllm_overlay.recoverssm.mamba2.ops.prefill import mamba2_prefill
from vllm_overlay.recoverssm.ops import reference
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.tensors import ShortConv

NEMOTRON = Shape(8, 96, 128, 80)
GRANITE = Shape(1, 64, 128, 64, max_query_len=1, state_dtype=torch.bfloat16)
FALCON = Shape(1, 24, 256, 128, max_query_len=2, state_dtype=torch.bfloat16)
REAL = [pytest.param(shape, marks=pytest.mark.gpu) for shape in (NEMOTRON, GRANITE, FALCON)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_outputs_round_as_exact_ones_do(device):
    layer = Layer(Shape(1, 4, 128, 80), device)
    layer.fill([1])
    (tokens,) = layer.tokens(4)
    out = layer.verify(tokens, without_rings([4], [1], device).rows)
    exact, _ = layer.expected(layer.states[1], tokens, 0, 4)
    assert (out != exact.to(out.dtype)).float().mean() < 0.005


@pytest.mark.parametrize(
    "shape",
    [
        Shape(2, 4, 64, 80),
        Shape(1, 3, 16, 24, max_query_len=1, dtype=torch.float16, state_dtype=torch.float16),
        Shape(1, 1, 32, 80, max_query_len=16),  # In three tiles.
        Shape(1, 1, 256, 8, max_query_len=7, state_dtype=torch.bfloat16),
        *REAL,
    ],
)
def test_verify_and_commit_equal_token_by_token_decoding(device, shape):
    most = shape.max_query_len
    # Full, no drafts, a prefill, partly accepted, and padding.
    lengths, blocks = [most, 1, most + 3, most, 0], [5, 2, 0, 9, 0]
    sampled = [most, 1, 1, max(1, most - 1)]
    batch, layer = without_rings(lengths, blocks, device, most), Layer(shape, device)
    layer.fill(blocks)
    before = layer.pages.clone()
    (tokens,) = layer.tokens(sum(lengths))
    out = layer.verify(tokens, batch.rows)
    torch.testing.assert_close(layer.pages, before, atol=0, rtol=0, equal_nan=True)
    wanted = {}
    for row in (0, 1, 3):
        start, stop = sum(lengths[:row]), sum(lengths[: row + 1])
        outputs, states = layer.expected(layer.states[blocks[row]], tokens, start, stop)
        assert error(out[start:stop], outputs) < torch.finfo(shape.dtype).eps
        wanted[blocks[row]] = states[sampled[row] - 1]

    commit([layer], batch.moves(sampled))
    tolerance = max(FP32_ROUNDING, torch.finfo(shape.state_dtype).eps)
    for block, state in wanted.items():
        assert error(layer.states[block], state) < tolerance
        layer.states[block] = NAN
    assert layer.pages.isnan().all(), "another block was written"


@pytest.mark.parametrize(
    ("shape", "block_size", "steps"),
    [(Shape(1, 2, 16, 24), 16, 9), (Shape(1, 1, 16, 24, max_query_len=1), None, 8)],
)
def test_pages_hold_the_state_of_the_last_fold_and_boundary(device, shape, block_size, steps):
    draw, starts, intervals = random.Random(1), [13, 14, 6], [16, 16, 1]
    run = Decoding(shape, device, starts, intervals, block_size, 4 if block_size else 1, Layer)
    for turn in range(steps):
        order = draw.sample(range(3), draw.randint(2, 3))
        lengths = [draw.choice([1, shape.max_query_len, shape.max_query_len]) for _ in order]
        accepted = [draw.choice([draw.randint(1, n), n]) for n in lengths]
        run.step(order, lengths, accepted, persistent=turn % 2)
        for i in order:
            length = run.computed[i]
            folded = max(length // intervals[i] * intervals[i], starts[i])
            assert error(run.page(i, length), run.states[i][folded]) < FP32_ROUNDING
            for boundary in range(block_size, length, block_size) if block_size else ():
                assert error(run.page(i, boundary), run.states[i][boundary]) < FP32_ROUNDING
    assert min(run.computed[:2]) > 16 and run.layer.states[0].isnan().all()


def test_no_drift_over_eight_thousand_tokens(device):
    on_gpu = device.type == "cuda"
    shape, tokens = (Shape(2, 4, 128, 80), 8000) if on_gpu else (Shape(1, 1, 16, 16), 48)
    run, draw = Decoding(shape, device, [16], [16], kind=Layer), random.Random(0)
    run.layer.weights.A.fill_(-0.002)  # Slow decay, so that old errors stay.
    while left := 16 + tokens - run.computed[0]:
        run.step([0], [4], [min(left, draw.randint(1, 4))])
        run.states[0] = {run.computed[0]: run.states[0][run.computed[0]]}
    assert error(run.page(0, 1), run.states[0][16 + tokens]) < 5 * FP32_ROUNDING


@pytest.mark.parametrize("part", ["x", "B", "C", "dt"])
@pytest.mark.parametrize("wild", [torch.inf, NAN])
def test_a_rejected_draft_that_is_not_finite_leaves_no_trace(device, part, wild):
    def spoil(tokens):
        parts = dict(zip("xBC", tokens.xbc.split([16, 32, 32], dim=1), strict=True), dt=tokens.dt)
        parts[part][2:] = wild

    run = Decoding(Shape(1, 1), device, [12], [16], kind=Layer)
    for _ in range(2):
        run.step([0], [4], [2], spoil=spoil)
    assert error(run.page(0, 16), run.states[0][16]) < FP32_ROUNDING


@pytest.mark.parametrize(
    ("shape", "checkpoint"),
    [
        (Shape(2, 2, 32, 80), 77),
        (Shape(1, 2, 16, 16, dtype=torch.float16), 128),
        (Shape(1, 2, 64, 8, state_dtype=torch.bfloat16), 1),
        (Shape(1, 1, 16, 16), 150),
        *(pytest.param(*each.values, 140, marks=each.marks) for each in REAL),
    ],
)
def test_prefills_equal_token_by_token_decoding(device, shape, checkpoint):
    block_v = 64 if shape == Shape(2, 2, 32, 80) else None  # As Nemotron's on Hopper.
    # After a verifying row, more prefills than the grid has programs for.
    lengths, computed = [4, 1, 64, 3, 0, 65, 2, 2, 150], [9, 0, 0, 70, 0, 0, 0, 5, 128]
    blocks = [1, 2, 3, 4, 0, 5, 0, 6, 7]
    table = [[block, 0, 0] for block in blocks[:-1]] + [[0, 9, 7]]
    requests = [verifying(0), *[Row()] * 7, Row(checkpoint=checkpoint, checkpoint_block=8)]
    seq_lens = [n + before for n, before in zip(lengths, computed, strict=True)]
    batch, layer = Batch(device, lengths, seq_lens, table, requests, 128), Layer(shape, device)
    layer.fill([4, 6, 7])
    before = layer.states.clone()
    (tokens,) = layer.tokens(sum(lengths) + 3)
    tokens.dt[-60], tokens.dt[-50:-40] = 200, -30  # One token wipes the state; some leave it alone.
    for spare in (tokens[:4], tokens[-3:]):
        spare.xbc[:] = spare.dt[:] = NAN
    out = layer.outputs(tokens)
    mamba2_prefill(tokens, layer.weights, layer.states, batch.prefills, out, block_v=block_v)

    # Each product's operands are rounded to 16 bits, as in stock's prefill.
    limit, start = torch.finfo(shape.dtype).eps, 4
    assert out[:4].isnan().all() and out[-3:].isnan().all()
    for length, done, block in zip(lengths[1:], computed[1:], blocks[1:], strict=True):
        if length:
            state = before[block] if done else torch.zeros_like(before[block])
            outputs, states = layer.expected(state, tokens, start, start + length)
            assert max(map(error, out[start:][:length].split(8), outputs.split(8))) < limit
            assert not block or error(layer.states[block], states[-1]) < limit
        start += length
    assert error(layer.states[8], states[checkpoint - 1]) < limit
    if checkpoint > 128:  # Then a block boundary lies before it.
        assert error(layer.states[9], states[127]) < limit
    layer.states[2 : 9 + (checkpoint > 128)] = NAN
    assert layer.pages.isnan().all(), "another block was written"


def test_offsets_beyond_int32(device):
    # Untouched pages cost no memory on the CPU.
    layer, block = Layer(Shape(state_dtype=torch.float16), device), 2**11
    pages = torch.empty(block + 1, 2**20, dtype=torch.float16, device=device)
    layer.states = pages[:, :1024].unflatten(1, layer.states.shape[1:])
    layer.fill([block])
    (tokens,) = layer.tokens(8)
    outputs, _ = layer.expected(layer.states[block], tokens, 0, 8)
    prefills = Batch(device, [5], [9], [[block]]).prefills
    mamba2_prefill(tokens, layer.weights, layer.states, prefills, layer.outputs(tokens))
    assert (
        error(layer.verify(tokens[5:], without_rings([3], [block], device).rows), outputs[5:])
        < 2**-7
    )


@pytest.mark.parametrize(("taps", "silu"), [(4, True), (3, False)], ids=["Mamba2", "LFM2"])
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_conv_with_a_bias_and_a_checkpoint_at_any_token(device, taps, silu, drafts):
    state_len, channels, lengths = taps - 1, 150, [1 + drafts, 70]
    weight, bias, x, conv_state = (
        torch.randn(shape).bfloat16().to(device)
        for shape in (
            (channels, taps), (channels,), (sum(lengths), channels),
            (4, state_len + drafts, channels),
        )
    )  # fmt: skip
    conv = ShortConv(weight, conv_state.mT, bias=bias, silu=silu)
    conv_state[[0, 3]] = NAN
    inputs = [torch.cat([conv_state[1 + i, :state_len], p]) for i, p in enumerate(x.split(lengths))]
    requests = [verifying(0, 1 + drafts), Row(checkpoint=1, checkpoint_block=3)]
    batch = Batch(device, lengths, [20, 90], [[1], [2]], requests)
    out = torch.full_like(x, NAN)
    conv_verify(x, conv, batch.layout.first_rows(2), out)
    conv_prefill(x, conv, batch.prefills, out)
    for outputs, every in zip(out.split(lengths), inputs, strict=True):
        assert error(outputs, reference.short_conv(every.double(), conv)) < 2**-8
    assert torch.equal(conv_state[1], inputs[0][1:])
    assert torch.equal(conv_state[2, :state_len], inputs[1][-state_len:])
    assert torch.equal(conv_state[3, :state_len], inputs[1][1 : 1 + state_len])


SMALL = Sizes(2, 3, key_heads=1, value_heads=2, head_size=24, group=1, state_size=16)


def test_the_self_checks_pass(device):
    trials = [Mamba2Speculation(replace(SMALL, drafts=drafts), device) for drafts in (0, 3)]
    gaps = [gap for trial in [*trials, Mamba2Prefill(70, SMALL, device)] for gap in trial.compare()]
    assert len(gaps) == 9 and [gap for gap in gaps if gap.error > gap.limit] == []


def test_the_timed_baseline_is_upstreams_ring_on_the_same_inputs(device, monkeypatch):
    work = Mamba2Speculation(SMALL, device)
    layer, none = work.layers[0], torch.zeros(3, dtype=torch.int32, device=device)
    monkeypatch.setattr(work, "_upstreams_trackers", lambda: (none, none))
    outputs, _ = layer.decode(layer.states[work.slots[0, 0]].double(), slice(4))
    work._upstreams_ring()()
    assert error(layer.out[:4], outputs) < 2**-7
