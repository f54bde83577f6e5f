"""A Mamba2 layer's tensors for the kernels' tests, on poisoned memory."""

import torch

from support.gdn import NAN, States
from vllm_overlay.recoverssm.mamba2.ops import reference
from vllm_overlay.recoverssm.mamba2.ops.tensors import Tokens, Weights
from vllm_overlay.recoverssm.mamba2.ops.verify import mamba2_verify


class Layer(States):
    """A `Shape`'s key heads are its groups, and the key size is its state size."""

    def __init__(self, shape, device, **sizes):
        super().__init__(shape, device, **sizes)
        a_log, d, dt_bias = torch.randn(3, shape.value_heads).to(device)
        self.weights = Weights(-(a_log - 2).exp(), d.to(shape.dtype), dt_bias.to(shape.dtype))

    def tokens(self, count):
        """The arguments of `verify` and `expected`: strided views, with NaN between them."""
        s = self.shape
        channels = s.value_heads * s.value_size + 2 * s.key_heads * s.key_size
        sizes = [channels, 16 + -(channels + s.value_heads) % 16, s.value_heads]
        packed = torch.randn(count, sum(sizes)).to(self.device, s.dtype)
        xbc, gap, dt = packed.split(sizes, dim=1)
        gap.fill_(NAN)
        return (Tokens(xbc, dt),)

    def outputs(self, tokens):
        return tokens.xbc.new_full((len(tokens.xbc), *self.states.shape[1:3]), NAN)

    def verify(self, tokens, rows):
        out = self.outputs(tokens)
        mamba2_verify(tokens, self.weights, self.states, rows, self.records, out)
        return out

    def expected(self, state, tokens, start, stop):
        """The outputs of these tokens, and the state after each."""
        return reference.decode(state.double(), tokens[start:stop], self.weights)
