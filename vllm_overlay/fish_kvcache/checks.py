"""For `vllm-graft verify` and the benchmark: the decode kernel beside FlashAttention."""

from functools import partial

import torch

from vllm_overlay.common.split_kv import reference as attention_reference
from vllm_overlay.common.trials.attention import WIDE, Batch, Shape, ragged, uniform
from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.fish_kvcache.ops.decode import Fp8Scales, attend
from vllm_overlay.fish_kvcache.ops.tuning import make_planner


class Decode(Trial):
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.batch = batch = Batch(shape, dtype.itemsize, device)
        self.cache, self.query = batch.dense_cache(dtype), batch.query.to(dtype)
        planner = make_planner(shape.geometry, dtype.itemsize, len(shape.lengths), device)
        self.plan = planner.plan(batch.query_start_loc, batch.seq_lens)
        self.factors, self.scales = (1.0, 1.0, 1.0), None
        if dtype.itemsize == 1:
            self.factors = (0.75, 1.5, 0.5)
            self.scales = Fp8Scales(*(torch.tensor([f], device=device) for f in self.factors))

    def attend(self, table: torch.Tensor) -> None:
        scale, out = self.batch.shape.scale, self.batch.out
        attend(self.query, self.cache, table, self.plan, scale, out, self.scales)

    def compare(self) -> list[Gap]:
        batch, (q_scale, k_scale, v_scale) = self.batch, self.factors
        self.attend(batch.tables[0])
        wanted = []
        for row, query in enumerate(self.query.float().split(batch.shape.queries)):
            tokens = batch.pages(self.cache, row).float().transpose(0, 1)
            keys, values = tokens[: batch.shape.lengths[row]].chunk(2, dim=-1)
            scale = batch.shape.scale * q_scale * k_scale
            wanted.append(attention_reference.attend(query, keys, values * v_scale, scale))
        return [Gap.between("outputs", batch.out, torch.cat(wanted), 1e-2)]

    def ours_us(self) -> float:
        return self.batch.time_us(self.attend)

    def stock_us(self) -> float:
        return self.batch.time_us(self.batch.flash_attention(self.cache))


# Few sequences merge their splits in a second launch, and many in the kernel itself.
_SHAPES = (uniform(8, 1024), ragged(64), uniform(4, 2048, ", wide, 4 queries", queries=4, **WIDE))
CHECKS = [
    *(Check(f"bf16, {shape.name}", partial(Decode, shape, torch.bfloat16)) for shape in _SHAPES),
    *(
        Check(f"fp8, {shape.name}", partial(Decode, shape, torch.float8_e4m3fn), 90)
        for shape in _SHAPES[:2]
    ),
]
