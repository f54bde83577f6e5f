"""The one graph policy: which CUDA graphs an engine with our features captures and replays.

A feature that keeps steps with a prefill in graphs has a `graph_policy.py`, whose `policy` returns
a `GraphPolicy` if it is on. Upstream calls the functions here, which change nothing if none does.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from vllm.config.compilation import CUDAGraphMode
from vllm.config.utils import is_runtime_default
from vllm.logger import init_logger

from vllm_overlay.common import connectors, policies
from vllm_overlay.common.graph_sizes import cover_mixed_steps

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
    from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
    from vllm.v1.worker.utils import AttentionGroup

logger = init_logger(f"vllm.{__name__}")

FEW_REQS = 128
# A wider step fills the GPU without splits, whose buffers take 32 times its output in float32.
_MAX_SPLIT_TOKENS = 512
# The ids of the compilation configs whose step stays out of full graphs. A drafter shares one.
_eager_steps: set[int] = set()
# Each builder's `full_mixed_steps` answers. It asks at every step, and its config is final.
_asked: "WeakKeyDictionary[AttentionMetadataBuilder, set[bool]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class GraphPolicy:
    # Whether a full graph can hold a prefill, given builders that say `captures_any_batch`. In
    # `captures_beside` they may name the stock builders of the layers that the feature leaves.
    full_mixed_steps: bool
    # Whether a step with a prefill must stay out of such a graph. All ranks must decide alike.
    needs_eager: Callable[["VllmConfig", "BatchReqState"], bool] = lambda *_: False


def _policies(vllm_config: "VllmConfig") -> list[GraphPolicy]:
    return policies.ask("graph_policy", vllm_config)


def _has_full_mixed_steps(vllm_config: "VllmConfig") -> bool:
    return any(policy.full_mixed_steps for policy in _policies(vllm_config))


def set_graph_defaults(vllm_config: "VllmConfig") -> None:
    """Widen the capture sizes, before vLLM sets its own defaults."""
    if vllm_config.model_config is not None and _policies(vllm_config):
        compilation = vllm_config.compilation_config
        compilation.cudagraph_mode_is_default |= is_runtime_default(compilation.cudagraph_mode)
        if not vllm_config.model_config.enforce_eager:
            cover_mixed_steps(vllm_config)


def choose_graph_mode(
    vllm_config: "VllmConfig",
    groups: "list[list[AttentionGroup]]",
    support: "AttentionCGSupport",
    model_state: type,
) -> None:
    """Take FULL where it is safe. In a piecewise graph, the host launches each attention."""
    compilation = vllm_config.compilation_config
    builders = [builder for each in groups for group in each for builder in group.metadata_builders]
    stock = {kind for builder in builders for kind in getattr(builder, "captures_beside", ())}
    if (
        compilation.cudagraph_mode_is_default
        and _has_full_mixed_steps(vllm_config)
        and compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
        and support == type(support).ALWAYS
        and all(type(builder) in stock or _captures_any_batch(builder) for builder in builders)
    ):
        if reason := _work_on_the_host(vllm_config, model_state):
            logger.info_once("Steps with a prefill get piecewise graphs, because %s.", reason)
            return
        logger.info_once("Every layer can be captured beside a prefill: cudagraph_mode is FULL.")
        compilation.cudagraph_mode = CUDAGraphMode.FULL


def _work_on_the_host(vllm_config: "VllmConfig", model_state: type) -> str | None:
    """Why Python must run in a prefill's forward pass, which a full graph would skip."""
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    model = vllm_config.model_config
    for name, _ in connectors.configured(vllm_config):
        if name not in connectors.WITHOUT_LAYER_HOOKS:
            return f"{name} may load or save blocks layer by layer"
    if model.supports_multimodal_inputs or model.is_mm_prefix_lm:
        return "the host lays out images and other media, unless --language-model-only is set"
    if model_state is not DefaultModelState:
        return f"{model_state.__name__} may prepare a prefill in its own way"
    return None


def _captures_any_batch(builder: "AttentionMetadataBuilder") -> bool:
    # A model's subclass of our builder may choose on the host, by the batch.
    is_ours = type(builder).__module__.startswith("vllm_overlay.")
    return is_ours and getattr(builder, "captures_any_batch", False)


def has_decode_graphs(manager: "CudaGraphManager") -> bool:
    """Whether decodes get graphs of their own under FULL, to launch one kernel a layer, not two."""
    is_full = manager.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    return is_full and _has_full_mixed_steps(manager.vllm_config)


def with_few_requests(
    manager: "CudaGraphManager", graphs: "list[BatchExecutionDescriptor]"
) -> "list[BatchExecutionDescriptor]":
    """The graphs for any batch, after copies for fewer requests. vLLM takes the first that fits.

    vLLM gives such a graph a request for each token, up to --max-num-seqs, and each empty one costs
    idle programs in every layer.
    """
    if not has_decode_graphs(manager):
        return graphs
    copies = [
        replace(graph, num_reqs=FEW_REQS)
        for graph in graphs
        if (graph.num_reqs or 0) > 2 * FEW_REQS
        and graph.num_tokens <= FEW_REQS * manager.vllm_config.model_config.max_model_len
        and (graph.max_query_len, graph.num_ubatches) == (None, 1)
    ]
    return copies + graphs


def num_splits(builder: "AttentionMetadataBuilder", num_tokens: int, max_query_len: int) -> int:
    """FlashAttention's count of splits. Our graphs are wider than those that vLLM fixes it for."""
    stock, vllm_config = builder.max_num_splits, getattr(builder, "vllm_config", None)
    if not stock or (max_query_len == 1 and num_tokens <= _MAX_SPLIT_TOKENS):
        return stock
    from vllm.v1.attention.backend import max_decode_query_len

    if (full := _asked.get(builder) if isinstance(builder, Hashable) else set()) is None:
        full = _asked[builder] = {policy.full_mixed_steps for policy in _policies(vllm_config)}
    if False in full and max_query_len > max_decode_query_len(vllm_config):
        return 0  # No full graph replays this batch, so FlashAttention may choose.
    return 1 if True in full and num_tokens > _MAX_SPLIT_TOKENS else stock


def note_step(runner: "GPUModelRunner", step: "BatchReqState | None") -> None:
    """Decide if the step stays eager, before it is given a graph. A dummy run has no state."""
    vllm_config = getattr(runner, "vllm_config", None)
    _eager_steps.discard(key := id(getattr(runner, "compilation_config", None)))
    asked = _policies(vllm_config) if getattr(step, "has_prefill", False) else []
    if any(policy.needs_eager(vllm_config, step) for policy in asked):
        _eager_steps.add(key)


def stays_eager(manager: "CudaGraphManager", uniform_token_count: int | None) -> bool:
    return (
        bool(_eager_steps)
        and uniform_token_count is None
        and id(manager.compilation_config) in _eager_steps
        and manager.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    )
