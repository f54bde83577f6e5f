"""DotCache's kernels beside dense attention, for `vllm-graft verify` and the benchmark."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from vllm_overlay.common.attention.ops import reference as attention_reference
from vllm_overlay.common.trials.attention import (
    BLOCK_SIZE,
    GPT_OSS,
    MAX_LENGTH,
    WIDE,
    Batch,
    Shape,
    grouped,
    ragged,
    uniform,
)
from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.dotcache.ops import decode, extend, reference, tuning
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.dequantize import dequantize
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.format import DEFAULT_TAIL, FORMATS, PageFormat
from vllm_overlay.dotcache.ops.tail import TailIndex, TailPool, Tails

GEMMA4: dict[str, Any] = {"heads": 32, "kv_heads": 4, "head_size": 512}  # The 31B's full layers.
FLASH_HEAD_SIZE = 256  # The largest that FlashAttention 2 and 3 take.
_EXTEND_LEN = 24


class Decode(Trial):
    """A batch on full blocks. The first request is written again at its true positions."""

    def __init__(self, shape: Shape, key_bits: int, device: torch.device) -> None:
        self.batch = batch = Batch(shape, 0.5, device)
        self.form = PageFormat(shape.head_size, key_bits)
        self.basis = Basis.plain(shape.kv_heads, shape.head_size, MAX_LENGTH, device)
        self.basis.key_means.normal_()
        self.basis.key_gain.uniform_(0.5, 1.5)
        assert self.basis.key_feedback is not None
        self.basis.key_feedback.normal_(std=0.2 * shape.head_size**-0.5)
        size = (batch.blocks, shape.kv_heads, BLOCK_SIZE, self.form.token_bytes)
        pages = torch.empty(size, dtype=torch.uint8, device=device)
        self.cache = CodedCache(pages, self.basis, self.form)
        keys, values, slots = batch.new_tokens()
        encode(keys, values, self.cache, slots, slots.int() % MAX_LENGTH)
        self._write_tails()
        planner = batch.planner(tuning.for_codes(shape.geometry), tuning.choose)
        # The plan fits all tables, which share alike.
        self.plan = planner.plan(batch.query_start_loc, batch.seq_lens, batch.tables[0])

    def _write_tails(self) -> None:
        """Write each request's last tokens again, as a step that gives them exact entries."""
        batch, shape, device = self.batch, self.batch.shape, self.batch.device
        length = DEFAULT_TAIL + shape.queries - 1
        ends = [torch.arange(max(n - length, 0), n, device=device) for n in shape.lengths]
        counts, table = [len(end) for end in ends], batch.tables[0]
        blocks = torch.cat([table[row, end // BLOCK_SIZE] for row, end in enumerate(ends)])
        positions, sizes = torch.cat(ends), (sum(counts), shape.kv_heads, shape.head_size)
        slots, new = blocks * BLOCK_SIZE + positions % BLOCK_SIZE, batch.query.new_empty(2, *sizes)
        self.exact = new.normal_().split(counts, 1)
        self.cache = replace(self.cache, tail=TailPool.allocate(*sizes, new.dtype, device))
        self.tails = TailIndex(len(slots), device).plan(
            (table.new_tensor([0, *accumulate(counts)]), batch.seq_lens, slots), table,
            Tails.allocate(len(ends), length, len(slots), device), block_size=BLOCK_SIZE,
            capacity=len(slots), length=length, max_decode_len=length,
        )  # fmt: skip
        encode(new[0], new[1], self.cache, slots, positions.int(), tails=self.tails)

    def attend(self, table: torch.Tensor) -> None:
        batch = self.batch
        decode.attend(
            batch.query, self.cache, table, self.plan, batch.shape.scale, batch.out,
            soft_cap=batch.shape.soft_cap, sinks=batch.sinks, tails=self.tails,
        )  # fmt: skip

    def compare(self) -> list[Gap]:
        return [self._encode_gap(), self._dequantize_gap(), self._extend_gap(), self._decode_gap()]

    def ours_us(self) -> float:
        return self.batch.time_us(self.attend)

    def stock_us(self) -> float | None:
        if self.form.head_size > FLASH_HEAD_SIZE:
            return None
        dense = Batch(self.batch.shape, 2, self.batch.device)
        return dense.time_us(dense.flash_attention(dense.dense_cache(torch.bfloat16)))

    def _stored(self, row: int) -> torch.Tensor:
        """Keys and values as the reference reads the pages: [2, tokens, KV heads, D]."""
        pages, length = self.batch.pages(self.cache.pages, row), self.batch.shape.lengths[row]
        codes = reference.unpack(pages, self.form, length)
        return torch.stack(reference.decode(*codes, self.basis))

    def _encode_gap(self) -> Gap:
        fresh = torch.randn_like(self._stored(0), dtype=torch.bfloat16)
        positions = torch.arange(fresh.shape[1], device=fresh.device)
        slots = self.batch.tables[0, 0, positions // BLOCK_SIZE] * BLOCK_SIZE
        slots = slots + positions % BLOCK_SIZE
        encode(fresh[0], fresh[1], self.cache, slots, positions.int())
        codes = reference.encode(fresh[0], fresh[1], self.basis, self.form)
        pair = (self._stored(0), torch.stack(reference.decode(*codes, self.basis)))
        # By head and not by token: the two sum in different orders, so a tie may fall either way.
        ours, wanted = (vectors.transpose(1, 2).flatten(2) for vectors in pair)
        return Gap.between("encoding", ours, wanted, 3e-2)

    def _dequantize_gap(self) -> Gap:
        wanted, length = self._stored(0), self.batch.shape.lengths[0]
        buffer = wanted.new_full(wanted.shape, torch.nan, dtype=torch.bfloat16)
        offsets = self.batch.seq_lens.new_tensor([0, length])
        table = self.batch.tables[0]
        dequantize(self.cache, table, offsets[:1], offsets, length, buffer)
        return Gap.between("prefill context", buffer, wanted, 1e-2)

    def _extend_gap(self) -> Gap:
        """The gap of an extend of the first request, whose new keys have no weight."""
        batch, shape, table = self.batch, self.batch.shape, self.batch.tables[0]
        query = batch.query.new_empty(_EXTEND_LEN, shape.heads, shape.head_size).normal_()
        out = torch.zeros_like(query)
        lse = query.new_full((shape.heads, _EXTEND_LEN), -1e4, dtype=torch.float32)
        schedule = extend.make_schedule(shape.geometry, 256, _EXTEND_LEN, query.device, BLOCK_SIZE)
        offsets, lengths = table.new_tensor([0, _EXTEND_LEN]), batch.seq_lens[:1] + _EXTEND_LEN
        schedule.refresh(offsets, lengths, table, _EXTEND_LEN, _EXTEND_LEN)
        extend.add_context(
            query, self.cache, table, schedule, shape.scale, out, lse, soft_cap=shape.soft_cap
        )
        keys, values = self._stored(0)
        wanted = [
            attention_reference.attend(token, keys, values, shape.scale, soft_cap=shape.soft_cap)
            for token in query.float().split(1)
        ]
        return Gap.between("extends", out, torch.cat(wanted), 2e-2)

    def _decode_gap(self) -> Gap:
        batch, shape = self.batch, self.batch.shape
        self.attend(batch.tables[0])
        layer = partial(attention_reference.attend, soft_cap=shape.soft_cap, sinks=batch.sinks)
        wanted = []
        for row, query in enumerate(batch.query.float().split(shape.queries)):
            seen, count = self._stored(row), int(self.tails.lengths[row])
            if count:
                seen[:, -count:] = self.exact[row][:, -count:]
            wanted.append(layer(query, seen[0], seen[1], shape.scale))
        return Gap.between("outputs", batch.out, torch.cat(wanted), 2e-2)


def _check(key_bits: int, shape: Shape, least_capability: int = 0) -> Check:
    return Check(f"k{key_bits}v4, {shape.name}", partial(Decode, shape, key_bits), least_capability)


# Few sequences merge their splits in a second launch, and many in the kernel itself.
CHECKS = [
    *(_check(f.key_bits, s) for f in FORMATS.values() for s in (uniform(8, 16384), ragged(64))),
    _check(4, grouped(32, 8, 2048, 200)),
    _check(4, uniform(8, 3000, ", wide, 4 queries", queries=4, **WIDE)),
    _check(8, uniform(4, 2000, ", 16 queries", queries=16)),
    _check(4, uniform(4, 2000, ", head size 512", **GEMMA4)),
    _check(4, uniform(8, 2000, ", sinks", **GPT_OSS), 90),
]
