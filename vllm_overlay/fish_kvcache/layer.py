"""Fish's part of an attention layer: the decodes, whichever backend runs its prefills."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer

from vllm_overlay.common.attention.ops.plan import reserve_scratch
from vllm_overlay.fish_kvcache.builder import FishMetadata
from vllm_overlay.fish_kvcache.fallbacks import layer_geometry, layer_reason
from vllm_overlay.fish_kvcache.ops.decode import attend
from vllm_overlay.fish_kvcache.ops.scales import Fp8Scales
from vllm_overlay.fish_kvcache.ops.tuning import choose, for_pages
from vllm_overlay.fish_kvcache.selection import refuse_if_required


class FishImpl(AttentionImpl):
    """A mixin in front of that backend's class."""

    @property
    def value_size(self) -> int:
        return self.head_size

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        config = get_current_vllm_config_or_none()
        self.reason, self.window_tokens = layer_reason(self, config), self.sliding_window[0] + 1
        if self.reason is not None and self.reason.concerns_decode:
            refuse_if_required(self.reason.value)
        self._reserve_scratch: Callable[[], object] | None = None
        if self.reason is None and config is not None:
            geometry = for_pages(layer_geometry(self, config))
            self._reserve_scratch = partial(
                reserve_scratch, geometry, choose, config.scheduler_config.max_num_seqs,
                torch.get_default_device(), 16 * config.cache_config.enable_prefix_caching,
            )  # fmt: skip

    def forward(
        self, layer: AttentionLayer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
        kv_cache: torch.Tensor, attn_metadata: Any, output: torch.Tensor,
        output_scale: torch.Tensor | None = None, output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:  # fmt: skip
        if attn_metadata is None and self._reserve_scratch:
            # Profiling counts it now. With the weights, one engine's sleep would take it from all.
            self._reserve_scratch()
        ours = isinstance(attn_metadata, FishMetadata) and output_scale is None
        plans = attn_metadata.plan.get() if ours else {}
        plan = None if self.reason else plans.get(self.window_tokens)
        rest = attn_metadata if plan is None else attn_metadata.prefills
        if plan is None or rest is not None:
            super().forward(
                layer, query, key, value, kv_cache, rest, output, output_scale, output_block_scale
            )
        if plan is not None:
            scales = None
            if kv_cache.itemsize == 1:
                kv_cache = kv_cache.view(current_platform.fp8_dtype())
                scales = Fp8Scales(layer._q_scale, layer._k_scale, layer._v_scale)
            attend(
                query, kv_cache, attn_metadata.block_table, plan, self.scale, output, scales,
                soft_cap=self.logits_soft_cap, sinks=self.sinks,
            )  # fmt: skip
        return output
