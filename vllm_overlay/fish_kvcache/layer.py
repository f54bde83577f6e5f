"""One attention layer's side of the fast path, whichever kernel runs its prefills."""

from collections.abc import Callable
from functools import partial

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionLayer, max_decode_query_len

from vllm_overlay.common.split_kv.plan import Plan
from vllm_overlay.common.split_kv.schedule import Geometry
from vllm_overlay.fish_kvcache.fallbacks import StockImpl, layer_reason
from vllm_overlay.fish_kvcache.ops.decode import Fp8Scales, attend
from vllm_overlay.fish_kvcache.ops.tuning import reserve_scratch
from vllm_overlay.fish_kvcache.selection import refuse_if_required


class FastPath:
    def __init__(self, impl: StockImpl) -> None:
        vllm_config = get_current_vllm_config_or_none()
        self.reason, self.window = layer_reason(impl, vllm_config), impl.sliding_window[0] + 1
        if self.reason is not None and self.reason.concerns_decode:
            refuse_if_required(self.reason.value)
        self._reserve_scratch: Callable[[], None] | None = None
        if self.reason is None and vllm_config is not None:
            queries = max_decode_query_len(vllm_config)
            self._reserve_scratch = partial(
                reserve_scratch,
                Geometry(impl.num_heads, impl.num_kv_heads, impl.head_size, queries, self.window),
                element_size=1 if impl.kv_cache_dtype.startswith("fp8") else 2,
                most_rows=vllm_config.scheduler_config.max_num_seqs,
                device=torch.get_default_device(),
                sharing=vllm_config.cache_config.enable_prefix_caching,
            )

    def plan_in(self, metadata: object) -> Plan | None:
        """Ready to run. A profiling run has no metadata."""
        if metadata is None and self._reserve_scratch:
            # Profiling counts it now. With the weights, one engine's sleep would take it from all.
            self._reserve_scratch()
        if (step := getattr(metadata, "step", None)) is None:
            return None
        step.prepare()
        return None if self.reason else step.plans.get(self.window)


def attend_decodes(
    impl: StockImpl,
    layer: AttentionLayer,
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    plan: Plan,
    output: torch.Tensor,
) -> None:
    scales = None
    if kv_cache.itemsize == 1:
        kv_cache = kv_cache.view(current_platform.fp8_dtype())
        scales = Fp8Scales(layer._q_scale, layer._k_scale, layer._v_scale)
    attend(
        query, kv_cache, block_table, plan, impl.scale, output, scales,
        soft_cap=impl.logits_soft_cap, sinks=impl.sinks,
    )  # fmt: skip
