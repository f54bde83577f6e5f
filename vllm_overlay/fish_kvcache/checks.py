"""The decode kernel beside FlashAttention, for `vllm-graft verify` and the benchmark."""

from dataclasses import replace
from functools import partial

import torch

from vllm_overlay.common.attention.ops import reference
from vllm_overlay.common.attention.ops.plan import DecodePlan
from vllm_overlay.common.trials.attention import (
    GPT_OSS,
    WIDE,
    Batch,
    Shape,
    grouped,
    ragged,
    uniform,
)
from vllm_overlay.common.trials.timing import time_us
from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.fish_kvcache.mla import checks as mla
from vllm_overlay.fish_kvcache.ops.decode import attend
from vllm_overlay.fish_kvcache.ops.scales import Fp8Scales
from vllm_overlay.fish_kvcache.ops.tuning import choose, for_pages


class Decode(Trial):
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.batch = batch = Batch(shape, dtype.itemsize, device)
        self.cache, self.query = batch.dense_cache(dtype), batch.query.to(dtype)
        geometry = for_pages(replace(shape.geometry, element_size=dtype.itemsize))
        self.planner = batch.planner(geometry, choose)
        self.plan = self.make_plan(batch.tables[0])
        self.factors, self.scales = (1.0, 1.0, 1.0), None
        if dtype.itemsize == 1:
            self.factors = (0.75, 1.5, 0.5)
            self.scales = Fp8Scales(*(torch.tensor([f], device=device) for f in self.factors))

    def make_plan(self, table: torch.Tensor) -> DecodePlan:
        """Plan for all of the batch's tables, which share alike."""
        return self.planner.plan(self.batch.query_start_loc, self.batch.seq_lens, table)

    def attend(self, table: torch.Tensor) -> None:
        shape, out = self.batch.shape, self.batch.out
        layer = partial(attend, sinks=self.batch.sinks, soft_cap=shape.soft_cap)
        layer(self.query, self.cache, table, self.plan, shape.scale, out, self.scales)

    def compare(self) -> list[Gap]:
        batch, (q_scale, k_scale, v_scale) = self.batch, self.factors
        self.attend(batch.tables[0])
        wanted, layer = [], partial(reference.attend, sinks=batch.sinks)
        layer = partial(layer, sliding_window=batch.shape.window, soft_cap=batch.shape.soft_cap)
        for row, query in enumerate(self.query.float().split(batch.shape.queries)):
            tokens = batch.pages(self.cache, row).float().transpose(0, 1)
            keys, values = tokens[: batch.shape.lengths[row]].chunk(2, dim=-1)
            scale = batch.shape.scale * q_scale * k_scale
            wanted.append(layer(query, keys, values * v_scale, scale))
        return [Gap.between("outputs", batch.out, torch.cat(wanted), 1e-2)]

    def ours_us(self) -> float:
        return self.batch.time_us(self.attend)

    def planning_us(self) -> float:
        """The time of the schedule, which a step makes once for all layers."""
        return round(time_us([partial(self.make_plan, self.batch.tables[0])] * 8), 2)

    def stock_us(self) -> float:
        return self.batch.time_us(self.batch.flash_attention(self.cache))


# Few sequences merge their splits in a second launch, and many in the kernel itself.
_SHAPES = (uniform(8, 1024), ragged(64), grouped(32, 8, 2048, 200))
_WIDE = uniform(4, 2048, ", wide, 4 queries", queries=4, **WIDE)
_WINDOWED = uniform(32, 1000, ", window and sinks", window=128, **GPT_OSS)
_CAPPED = uniform(8, 1024, ", soft cap", soft_cap=2.0)
_MANY_ROWS = uniform(4, 2000, ", 16 queries", queries=16)
CHECKS = [
    *(
        Check(f"bf16, {shape.name}", partial(Decode, shape, torch.bfloat16))
        for shape in (*_SHAPES, _WIDE, _WINDOWED, _CAPPED, _MANY_ROWS)
    ),
    *(
        Check(f"fp8, {shape.name}", partial(Decode, shape, torch.float8_e4m3fn), 90)
        for shape in (*_SHAPES, _WINDOWED)
    ),
    *mla.CHECKS,
]
