"""A DotCache batch, with NaN's bit pattern wherever no token is, and its reference."""

from dataclasses import replace

import torch

from support.plans import always_stream_k, plan_with
from vllm_overlay.common.attention.ops.reference import attend
from vllm_overlay.common.attention.ops.split_kv import SplitRule
from vllm_overlay.common.gpu import gpu_limits
from vllm_overlay.dotcache.ops import decode, reference, tuning
from vllm_overlay.dotcache.ops.basis import Basis, rotate
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.dequantize import dequantize
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.format import PageFormat

BF16, FP16 = torch.bfloat16, torch.float16


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


class Case:
    """Keys with a mean that changes with the position, in a cache that is still empty."""

    def __init__(self, geometry, key_bits, batch, dtype=BF16, mean_size=3.0):
        self.geometry, self.batch, self.form = (
            tuning.for_codes(geometry),
            batch,
            PageFormat(geometry.head_size, key_bits),
        )
        device, shape = batch.table.device, (geometry.kv_heads, geometry.head_size)
        means, gain = (
            mean_size * torch.randn(max(batch.lengths) // 256 + 1, *shape),
            torch.rand(shape) + 0.5,
        )
        self.basis = Basis(gain, rotate(means * gain).half()).to(device)
        self.keys, self.values = [], []
        for length in batch.lengths:
            keys = torch.randn(length, *shape) + means[torch.arange(length) // 256]
            self.keys.append(keys.to(device, dtype))
            self.values.append(torch.randn(length, *shape).to(device, dtype))
        # One layer of two, as in the layout BLHNC.
        size = (batch.blocks, 2, geometry.kv_heads, batch.block_size, self.form.token_bytes)
        self.cache = torch.full(size, 255, dtype=torch.uint8, device=device)[:, 1]
        self.query = torch.randn(batch.offsets[-1], geometry.heads, geometry.head_size).to(
            device, dtype
        )

    @property
    def coded(self):
        return CodedCache(self.cache, self.basis, self.form)

    def slots(self, row):
        blocks, slots = self.batch.places(row)
        return blocks * self.batch.block_size + slots

    def encode(self):
        for row, (keys, values) in enumerate(zip(self.keys, self.values, strict=True)):
            if len(keys):
                positions = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
                encode(keys, values, self.coded, self.slots(row), positions)

    def stored(self, row):
        page = self.cache[self.batch.table[row].long()].transpose(0, 1).flatten(1, 2)
        return reference.unpack(page, self.form, self.batch.lengths[row])

    def plan(self, *, items=None, separate_merge=None, sharing=False, saved=None, stream_k=False):
        """Few items keep the interpreter fast. They split and share runs of any length."""
        limits, size = gpu_limits(self.cache.device), self.batch.block_size * sharing
        chosen = tuning.choose(self.geometry, len(self.keys), limits, size)
        if items:
            rule = chosen.rule.sharing
            rule = rule and replace(rule, items=items, min_prefix_len=64, min_saved_tokens=0)
            rule = SplitRule(items, chosen.rule.tile, 64, sharing=rule)
            rule = replace(rule, stream_k=always_stream_k(items) if stream_k else None)
            chosen = replace(chosen, rule=rule)
        if separate_merge is not None:
            chosen = replace(chosen, separate_merge=separate_merge)
        return plan_with(self.geometry, chosen, self.batch, saved)

    def run(self, plan, **softmax):
        out = torch.full_like(self.query, torch.nan)
        decode.attend(self.query, self.coded, self.batch.table, plan, 0.07, out, **softmax)
        return out

    def attend(self, softmax=None, **settings):
        return self.run(self.plan(**settings), **softmax or {})

    def dequantize(self, row):
        buffer = self.keys[row].new_empty(2, *self.keys[row].shape)
        offsets, table = self.batch.seq_lens.new_tensor([0, len(buffer[0])]), self.batch.table[row:]
        dequantize(self.coded, table, offsets[:1], offsets, len(buffer[0]), buffer)
        return buffer

    def check(self, out, **softmax):
        for row, queries in enumerate(self.batch.queries):
            ours = out[self.batch.tokens(row)]
            if queries > self.geometry.max_query_len:
                assert ours.isnan().all(), "a prefill's row was written"
            elif queries and self.batch.lengths[row]:
                keys, values = reference.decode(*self.stored(row), self.basis)
                query = self.query[self.batch.tokens(row)].double()
                wanted = attend(query, keys.double(), values.double(), 0.07, **softmax)
                assert error(ours, wanted) < 6e-3, row
            else:
                assert not ours.any()
