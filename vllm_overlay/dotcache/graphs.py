"""Which CUDA graphs an engine with DotCache captures, and which steps stay out of them.

vLLM's cache config imports this while it loads. Upstream's tests call it with partial objects.
"""

from typing import TYPE_CHECKING

from vllm_overlay.dotcache.dtypes import is_ours

if TYPE_CHECKING:
    from vllm.config import CacheConfig, VllmConfig
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
    from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

# Its prefill must call each layer's observer, which a replay would not.
CALIBRATION_REQUEST = "dotcache-calibration"
# A graph attends on the codes to the context beyond its window. With so many products of
# a layer's wide rows and those keys, FlashAttention saves the GPU more than a graph saves the host.
MOST_WIDE_PRODUCTS = 2**34
# A wider step fills the GPU without splits, whose buffers take 32 times its output in float32.
_MOST_SPLIT_TOKENS = 512
# Whether this step stays out. It is on the compilation config, which a drafter's graphs see too.
_STAYS_EAGER = "dotcache_stays_eager"


def set_graph_defaults(vllm_config: "VllmConfig") -> None:
    """Before vLLM sets its own."""
    if is_ours(vllm_config.cache_config) and vllm_config.model_config is not None:
        from vllm_overlay.common.graphs import capture_mixed_steps

        capture_mixed_steps(vllm_config)


def most_splits(cache_config: "CacheConfig", tokens: int, stock: int) -> int:
    """FlashAttention's, in the layers that stay exact. Our graphs are wider than vLLM's."""
    return min(stock, 1) if is_ours(cache_config) and tokens > _MOST_SPLIT_TOKENS else stock


def note_step(runner: "GPUModelRunner", step: "BatchReqState | None") -> None:
    """Before the step is given a graph. All ranks decide alike. A dummy run has no state."""
    if is_ours(getattr(runner, "cache_config", None)):
        eager = step is not None and step.has_prefill and _is_better_eager(runner.vllm_config, step)
        vars(runner.compilation_config)[_STAYS_EAGER] = eager


def stays_eager(manager: "CudaGraphManager", uniform_token_count: int | None) -> bool:
    return (
        uniform_token_count is None
        and getattr(getattr(manager, "compilation_config", None), _STAYS_EAGER, False) is True
        and manager.cudagraph_mode.mixed_mode().name == "FULL"
    )


def _is_better_eager(vllm_config: "VllmConfig", step: "BatchReqState") -> bool:
    from vllm_overlay.dotcache.prefill import GRAPH_WINDOW_TOKENS, WIDEST_TURN

    if step.req_ids[0] == CALIBRATION_REQUEST:
        return True
    wide, model = step.num_scheduled_tokens > WIDEST_TURN, vllm_config.model_config
    widths, contexts = step.num_scheduled_tokens[wide], step.num_computed_prefill_tokens_np[wide]
    beyond = (contexts.cumsum() - GRAPH_WINDOW_TOKENS).clip(0, contexts)
    channels = model.get_num_attention_heads(vllm_config.parallel_config) * model.get_head_size()
    return bool(int(widths.astype("int64") @ beyond) * channels >= MOST_WIDE_PRODUCTS)
