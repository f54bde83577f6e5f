"""Fish kvcache's kernel beside the reference, with NaN wherever no token is."""

from dataclasses import replace

import pytest
import torch

from vllm_overlay.common.gpu import H100
from vllm_overlay.common.split_kv import reference
from vllm_overlay.common.split_kv.merge import Scratch
from vllm_overlay.common.split_kv.plan import Plan
from vllm_overlay.common.split_kv.schedule import Schedule
from vllm_overlay.fish_kvcache.ops.decode import Fp8Scales, attend
from vllm_overlay.fish_kvcache.ops.tuning import choose

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
# Orders of [layer, block, head, token] in memory: vLLM's six layouts.
LAYOUTS = ["LBNH", "LBHN", "LHBN", "BLHN", "BLNH", "BHLN"]


def with_each_merge(cases):
    """Parameters that end in `merge_apart`. In the interpreter, the cases take turns."""
    slow = [] if torch.cuda.is_available() else [pytest.mark.slow]
    return [
        pytest.param(*case, apart, marks=slow if (index + apart) % 2 else [])
        for index, case in enumerate(cases)
        for apart in (True, False)
    ]


class Case:
    def __init__(self, geometry, dtype, batch, layout="LBNH", scales=1, query=None, **layer):
        self.layer = layer
        self.geometry, self.batch, device = geometry, batch, batch.table.device
        sizes = {"L": 2, "B": batch.blocks, "H": geometry.kv_heads, "N": batch.block_size}
        shape = [*(sizes[axis] for axis in layout), 2 * geometry.head_size]
        pool = torch.full(shape, torch.nan, device=device)
        order = (*map(layout.index, "LBHN"), 4)
        for row, length in enumerate(batch.lengths):
            blocks, slots = batch.places(row)
            tokens = torch.randn(length, geometry.kv_heads, shape[-1]).to(device)
            kept = slice(
                -(geometry.window + batch.queries[row] - 1) if geometry.window else 0, None
            )
            pool.permute(order)[1][blocks[kept], :, slots[kept]] = tokens[kept]
        self.cache = pool.to(dtype).permute(order)[1]
        # A slice of a wider projection, as models pass it.
        wide = 2 * torch.randn(batch.offsets[-1], geometry.heads + 2, geometry.head_size)
        self.query = wide.to(device).to(query or dtype)[:, : geometry.heads]
        self.out = torch.empty(
            self.query.shape, dtype=BF16 if dtype == FP8 else dtype, device=device
        )
        self.scales = Fp8Scales(*(torch.rand(3, scales).to(device) + 0.5)) if dtype == FP8 else None

    def run(self, plan):
        self.out.fill_(torch.nan)
        attend(
            self.query, self.cache, self.batch.table, plan, 0.1, self.out, self.scales, **self.layer
        )

    def check(self):
        ones = torch.ones(3, 1, device=self.out.device)
        q_scale, k_scale, v_scale = vars(self.scales).values() if self.scales else ones
        q_scale = q_scale if self.query.dtype == FP8 else ones[0]
        q_scale = q_scale.expand(self.geometry.kv_heads).repeat_interleave(self.geometry.group)
        for row in range(len(self.batch.lengths)):
            blocks, slots = self.batch.places(row)
            keys, values = self.cache[blocks, :, slots].double().chunk(2, dim=-1)
            query = self.query[self.batch.tokens(row)].double() * q_scale[:, None]
            wanted = reference.attend(
                query,
                keys * k_scale[:, None],
                values * v_scale[:, None],
                0.1,
                window=self.geometry.window,
                **self.layer,
            )
            errors = (self.out[self.batch.tokens(row)] - wanted).norm(dim=-1)
            assert (errors <= torch.finfo(self.out.dtype).eps * wanted.norm(dim=-1)).all(), row


def plan_for(case, merge_apart, items=6, sharing=False, saved=None, gpu=H100):
    """Few items, which keeps the interpreter fast and still splits the long rows."""
    batch, device, geometry = case.batch, case.out.device, case.geometry
    rows, block_size = len(batch.lengths), batch.block_size if sharing else 0
    tuning = choose(geometry, case.cache.itemsize, 2, gpu, block_size=block_size)
    rule = replace(tuning.rule, items=items, shortest=64, round_to_nearest=not merge_apart)
    if rule.sharing:
        rule = replace(
            rule, sharing=replace(rule.sharing, items=items + 2, shortest=64, least_saving=0)
        )
    tuning = replace(tuning, rule=rule, merge_apart=merge_apart)
    scratch = Scratch.allocate(geometry, rule.most_slots(rows), device)
    scratch.partials.fill_(torch.nan), scratch.log_sums.fill_(torch.nan), scratch.arrivals.fill_(9)
    schedule = Schedule.allocate(rows, rule.most_items(rows), device, sharing=sharing)
    plan = Plan(geometry, tuning, rows, schedule, scratch)
    plan.refresh(batch.query_start_loc, batch.seq_lens, block_table=batch.table, saved=saved)
    return plan
