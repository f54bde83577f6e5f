"""For `vllm-graft verify` and the benchmark: encode, decode and widen, beside dense attention."""

from functools import partial

import torch

from vllm_overlay.common.split_kv import reference as attention_reference
from vllm_overlay.common.trials.attention import (
    BLOCK_SIZE,
    MAX_LENGTH,
    Batch,
    Shape,
    ragged,
    uniform,
)
from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.dotcache.ops import decode, reference
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.format import KEY_BITS, PageFormat
from vllm_overlay.dotcache.ops.widen import widen


class Decode(Trial):
    """Every block is full. The first row is written again at its true positions, to be compared."""

    def __init__(self, shape: Shape, key_bits: int, device: torch.device) -> None:
        self.batch = batch = Batch(shape, 0.5, device)
        self.form = PageFormat(shape.head_size, key_bits)
        self.basis = Basis.plain(shape.kv_heads, shape.head_size, MAX_LENGTH, device)
        self.basis.key_means.normal_()
        self.basis.key_gain.uniform_(0.5, 1.5)
        size = (batch.blocks, shape.kv_heads, BLOCK_SIZE, self.form.token_bytes)
        self.cache = torch.empty(size, dtype=torch.uint8, device=device)
        keys, values, slots = batch.new_tokens()
        encode(keys, values, self.cache, slots, slots.int() % MAX_LENGTH, self.basis, self.form)
        planner = decode.make_planner(shape.geometry, len(shape.lengths), device)
        self.plan = planner.plan(batch.query_start_loc, batch.seq_lens)

    def attend(self, table: torch.Tensor) -> None:
        batch = self.batch
        decode.attend(
            batch.query, self.cache, table, self.plan, self.basis, self.form, batch.shape.scale,
            batch.out,
        )  # fmt: skip

    def compare(self) -> list[Gap]:
        return [self._compare_encode(), self._compare_widen(), self._compare_decode()]

    def ours_us(self) -> float:
        return self.batch.time_us(self.attend)

    def stock_us(self) -> float:
        dense = Batch(self.batch.shape, 2, self.cache.device)
        return dense.time_us(dense.flash_attention(dense.dense_cache(torch.bfloat16)))

    def _stored(self, row: int) -> torch.Tensor:
        """Keys and values as the reference reads the pages: [2, tokens, KV heads, D]."""
        pages, length = self.batch.pages(self.cache, row), self.batch.shape.lengths[row]
        codes = reference.unpack(pages, self.form, length)
        return torch.stack(reference.decode(*codes, self.basis))

    def _compare_encode(self) -> Gap:
        fresh = torch.randn_like(self._stored(0), dtype=torch.bfloat16)
        positions = torch.arange(fresh.shape[1], device=fresh.device)
        slots = self.batch.tables[0, 0, positions // BLOCK_SIZE] * BLOCK_SIZE
        slots = slots + positions % BLOCK_SIZE
        encode(fresh[0], fresh[1], self.cache, slots, positions.int(), self.basis, self.form)
        codes = reference.encode(fresh[0], fresh[1], self.basis, self.form)
        pair = (self._stored(0), torch.stack(reference.decode(*codes, self.basis)))
        # By head and not by token: the two sum in different orders, so a tie may fall either way.
        ours, wanted = (vectors.transpose(1, 2).flatten(2) for vectors in pair)
        return Gap.between("encoding", ours, wanted, 3e-2)

    def _compare_widen(self) -> Gap:
        wanted, length = self._stored(0), self.batch.shape.lengths[0]
        buffer = wanted.new_full(wanted.shape, torch.nan, dtype=torch.bfloat16)
        offsets = self.batch.seq_lens.new_tensor([0, length])
        table = self.batch.tables[0]
        widen(self.cache, table, offsets[:1], offsets, length, self.basis, self.form, buffer)
        return Gap.between("prefill context", buffer, wanted, 1e-2)

    def _compare_decode(self) -> Gap:
        batch = self.batch
        self.attend(batch.tables[0])
        wanted = []
        for row, query in enumerate(batch.query.float().split(batch.shape.queries)):
            keys, values = self._stored(row)
            wanted.append(attention_reference.attend(query, keys, values, batch.shape.scale))
        return Gap.between("outputs", batch.out, torch.cat(wanted), 2e-2)


# Few sequences merge their splits in a second launch, and many in the kernel itself.
CHECKS = [
    Check(f"{name.removeprefix('dotcache_')}, {shape.name}", partial(Decode, shape, bits))
    for name, bits in KEY_BITS.items()
    for shape in (uniform(8, 16384), ragged(64))
]
