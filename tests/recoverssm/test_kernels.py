"""Verify and commit against token-by-token decoding in float64, on poisoned memory."""

import random
from dataclasses import dataclass, replace
from math import prod

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

from support.aot import SHARED_MEMORY, compile_launches
from vllm_overlay.recoverssm.ops import reference
from vllm_overlay.recoverssm.ops.commit import commit_states, commit_windows
from vllm_overlay.recoverssm.ops.plan import Paging, Plan
from vllm_overlay.recoverssm.ops.tensors import (
    MAX_WINDOW,
    GatedNorm,
    Gates,
    LayerStack,
    Records,
    Rows,
    Tokens,
)
from vllm_overlay.recoverssm.ops.verify import gdn_verify

NAN = float("nan")
FP32_ROUNDING = 2e-6


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Shape:
    key_heads: int = 1
    value_heads: int = 2
    key_size: int = 32
    value_size: int = 16
    window: int = 4
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.float32
    beta_scale: float = 1.0


class Layer:
    """States in padded pages, all NaN until `fill` gives a block a state."""

    def __init__(self, shape, device, blocks=12, rows=8):
        self.shape, self.device = shape, device
        state = (shape.value_heads, shape.value_size, shape.key_size)
        self.pages = torch.full((blocks, prod(state) + 32), NAN, dtype=shape.state_dtype).to(device)
        self.states = self.pages[:, 16:-16].unflatten(1, state)
        self.records = Records.allocate(
            rows, shape.window, shape.key_heads, state, shape.dtype, device
        )
        a_log, dt_bias = torch.randn(2, shape.value_heads).to(device)
        self.gates = Gates(a_log - 2, dt_bias.to(shape.dtype), shape.beta_scale)

    def fill(self, blocks):
        for block in filter(None, blocks):
            self.states[block] = torch.randn(self.states.shape[1:])

    def tokens(self, count):
        """Strided views, as the packed projections give."""
        s = self.shape
        sizes = [2 * s.key_heads * s.key_size + s.value_heads * s.value_size]
        sizes += [s.value_heads * s.value_size, s.value_heads, s.value_heads]
        packed = torch.randn(count, -(-sum(sizes) // 16) * 16).to(self.device, s.dtype)
        qkv, gate, a, b = packed[:, : sum(sizes)].split(sizes, dim=1)
        return Tokens(qkv, a, b), gate.unflatten(1, (s.value_heads, -1))

    def verify(self, tokens, rows, norm=None):
        for record in vars(self.records).values():
            record.fill_(NAN)
        out = tokens.qkv.new_full((len(tokens.qkv), *self.states.shape[1:3]), NAN)
        gdn_verify(tokens, self.gates, self.states, rows, self.records, out, norm)
        return out

    def expected(self, state, tokens, start, stop):
        part = Tokens(*(tensor[start:stop] for tensor in vars(tokens).values()))
        return reference.decode(state.double(), part, self.gates)


def rows_of(lengths, blocks, device):
    return Rows(ints([0, *lengths], device).cumsum(0).int(), ints(blocks, device))


def planned(sampled, rows, paging=None, layers=None, history=3):
    """Also moves these layers' windows. By default every block shares a spare one."""
    device = rows.blocks.device
    layers = layers or [torch.zeros(1, 1, history + MAX_WINDOW, device=device).expand(2, -1, -1)]
    plan, stack = Plan.allocate(len(sampled), device), LayerStack([[each] for each in layers])
    commit_windows(layers[0], history, stack, ints(sampled, device), rows, paging, plan)
    return plan


def commit(layers, plan):
    stack = LayerStack([(layer.states, *vars(layer.records).values()) for layer in layers])
    # The interpreter's time goes by the program, so it gets larger tiles.
    tile = {"block_v": layers[0].shape.value_size // 2} if triton.knobs.runtime.interpret else {}
    commit_states(layers[0].states, layers[0].records, stack, plan, len(plan.moves), **tile)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_outputs_round_as_exact_ones_do(device):
    # An error well below one bf16 step still flips roundings, and moves logprobs away from stock's.
    layer = Layer(Shape(1, 4, 128, 128), device)
    layer.fill([1])
    tokens, _ = layer.tokens(4)
    out = layer.verify(tokens, rows_of([4], [1], device))
    exact, _ = layer.expected(layer.states[1], tokens, 0, 4)
    assert (out != exact.to(out.dtype)).float().mean() < 0.005


@pytest.mark.parametrize(
    ("shape", "activation"),
    [
        (Shape(2, 6, 128, 128), "sigmoid"),
        (Shape(window=2, dtype=torch.float16), "silu"),
        (Shape(2, 2, 16, 32, window=7, beta_scale=2.0), None),
        (Shape(window=16), "silu"),
        (Shape(1, 1, 256, 256, window=9), None),
        (Shape(state_dtype=torch.bfloat16), None),
        (Shape(state_dtype=torch.float16), "silu"),
    ],
)
def test_verify_and_commit_equal_token_by_token_decoding(device, shape, activation):
    window = shape.window
    # Full, no drafts, a prefill, partly accepted, and padding.
    lengths, blocks = [window, 1, window + 3, window, 0], [5, 2, 0, 9, 0]
    sampled = [window, 1, 1, window - 1]
    rows, layers = rows_of(lengths, blocks, device), [Layer(shape, device) for _ in range(2)]
    wanted = []
    for layer in layers:
        layer.fill(blocks)
        before = layer.pages.clone()
        tokens, gate = layer.tokens(sum(lengths))
        weight = torch.randn(shape.value_size).to(device, shape.dtype)
        norm = activation and GatedNorm(gate, weight, 1e-6, activation == "sigmoid")
        out = layer.verify(tokens, rows, norm)
        torch.testing.assert_close(layer.pages, before, atol=0, rtol=0, equal_nan=True)
        for row in (0, 1, 3):
            start, stop = sum(lengths[:row]), sum(lengths[: row + 1])
            outputs, states = layer.expected(layer.states[blocks[row]], tokens, start, stop)
            if norm:
                outputs = reference.gated_norm(outputs, replace(norm, gate=gate[start:stop]))
            assert error(out[start:stop], outputs) < torch.finfo(shape.dtype).eps
            wanted.append((layer, blocks[row], states[sampled[row] - 1]))

    commit(layers, planned(sampled, rows))
    tolerance = max(FP32_ROUNDING, torch.finfo(shape.state_dtype).eps)
    for layer, block, state in wanted:
        assert error(layer.states[block], state) < tolerance
        layer.states[block] = NAN
    assert all(layer.pages.isnan().all() for layer in layers), "another block was written"


def test_no_drift_over_a_thousand_steps(device):
    on_gpu = device.type == "cuda"
    layer = Layer(Shape(2, 4, 128, 128) if on_gpu else Shape(1, 1, 16, 16), device, rows=1)
    layer.gates.a_log.fill_(-6)  # Slow decay, so that old errors stay.
    layer.fill([1])
    state, draw = layer.states[1].double(), random.Random(0)
    # The interpreter takes 50 ms a step.
    for _ in range(1000 if on_gpu else 100):
        length = draw.randint(1, 4)
        accepted = draw.randint(1, length)
        rows, (tokens, _) = rows_of([length], [1], device), layer.tokens(length)
        layer.verify(tokens, rows)
        commit([layer], planned([accepted], rows))
        state = layer.expected(state, tokens, 0, accepted)[1][-1]
    print(f"relative error of the state: {error(layer.states[1], state):.1e}")
    assert error(layer.states[1], state) < 5 * FP32_ROUNDING


def test_repeated_keys_and_extreme_gates(device):
    layer, rows = Layer(Shape(window=16, beta_scale=2.0), device), rows_of([16], [1], device)
    layer.fill([1])
    tokens, _ = layer.tokens(16)
    tokens.qkv[:, :64] = tokens.qkv[0, :64].clone()
    tokens.qkv[3] = 0
    tokens.b.fill_(30)
    tokens.a.fill_(-30)[5, 0] = 3e4
    outputs, states = layer.expected(layer.states[1], tokens, 0, 16)
    assert error(layer.verify(tokens, rows), outputs) < 2**-7
    commit([layer], planned([16], rows))
    assert error(layer.states[1], states[-1]) < 5 * FP32_ROUNDING


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 12), st.integers(1, 4), st.sampled_from([-1, 0, 1, 2, 3, 4, 99]))
def test_each_column_gets_the_state_that_prefix_caching_expects(device, computed, length, sampled):
    # Counts of 0 come from prompt chunks; wild ones must not become an index.
    block_size, table = 4, [7, 3, 9, 5]
    accepted = min(max(sampled, 1), length)
    source = table[(computed + length - 1) // block_size]
    layer, rows = Layer(Shape(1, 1), device), rows_of([length], [source], device)
    layer.fill([source])
    tokens, _ = layer.tokens(length)
    _, states = layer.expected(layer.states[source], tokens, 0, length)
    wanted = {source: layer.states[source].double()}
    for kept in range(1, accepted + 1):
        if kept == accepted or (computed + kept) % block_size == 0:
            wanted[table[(computed + kept - 1) // block_size]] = states[kept - 1]

    layer.verify(tokens, rows)
    paging = Paging(ints([table], device), ints([computed + length], device), block_size)
    plan = planned([sampled], rows, paging)
    commit([layer], plan)
    assert plan.origins.item() + sampled == computed + accepted
    for block, state in enumerate(layer.states):
        assert (
            error(state, wanted[block]) < FP32_ROUNDING if block in wanted else state.isnan().all()
        )


@pytest.mark.parametrize("channels_first", [False, True], ids=["SD", "DS"])
@pytest.mark.parametrize(("history", "channels"), [(3, 1100), (9, 300)], ids=["GDN", "PLE"])
def test_windows_move_to_the_front(device, channels_first, history, channels):
    # Blocks of 8: stays; crosses; falls back a column; ends on the boundary; keeps one token.
    computed, sampled = [1, 6, 6, 6, 1], [3, 4, 1, 2, 0]
    table = torch.arange(1, 11).view(5, 2).int().to(device)
    rows = rows_of([4] * 5, [1, 4, 6, 8, 9], device)
    moves = {1: (1, 3), 3: (4, 2), 4: (4, 4), 5: (6, 1), 7: (8, 2)}
    layers = [torch.randn(11, history + 3, channels).bfloat16().to(device).mT for _ in range(2)]
    layers = [windows.contiguous() if channels_first else windows for windows in layers]
    wanted = [windows.clone() for windows in layers]
    for windows, result in zip(layers, wanted, strict=True):
        for target, (source, kept) in moves.items():
            result[target, :, :history] = windows[source, :, kept - 1 : kept - 1 + history]

    planned(sampled, rows, Paging(table, ints(computed, device) + 4, 8), layers, history)
    assert all(map(torch.equal, layers, wanted))


def test_offsets_beyond_int32(device):
    # Untouched pages cost no memory on the CPU.
    layer, rows = Layer(Shape(state_dtype=torch.float16), device), rows_of([3], [2**11], device)
    pages = torch.empty(2**11 + 1, 2**20, dtype=torch.float16, device=device)
    layer.states = pages[:, :1024].unflatten(1, layer.states.shape[1:])
    layer.fill([2**11])
    tokens, _ = layer.tokens(3)
    _, states = layer.expected(layer.states[-1], tokens, 0, 3)
    layer.verify(tokens, rows)
    commit([layer], planned([3], rows))
    assert error(layer.states[-1], states[-1]) < 1e-3


def test_unlike_layers_are_refused():
    with pytest.raises(ValueError, match="strides"):
        LayerStack([[torch.empty(4, 8)], [torch.empty(4, 16)]])


def launch_at_qwens_size():
    layer = Layer(Shape(16, 32, 128, 128), "cpu", blocks=2)
    rows, (tokens, gate) = rows_of([4], [1], "cpu"), layer.tokens(4)
    layer.verify(tokens, rows, GatedNorm(gate, torch.ones(128), 1e-6, False))
    windows = torch.empty(2, 6, 8192, dtype=torch.bfloat16).mT
    for paging in (None, Paging(ints([[1]], "cpu"), ints([9], "cpu"), 64)):
        commit([layer], planned([2], rows, paging, [windows]))


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_compiles_with_few_spills(capability):
    kernels = compile_launches(launch_at_qwens_size, capability)
    assert len(kernels) == 4
    for kernel in kernels:
        assert kernel.stack_bytes <= 64, kernel.name  # Verify trades a few words for occupancy.
        # Room for three programs on a Hopper core, and none for a second copy of the state's tile.
        assert kernel.shared_bytes <= SHARED_MEMORY[90] // 3, kernel.name
        assert "wgmma" not in kernel.ptx and "tcgen05" not in kernel.ptx, kernel.name
