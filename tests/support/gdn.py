"""A GDN layer's tensors for the kernels' tests, on poisoned memory."""

from dataclasses import dataclass
from math import prod

import torch

from vllm_overlay.recoverssm.gdn.ops import reference
from vllm_overlay.recoverssm.gdn.ops.tensors import GatedNorm, Gates, Tokens
from vllm_overlay.recoverssm.gdn.ops.verify import gdn_verify
from vllm_overlay.recoverssm.ops import commit as ops
from vllm_overlay.recoverssm.ops.stack import Stack
from vllm_overlay.recoverssm.ops.tensors import RecordSpec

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
    max_query_len: int = 4
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.float32
    beta_scale: float = 1.0
    sigmoid: bool = False  # The norm's gate. Otherwise SiLU.


class States:
    """States in padded pages, all NaN until `fill` gives a block a state."""

    def __init__(self, shape, device, blocks=12, records=128):
        self.shape, self.device = shape, device
        state = (shape.value_heads, shape.value_size, shape.key_size)
        self.pages = torch.full((blocks, prod(state) + 32), NAN, dtype=shape.state_dtype).to(device)
        self.states = self.pages[:, 16:-16].unflatten(1, state)
        spec = RecordSpec(shape.key_heads, shape.dtype, state, shape.state_dtype)
        self.records = spec.allocate(records, shape.max_query_len, device)
        for record in (self.records.updates, self.records.keys, self.records.decays):
            record.fill_(NAN)

    def fill(self, blocks):
        for block in filter(None, blocks):
            self.states[block] = torch.randn(self.states.shape[1:])


class Layer(States):
    def __init__(self, shape, device, **sizes):
        super().__init__(shape, device, **sizes)
        self.norm_weight = torch.randn(shape.value_size).to(device, shape.dtype)
        a_log, dt_bias = torch.randn(2, shape.value_heads).to(device)
        self.gates = Gates(a_log - 2, dt_bias.to(shape.dtype), shape.beta_scale)

    def tokens(self, count):
        """Strided views, as the packed projections give."""
        s = self.shape
        sizes = [2 * s.key_heads * s.key_size + s.value_heads * s.value_size]
        sizes += [s.value_heads * s.value_size, s.value_heads, s.value_heads]
        packed = torch.randn(count, -(-sum(sizes) // 16) * 16).to(self.device, s.dtype)
        qkv, gate, a, b = packed[:, : sum(sizes)].split(sizes, dim=1)
        return Tokens(qkv, a, b), gate.unflatten(1, (s.value_heads, -1))

    def norm(self, gate):
        return GatedNorm(gate, self.norm_weight, 1e-6, self.shape.sigmoid)

    def verify(self, tokens, gate, rows):
        out = torch.full_like(gate, NAN).contiguous()
        gdn_verify(tokens, self.gates, self.states, rows, self.records, out, self.norm(gate))
        return out

    def expected(self, state, tokens, gate, start, stop):
        """The normed outputs of these tokens, and the state after each."""
        outputs, states = reference.decode(state.double(), tokens[start:stop], self.gates)
        return reference.gated_norm(outputs, self.norm(gate[start:stop])), states


def commit(layers, moves):
    stack = Stack([ops.ssm_tensors(each.states, each.records, moves) for each in layers])
    ops.commit_ssm_states(layers[0].states, layers[0].records, moves, stack)


def commit_convs(states, moves, state_len=3, saved=None):
    saved = saved or [None] * len(states)
    stack = Stack([ops.conv_tensors(*each, moves) for each in zip(states, saved, strict=True)])
    ops.commit_conv_states(states[0], state_len, saved[0], moves, stack)
