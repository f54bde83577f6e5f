"""What DotCache asks of CUDA graphs, and which steps stay out of them."""

from typing import TYPE_CHECKING

from vllm_overlay.common.cudagraphs import GraphPolicy
from vllm_overlay.dotcache.dtypes import is_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import BatchReqState

# Its prefill must call each layer's observer, which a replay would not.
CALIBRATION_REQUEST = "dotcache-calibration"
# A graph dequantizes one chunk of context, and attends to the rest on the codes. With so many
# products of a layer's long prefills and those keys, FlashAttention saves more than a graph does.
MAX_PRODUCTS_ON_CODES = 2**34


def policy(vllm_config: "VllmConfig") -> GraphPolicy | None:
    return GraphPolicy(True, _needs_eager) if is_on(vllm_config) else None


def _needs_eager(vllm_config: "VllmConfig", step: "BatchReqState") -> bool:
    from vllm_overlay.dotcache.prefill import GRAPH_DEQUANT_TOKENS, MAX_EXTEND_LEN

    if step.req_ids[0] == CALIBRATION_REQUEST:
        return True
    long, model = step.num_scheduled_tokens > MAX_EXTEND_LEN, vllm_config.model_config
    lengths, contexts = step.num_scheduled_tokens[long], step.num_computed_prefill_tokens_np[long]
    beyond = (contexts.cumsum() - GRAPH_DEQUANT_TOKENS).clip(0, contexts)
    channels = model.get_num_attention_heads(vllm_config.parallel_config) * model.get_head_size()
    return bool(int(lengths.astype("int64") @ beyond) * channels >= MAX_PRODUCTS_ON_CODES)
