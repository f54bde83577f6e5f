"""Rings, convs and the chunked prefill through whole steps, against float64, on poisoned memory."""

import random

import pytest
import torch

from support.batches import Batch, Row, verifying
from support.gdn import FP32_ROUNDING, NAN, Layer, Shape, commit, commit_convs, error, ints
from support.rings import Decoding
from vllm_overlay.recoverssm.ending import Ending
from vllm_overlay.recoverssm.gdn.ops.prefill import gdn_prefill
from vllm_overlay.recoverssm.ops import reference
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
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
    rows = [verifying(0, run.size, 16, has_pending) for has_pending in (0, 1)]
    batch = Batch(device, [4], [20], [[1]], rows[:1], folded=run.folded)
    later, seq_len, first = ints(rows[1:], device), ints([20], device), 0
    sampled = {count: ints([count], device) for count in range(1, 5)}
    for count in counts:
        layer.verify(tokens[first : first + 4], gate[first : first + 4], batch.rows)
        commit([layer], batch.moves(sampled[count]))
        first += count
        batch.fill(later, seq_len + first)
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
    table = [[1, 0], [2, 0], [3, 0], [4, 0], [7, 5], [0, 0]]
    requests = [verifying(0)] * 2
    requests += [Row(), Row(), Row(checkpoint=66, checkpoint_block=6)]
    seq_lens = [n + before for n, before in zip(lengths, computed, strict=True)]
    batch = Batch(device, lengths, seq_lens, table, requests, block_size=128)
    conv_state[[0, 3, 6]] = NAN
    conv = ShortConv(torch.randn(channels, 4).bfloat16().to(device), conv_state, dilation)
    x = torch.randn(sum(lengths), channels + 16).bfloat16().to(device)[:, :channels]
    out = torch.randn(x.shape).bfloat16().to(device)
    residual = torch.randn_like(out) if dilation > 1 else None
    added = 0 * out.double() if residual is None else out.double() + residual
    before, wanted = conv_state.clone(), conv_state.clone()

    conv_verify(x, conv, batch.layout.first_rows(1, persistent=True), out, residual)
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
            for target, offset in ((7, 64), (6, 66)):  # A block boundary, and the checkpoint.
                wanted[target, :, :state_len] = every[offset : offset + state_len].T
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
    lengths, computed = [4, 1, 64, 3, 0, 65, 2, 2, 1, 150], [9, 0, 0, 70, 0, 0, 0, 5, 1, 190]
    blocks = [1, 2, 3, 4, 0, 5, 0, 6, 7, 8]
    table = [[block, 0, 0] for block in blocks[:-1]] + [[0, 10, 8]]
    requests = [verifying(0), *[Row()] * 8, Row(checkpoint=80, checkpoint_block=9)]
    seq_lens = [n + before for n, before in zip(lengths, computed, strict=True)]
    batch, layer = Batch(device, lengths, seq_lens, table, requests, 128), Layer(shape, device)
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
    assert max(error(layer.states[9], states[79]), error(layer.states[10], states[65])) < limit
    layer.states[2:11] = NAN
    assert layer.pages.isnan().all(), "another block was written"


STOP, OTHER = 7, 3


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("by_token", [True, False], ids=["stop token", "length"])
@pytest.mark.parametrize("length", [15, 17, 18, 20, 32, 33, 35, 49])
def test_a_request_that_ends_leaves_both_states_of_its_last_fold(device, drafts, by_token, length):
    """Blocks of 32, and a prompt of 12. Steps and accepted drafts go on past the end."""
    if device.type == "cpu" and not drafts and length > 20:
        pytest.skip("a step takes the interpreter 0.2 s")
    width, computed = 1 + drafts, 12
    ending = Ending(computed, 99 if by_token else length, 32, (1, STOP))
    endings, folded = ints([[1, *ending.columns()]], device), ints([0], device)
    layer = Layer(Shape(1, 1, 16, 16, width), device)
    layer.fill([1])
    conv_states, saved = (
        torch.full((n, m, 48), NAN).to(device) for n, m in ((4, 2 + width), (2, 3))
    )
    conv = ShortConv(torch.ones(48, 4, device=device), conv_states.mT)
    tokens, gate = layer.tokens(64)
    inputs = torch.randn(64, 48).to(device)
    conv_states[1, :3] = inputs[computed - 3 : computed]
    _, states = layer.expected(layer.states[1], tokens, gate, computed, 64)

    while computed < length - 1 + width:
        part = slice(computed, computed + width)
        for pages in (layer.states, conv_states):  # vLLM's copy before the forward pass.
            pages[1 + (part.stop - 1) // 32] = pages[1 + (computed - 1) // 32].clone()
        row = verifying(0, 15 + width, 16, int(computed > 12))
        batch = Batch(device, [width], [part.stop], [[1, 2]], [row], 32, folded)
        conv_verify(inputs[part], conv, batch.rows, torch.empty_like(inputs[part]))
        layer.verify(tokens[part], gate[part], batch.rows)
        sampled = [STOP if computed + 2 + n == length and by_token else OTHER for n in range(width)]
        moves = batch.moves([width], torch.tensor([sampled], device=device), endings)
        commit_convs([conv.conv_state], moves, saved=[saved])
        commit([layer], moves)
        computed += width

    kept = ending.state_length(length, STOP if by_token else OTHER, 16)
    assert kept == {15: None, 32: None}.get(length, (length - 1) // 16 * 16)
    assert (folded.item() == -1) == (kept is not None)
    if kept:
        block = 1 + (kept - 1) // 32
        assert error(layer.states[block], states[kept - 13]) < FP32_ROUNDING
        assert torch.equal(conv_states[block, :3], inputs[kept - 3 : kept])


def test_late_samples_commit_each_row_once(device):
    """As on a pipeline's earlier ranks: one token, placeholders in a prompt, and real drafts."""
    rows = [verifying(0), verifying(1)._replace(in_prompt=1), verifying(2)]
    batch = Batch(device, [1, 4, 4], [9, 12, 12], [[1], [2], [3]], rows)
    assert batch.moves([1] * 3, known=True)[:, 1].tolist() == [1, 2, 0]
    assert batch.folded[:3].tolist() == [9, 9, 99]
    batch.fill(ints([Row()] * 3, device), ints([1, 4, 4], device))  # A dummy batch in between.
    assert batch.moves([1, 1, 3], known=False)[:, 1].tolist() == [0, 0, 3]
    assert batch.folded[:3].tolist() == [9, 9, 11]
