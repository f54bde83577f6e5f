"""Fish kvcache's kernel beside the reference, with NaN wherever no token is."""

from dataclasses import replace

import pytest
import torch

from support.plans import always_stream_k, plan_with
from vllm_overlay.common.attention.ops import reference
from vllm_overlay.common.gpu import H100
from vllm_overlay.fish_kvcache.ops.decode import attend
from vllm_overlay.fish_kvcache.ops.scales import Fp8Scales
from vllm_overlay.fish_kvcache.ops.tuning import choose, for_pages

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
# Orders of [layer, block, head, token] in memory: vLLM's six layouts.
LAYOUTS = ["LBNH", "LBHN", "LHBN", "BLHN", "BLNH", "BHLN"]


def with_each_merge(cases):
    """Parameters that end in `separate_merge`. In the interpreter, the cases take turns."""
    slow = [] if torch.cuda.is_available() else [pytest.mark.slow]
    return [
        pytest.param(*case, apart, marks=slow if (index + apart) % 2 else [])
        for index, case in enumerate(cases)
        for apart in (True, False)
    ]


class Case:
    def __init__(self, geometry, dtype, batch, layout="LBNH", scales=1, query=None, **layer):
        self.layer = layer
        self.geometry = for_pages(replace(geometry, element_size=dtype.itemsize))
        self.batch, device = batch, batch.table.device
        sizes = {"L": 2, "B": batch.blocks, "H": geometry.kv_heads, "N": batch.block_size}
        shape = [*(sizes[axis] for axis in layout), geometry.head_size + geometry.value_size]
        pool = torch.full(shape, torch.nan, device=device)
        order = (*map(layout.index, "LBHN"), 4)
        # Hopper sums FP8 products in 14 bits. On a grid of 1/32 the scores are exact all the same.
        in_fp8 = (query or dtype) == FP8
        for row, length in enumerate(batch.lengths):
            blocks, slots = batch.places(row)
            tokens = torch.randn(length, geometry.kv_heads, shape[-1]).to(device)
            if in_fp8:
                tokens[..., : geometry.head_size].mul_(8).round_().div_(8)
            window = geometry.sliding_window
            kept = slice(-(window + batch.queries[row] - 1) if window else 0, None)
            pool.permute(order)[1][blocks[kept], :, slots[kept]] = tokens[kept]
        self.cache = pool.to(dtype).permute(order)[1]
        # A slice of a wider projection, as models pass it.
        wide = 2 * torch.randn(batch.offsets[-1], geometry.heads + 2, geometry.head_size)
        wide = (4 * wide).round() / 4 if in_fp8 else wide
        self.query = wide.to(device).to(query or dtype)[:, : geometry.heads]
        size = *self.query.shape[:2], geometry.value_size
        self.out = torch.empty(size, dtype=BF16 if dtype == FP8 else dtype, device=device)
        self.scales = Fp8Scales(*(torch.rand(3, scales).to(device) + 0.5)) if dtype == FP8 else None

    def run(self, plan, **options):
        self.out.fill_(torch.nan)
        tensors = self.query, self.cache, self.batch.table
        attend(*tensors, plan, 0.1, self.out, self.scales, **self.layer, **options)

    def check(self):
        ones = torch.ones(3, 1, device=self.out.device)
        q_scale, k_scale, v_scale = self.scales or ones
        q_scale = q_scale if self.query.dtype == FP8 else ones[0]
        q_scale = q_scale.expand(self.geometry.kv_heads).repeat_interleave(self.geometry.group)
        for row in range(len(self.batch.lengths)):
            blocks, slots = self.batch.places(row)
            tokens = self.cache[blocks, :, slots].double()
            keys, values = tokens.tensor_split([self.geometry.head_size], dim=-1)
            query = self.query[self.batch.tokens(row)].double() * q_scale[:, None]
            wanted = reference.attend(
                query,
                keys * k_scale[:, None],
                values * v_scale[:, None],
                0.1,
                sliding_window=self.geometry.sliding_window,
                **self.layer,
            )
            errors = (self.out[self.batch.tokens(row)] - wanted).norm(dim=-1)
            assert (errors <= torch.finfo(self.out.dtype).eps * wanted.norm(dim=-1)).all(), row


def plan_for(case, separate_merge, items=6, sharing=False, saved=None, stream_k=False):
    """Few items, which keeps the interpreter fast and still splits the long rows."""
    tuning = choose(case.geometry, 2, H100, case.batch.block_size * sharing)
    rule = replace(tuning.rule, items=items, min_split_len=64, round_to_nearest=not separate_merge)
    rule = replace(rule, stream_k=always_stream_k(items) if stream_k else None)
    if rule.sharing:
        eager = replace(rule.sharing, items=items + 2, min_prefix_len=64, min_saved_tokens=0)
        rule = replace(rule, sharing=eager)
    tuning = replace(tuning, rule=rule, separate_merge=separate_merge)
    return plan_with(case.geometry, tuning, case.batch, saved)
