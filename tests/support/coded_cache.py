"""A DotCache batch, with NaN's bit pattern wherever no token is, and its reference."""

from dataclasses import replace

import torch

from vllm_overlay.common.split_kv.plan import Planner
from vllm_overlay.common.split_kv.reference import attend
from vllm_overlay.common.split_kv.schedule import SplitRule
from vllm_overlay.dotcache.ops import decode, reference
from vllm_overlay.dotcache.ops.basis import Basis, rotate
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.format import PageFormat
from vllm_overlay.dotcache.ops.widen import widen

BF16, FP16 = torch.bfloat16, torch.float16


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


class Case:
    """Keys with a mean that changes with the position, in a cache that is still empty."""

    def __init__(self, geometry, key_bits, batch, dtype=BF16, mean_size=3.0):
        self.geometry, self.batch, self.form = (
            geometry,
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

    def slots(self, row):
        blocks, slots = self.batch.places(row)
        return blocks * self.batch.block_size + slots

    def encode(self):
        for row, (keys, values) in enumerate(zip(self.keys, self.values, strict=True)):
            if len(keys):
                positions = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
                tile = 16 if keys.is_cuda else 256  # The interpreter's time goes by the program.
                encode(
                    keys,
                    values,
                    self.cache,
                    self.slots(row),
                    positions,
                    self.basis,
                    self.form,
                    tile=tile,
                )

    def stored(self, row):
        page = self.cache[self.batch.table[row].long()].transpose(0, 1).flatten(1, 2)
        return reference.unpack(page, self.form, self.batch.lengths[row])

    def plan(self, *, items=None, merge_apart=None, sharing=False, saved=None):
        """Few items keep the interpreter fast. They split and share runs of any length."""
        batch, rows = self.batch, len(self.keys)
        size = batch.block_size * sharing
        chosen = decode.make_planner(self.geometry, rows, self.cache.device, block_size=size)
        geometry, tuning = (getattr(chosen.plan_of(rows), n) for n in ("geometry", "tuning"))
        if items:
            teams = tuning.rule.sharing
            teams = teams and replace(teams, items=items, shortest=64, least_saving=0)
            tuning = replace(tuning, rule=SplitRule(items, 64, 64, sharing=teams))
        if merge_apart is not None:
            tuning = replace(tuning, merge_apart=merge_apart)
        plan = Planner(geometry, lambda _: tuning, rows, self.cache.device).plan_of(rows)
        plan.scratch.partials.fill_(torch.nan)
        plan.refresh(batch.query_start_loc, batch.seq_lens, block_table=batch.table, saved=saved)
        return plan

    def run(self, plan, **softmax):
        out = torch.full_like(self.query, torch.nan)
        table = self.batch.table
        decode.attend(
            self.query, self.cache, table, plan, self.basis, self.form, 0.07, out, **softmax
        )
        return out

    def attend(self, softmax=None, **settings):
        return self.run(self.plan(**settings), **softmax or {})

    def widen(self, row):
        buffer = self.keys[row].new_empty(2, *self.keys[row].shape)
        offsets, table = self.batch.seq_lens.new_tensor([0, len(buffer[0])]), self.batch.table[row:]
        widen(
            self.cache, table, offsets[:1], offsets, len(buffer[0]), self.basis, self.form, buffer
        )
        return buffer

    def check(self, out, **softmax):
        for row, queries in enumerate(self.batch.queries):
            ours = out[self.batch.tokens(row)]
            if queries > self.geometry.queries:
                assert ours.isnan().all(), "a prefill's row was written"
            elif queries and self.batch.lengths[row]:
                keys, values = reference.decode(*self.stored(row), self.basis)
                query = self.query[self.batch.tokens(row)].double()
                wanted = attend(query, keys.double(), values.double(), 0.07, **softmax)
                assert error(ours, wanted) < 6e-3, row
            else:
                assert not ours.any()
