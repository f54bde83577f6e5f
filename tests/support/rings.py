"""Whole steps of verify and commit for a kind of layer, held to decoding in float64."""

import torch

from support.batches import Batch, verifying
from support.gdn import Layer, commit, error, ints
from vllm_overlay.recoverssm.ops import rings


class Decoding:
    """Requests with rings of these intervals, whose blocks vLLM would move as `step` does."""

    def __init__(self, shape, device, starts, intervals, block_size=None, columns=1, kind=Layer):
        self.size, count = rings.FOLD_INTERVAL - 1 + shape.max_query_len, len(starts)
        self.layer = kind(shape, device, blocks=1 + count * columns, records=count * self.size)
        self.device, self.block_size, self.intervals = device, block_size, intervals
        self.table = torch.arange(1, 1 + count * columns).view(count, columns).tolist()
        self.computed, self.has_pending = list(starts), [0] * count
        self.folded = ints([-99] * count, device)
        self.layer.fill(self.block(i, start) for i, start in enumerate(starts))
        # By request and length.
        self.states = [{n: self.page(i, n).double()} for i, n in enumerate(starts)]

    def block(self, request, length):
        return self.table[request][(length - 1) // self.block_size if self.block_size else 0]

    def page(self, request, length):
        return self.layer.states[self.block(request, length)]

    def step(self, order, lengths, accepted, persistent=False, spoil=None):
        layer, seq_lens = (
            self.layer,
            [self.computed[i] + n for i, n in zip(order, lengths, strict=True)],
        )
        for i, seq_len in zip(order, seq_lens, strict=True):
            self.page(i, seq_len).copy_(self.page(i, self.computed[i]).clone())
        rows = [verifying(i, self.size, self.intervals[i], self.has_pending[i]) for i in order]
        table = [self.table[i] for i in order]
        batch = Batch(self.device, lengths, seq_lens, table, rows, self.block_size, self.folded)
        inputs = layer.tokens(sum(lengths))
        if spoil:
            spoil(inputs[0])
        grid = batch.layout.first_rows(2, persistent=True) if persistent else batch.rows
        out = layer.verify(*inputs, grid)
        commit([layer], batch.moves(accepted))

        first = 0
        for i, length, kept in zip(order, lengths, accepted, strict=True):
            before = self.computed[i]
            outputs, states = layer.expected(self.states[i][before], *inputs, first, first + kept)
            assert error(out[first : first + kept], outputs) < torch.finfo(out.dtype).eps
            self.states[i] |= {before + 1 + n: state for n, state in enumerate(states)}
            self.computed[i], self.has_pending[i], first = before + kept, 1, first + length
