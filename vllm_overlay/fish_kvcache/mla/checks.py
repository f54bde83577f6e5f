"""The MLA kernels beside vLLM's, for `vllm-graft verify` and the benchmark."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.split_kv import ScheduleCounts
from vllm_overlay.common.trials.attention import (
    BLOCK_SIZE,
    FA3_SPLITS,
    MAX_LENGTH,
    Batch,
    Shape,
    grouped,
    uniform,
)
from vllm_overlay.common.trials.timing import time_us
from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.fish_kvcache.mla.ops import decode, reference
from vllm_overlay.fish_kvcache.mla.ops.schedule import Plan, Planner

LATENT, ROPE, SCALE = 512, 64, 192**-0.5
MLA: dict[str, Any] = {"heads": 16, "kv_heads": 1, "head_size": LATENT + ROPE}
Attend = Callable[[torch.Tensor], torch.Tensor]  # Of a block table.


class Decode(Trial):
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.batch = batch = Batch(shape, dtype.itemsize / 2, device)  # Values take no bytes.
        size = (batch.blocks, BLOCK_SIZE, shape.head_size)
        self.cache = torch.randn(size, dtype=torch.bfloat16, device=device).to(dtype)
        self.query = batch.query.to(dtype)
        # As vLLM hands them over: an FP8 query whole, and any other in its two parts.
        self.parts = self.query.split(LATENT, dim=-1)
        self.factors, self.scales = (1.0, 1.0), None
        if dtype.itemsize == 1:
            self.factors = (0.75, 1.25)
            q_scale, k_scale = (torch.tensor([f], device=device) for f in self.factors)
            self.scales = (q_scale, k_scale)
        else:
            self.parts = tuple(part.contiguous() for part in self.parts)
        self.planner = Planner(
            shape.heads, gpu.gpu_limits(device).sms, max(len(shape.lengths), 256),
            len(self.query), shape.queries, BLOCK_SIZE, ScheduleCounts.allocate(device), device,
        )  # fmt: skip
        self.plan = self.make_plan()

    def make_plan(self) -> Plan:
        """Plan for all of the batch's tables, which share alike."""
        batch = self.batch
        tensors = batch.query_start_loc, batch.seq_lens, batch.tables[0]
        return self.planner.plan(*tensors, len(self.query))

    def attend(self, table: torch.Tensor) -> torch.Tensor:
        q_latent, q_rope = self.parts
        return decode.attend(
            q_latent, q_rope, self.cache, table, self.plan, SCALE, torch.bfloat16, self.scales
        )

    def expected(self) -> torch.Tensor:
        batch, (q_scale, k_scale), rows = self.batch, self.factors, []
        for row, query in enumerate(self.query.float().split(batch.shape.queries)):
            tokens = batch.pages(self.cache[:, None], row)[0, : batch.shape.lengths[row]]
            rows.append(reference.attend(query * q_scale, tokens.float() * k_scale, LATENT, SCALE))
        return torch.cat(rows)

    def compare(self) -> list[Gap]:
        return [Gap.between("outputs", self.attend(self.batch.tables[0]), self.expected(), 1e-2)]

    def ours_us(self) -> float:
        return self.batch.time_us(self.attend)

    def planning_us(self) -> float:
        """The time of the schedule, which a step makes once for all layers."""
        return round(time_us([self.make_plan] * 8), 2)

    def stock_us(self) -> float:
        return min(map(self.batch.time_us, self.stock_backends().values()))

    def stock_backends(self) -> dict[str, Attend]:
        """vLLM's kernels that take this cache here, as in a graph, and already scheduled."""
        from vllm.v1.attention.ops.flashmla import is_flashmla_dense_supported

        backends = {"TRITON_MLA": self._triton()}
        if gpu.capability() == 90 and self.scales is None:
            backends["FLASH_ATTN_MLA"] = self._flash_attention()
        if is_flashmla_dense_supported()[0]:
            backends["FLASHMLA"] = self._flashmla()
        return backends

    def _flash_attention(self) -> Attend:
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        batch, shape, (q_latent, q_rope) = self.batch, self.batch.shape, self.parts
        options = {"cu_seqlens_q": batch.query_start_loc, "causal": True, "num_splits": FA3_SPLITS}
        options |= {"max_seqlen_q": shape.queries, "max_seqlen_k": MAX_LENGTH}
        metadata = get_scheduler_metadata(
            batch_size=len(shape.lengths), num_heads_q=shape.heads, num_heads_kv=1, headdim=ROPE,
            headdim_v=LATENT, cache_seqlens=batch.seq_lens, page_size=BLOCK_SIZE, **options,
        )  # fmt: skip
        latents, ropes = self.cache[:, :, None].split(LATENT, dim=-1)
        return lambda table: flash_attn_varlen_func(
            q_rope, ropes, latents, q_v=q_latent, seqused_k=batch.seq_lens, block_table=table,
            softmax_scale=SCALE, fa_version=3, scheduler_metadata=metadata, **options,
        )  # fmt: skip

    def _flashmla(self) -> Attend:
        from vllm.v1.attention.ops import flashmla

        lengths, shape, cache = self.batch.seq_lens, self.batch.shape, self.cache[:, :, None]
        by_request, options = (-1, shape.queries), {"softmax_scale": SCALE, "causal": True}
        if self.scales is None:
            metadata, _ = flashmla.get_mla_metadata()
            return lambda table: flashmla.flash_mla_with_kvcache(
                torch.cat(self.parts, dim=-1).unflatten(0, by_request), cache, table, lengths,
                LATENT, metadata, **options,
            )[0].flatten(0, 1)  # fmt: skip
        schedule = flashmla.get_mla_metadata_dense_fp8(lengths, shape.queries * shape.heads, 1)
        fp8 = dict(zip(("descale_q", "descale_k"), self.scales, strict=True))
        return lambda table: flashmla.flash_mla_with_kvcache_fp8(
            self.query.unflatten(0, by_request), cache, table, lengths, LATENT, *schedule,
            **options, **fp8,
        )[0].flatten(0, 1)  # fmt: skip

    def _triton(self) -> Attend:
        """Each query token is a request of its own, and has 16 bits with any cache."""
        from vllm.v1.attention.backends.mla.triton_mla import _compute_num_kv_splits
        from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

        batch, queries, cache = self.batch, self.batch.shape.queries, self.cache[:, :, None]
        query = (self.query.float() * self.factors[0]).bfloat16()
        k_scale = torch.tensor(self.factors[1], device=batch.device)
        lengths = batch.seq_lens[:, None] + torch.arange(1 - queries, 1, device=batch.device).int()
        splits = _compute_num_kv_splits(max(batch.shape.lengths), gpu.gpu_limits(batch.device).sms)
        out, lse = torch.empty_like(query[..., :LATENT]), query[..., 0].float()
        partials = lse.new_empty((*lse.shape, splits, LATENT + 1))

        def attend(table: torch.Tensor) -> torch.Tensor:
            decode_attention_fwd(
                query, cache, cache[..., :LATENT], out, lse,
                table.repeat_interleave(queries, 0) if queries > 1 else table, lengths.flatten(),
                partials, splits, SCALE, BLOCK_SIZE, k_scale=k_scale, v_scale=k_scale, is_mla=True,
            )  # fmt: skip
            return out

        return attend


_SHAPES = (uniform(8, 1000, **MLA), grouped(32, 16, 4096, 200, ", 2 queries", queries=2, **MLA))
CHECKS = [
    Check(f"MLA, {name}, {shape.name}", partial(Decode, shape, dtype), capability)
    for name, dtype, capability in (("bf16", torch.bfloat16, 0), ("fp8", torch.float8_e4m3fn, 89))
    for shape in _SHAPES
]
