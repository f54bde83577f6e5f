"""Verify and commit against token-by-token decoding in float64, on poisoned memory."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import Batch, verifying, without_rings
from support.gdn import FP32_ROUNDING, NAN, Layer, Shape, commit, commit_convs, error
from vllm_overlay.recoverssm.checks import Sizes, Speculation
from vllm_overlay.recoverssm.ops.stack import Stack


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("length", [1, 4])
def test_outputs_round_as_exact_ones_do(device, length):
    # An error well below one bf16 step still flips roundings, and moves logprobs away from stock's.
    layer = Layer(Shape(1, 16 // length, 128, 128, length), device)
    layer.fill([1])
    tokens, gate = layer.tokens(length)
    out = layer.verify(tokens, gate, without_rings([length], [1], device, length).rows)
    exact, _ = layer.expected(layer.states[1], tokens, gate, 0, length)
    assert (out != exact.to(out.dtype)).float().mean() < 0.005


@pytest.mark.parametrize(
    "shape",
    [
        Shape(2, 6, 128, 128, sigmoid=True),
        Shape(max_query_len=2, dtype=torch.float16),
        Shape(2, 2, 16, 32, max_query_len=7, beta_scale=2.0),
        Shape(max_query_len=16),
        Shape(2, 4, 128, 128, max_query_len=1, sigmoid=True),
        Shape(1, 1, 16, 32, max_query_len=1, state_dtype=torch.bfloat16, beta_scale=2.0),
        Shape(1, 1, 256, 256, max_query_len=9),
        Shape(state_dtype=torch.bfloat16),
        Shape(state_dtype=torch.float16, sigmoid=True),
    ],
)
def test_verify_and_commit_equal_token_by_token_decoding(device, shape):
    max_query_len = shape.max_query_len
    # Full, no drafts, a prefill, partly accepted, and padding.
    lengths, blocks = [max_query_len, 1, max_query_len + 3, max_query_len, 0], [5, 2, 0, 9, 0]
    sampled = [max_query_len, 1, 1, max(1, max_query_len - 1)]
    batch = without_rings(lengths, blocks, device, max_query_len)
    layers = [Layer(shape, device) for _ in range(2)]
    wanted = []
    for layer in layers:
        layer.fill(blocks)
        before = layer.pages.clone()
        tokens, gate = layer.tokens(sum(lengths))
        out = layer.verify(tokens, gate, batch.rows)
        torch.testing.assert_close(layer.pages, before, atol=0, rtol=0, equal_nan=True)
        for row in (0, 1, 3):
            start, stop = sum(lengths[:row]), sum(lengths[: row + 1])
            outputs, states = layer.expected(layer.states[blocks[row]], tokens, gate, start, stop)
            assert error(out[start:stop], outputs) < torch.finfo(shape.dtype).eps
            wanted.append((layer, blocks[row], states[sampled[row] - 1]))

    commit(layers, batch.moves(sampled))
    tolerance = max(FP32_ROUNDING, torch.finfo(shape.state_dtype).eps)
    for layer, block, state in wanted:
        assert error(layer.states[block], state) < tolerance
        layer.states[block] = NAN
    assert all(layer.pages.isnan().all() for layer in layers), "another block was written"


def test_repeated_keys_and_extreme_gates(device):
    layer = Layer(Shape(max_query_len=16, beta_scale=2.0), device)
    batch = without_rings([16], [1], device, max_query_len=16)
    layer.fill([1])
    tokens, gate = layer.tokens(16)
    tokens.qkv[:, :64] = tokens.qkv[0, :64].clone()
    tokens.qkv[3] = 0
    tokens.b.fill_(30)
    tokens.a.fill_(-30)[5, 0] = 3e4
    outputs, states = layer.expected(layer.states[1], tokens, gate, 0, 16)
    assert error(layer.verify(tokens, gate, batch.rows), outputs) < 2**-7
    commit([layer], batch.moves([16]))
    assert error(layer.states[1], states[-1]) < 5 * FP32_ROUNDING


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 12), st.integers(1, 4), st.sampled_from([-1, 0, 1, 2, 3, 4, 99]))
def test_each_column_gets_the_state_that_prefix_caching_expects(device, computed, length, sampled):
    # Counts of 0 come from prompt chunks; wild ones must not become an index.
    block_size, table = 4, [7, 3, 9, 5]
    accepted = min(max(sampled, 1), length)
    source = table[(computed + length - 1) // block_size]
    layer = Layer(Shape(1, 1), device)
    batch = Batch(device, [length], [computed + length], [table], [verifying(0)], block_size)
    layer.fill([source])
    tokens, gate = layer.tokens(length)
    _, states = layer.expected(layer.states[source], tokens, gate, 0, length)
    wanted = {source: layer.states[source].double()}
    for kept in range(1, accepted + 1):
        if kept == accepted or (computed + kept) % block_size == 0:
            wanted[table[(computed + kept - 1) // block_size]] = states[kept - 1]

    layer.verify(tokens, gate, batch.rows)
    commit([layer], batch.moves([sampled]))
    assert (batch.columns[0], batch.num_accepted[0]) == ((computed + accepted - 1) // block_size, 1)
    for block, state in enumerate(layer.states):
        assert (
            error(state, wanted[block]) < FP32_ROUNDING if block in wanted else state.isnan().all()
        )


@pytest.mark.parametrize("channels_first", [False, True], ids=["SD", "DS"])
@pytest.mark.parametrize(("state_len", "channels"), [(3, 1100), (9, 300)], ids=["GDN", "PLE"])
def test_conv_states_move_to_the_front(device, channels_first, state_len, channels):
    # Blocks of 8: stays; crosses; falls back a column; ends on the boundary; keeps one token.
    computed, sampled = [1, 6, 6, 6, 1], [3, 4, 1, 2, 0]
    table, rows = torch.arange(1, 11).view(5, 2).tolist(), [*map(verifying, range(5))]
    batch = Batch(device, [4] * 5, [n + 4 for n in computed], table, rows, block_size=8)
    moves = {1: (1, 3), 3: (4, 2), 4: (4, 4), 5: (6, 1), 7: (8, 2)}
    layers = [torch.randn(11, state_len + 3, channels).bfloat16().to(device).mT for _ in range(2)]
    layers = [conv_state.contiguous() if channels_first else conv_state for conv_state in layers]
    wanted = [conv_state.clone() for conv_state in layers]
    for conv_state, result in zip(layers, wanted, strict=True):
        for target, (source, kept) in moves.items():
            result[target, :, :state_len] = conv_state[source, :, kept - 1 : kept - 1 + state_len]

    commit_convs(layers, batch.moves(sampled), state_len)
    assert all(map(torch.equal, layers, wanted))


def test_offsets_beyond_int32(device):
    # Untouched pages cost no memory on the CPU.
    layer = Layer(Shape(state_dtype=torch.float16), device)
    batch = without_rings([3], [2**11], device)
    pages = torch.empty(2**11 + 1, 2**20, dtype=torch.float16, device=device)
    layer.states = pages[:, :1024].unflatten(1, layer.states.shape[1:])
    layer.fill([2**11])
    tokens, gate = layer.tokens(3)
    _, states = layer.expected(layer.states[-1], tokens, gate, 0, 3)
    layer.verify(tokens, gate, batch.rows)
    commit([layer], batch.moves([3]))
    assert error(layer.states[-1], states[-1]) < 1e-3


def test_unlike_layers_are_refused():
    with pytest.raises(ValueError, match="strides"):
        Stack([[torch.empty(4, 8)], [torch.empty(4, 16)]])


def test_the_timed_baseline_is_upstreams_ring_on_the_same_inputs(device):
    work = Speculation(Sizes(2, 3, key_heads=1, value_heads=2, head_size=32, group=1), device)
    layer = work.layers[0]
    before = layer.states.clone()
    work.sizes = replace(work.sizes, accepted=8)  # So that one of the two rows folds.
    work._upstreams_ring()()
    assert layer.out.isfinite().all()
    assert (layer.states != before).flatten(1).any(1).sum() == 1
