"""A GDN layer's tensors for the kernels' tests, on poisoned memory."""

from dataclasses import dataclass
from math import prod

import torch

from vllm_overlay.recoverssm.ops import reference
from vllm_overlay.recoverssm.ops.commit import commit_states, commit_windows
from vllm_overlay.recoverssm.ops.plan import Plan
from vllm_overlay.recoverssm.ops.tensors import (
    MAX_WINDOW,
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


def commit(layers, plan, *rings):
    stack = LayerStack([(layer.states, *vars(layer.records).values()) for layer in layers])
    commit_states(layers[0].states, layers[0].records, stack, plan, len(plan.moves), *rings)
