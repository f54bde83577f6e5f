"""Which CUDA graphs an engine captures if its attention backend can take any batch in one.

Such a feature calls `capture_mixed_steps`, and its builders' own classes define the property
`captures_any_batch`. In `captures_beside` they may name the stock builders that serve the layers
which the feature leaves. Upstream calls the rest.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.config.compilation import CompilationConfig, CUDAGraphMode
from vllm.config.utils import is_runtime_default
from vllm.logger import init_logger

from vllm_overlay.common import connectors
from vllm_overlay.common.graph_sizes import cover_mixed_steps

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.utils import AttentionGroup

logger = init_logger(f"vllm.{__name__}")

# On the compilation config of such an engine: whether the user left the mode open. Only a worker
# knows if whole steps can be captured, and by then vLLM has filled in its own default.
_MODE_IS_OPEN = "graft_mode_is_open"
FEW_ROWS = 128


def capture_mixed_steps(vllm_config: "VllmConfig") -> None:
    """Before vLLM sets its own defaults."""
    compilation = vllm_config.compilation_config
    vars(compilation).setdefault(_MODE_IS_OPEN, is_runtime_default(compilation.cudagraph_mode))
    if not vllm_config.model_config.enforce_eager:
        cover_mixed_steps(vllm_config)


def choose_graph_mode(
    vllm_config: "VllmConfig",
    groups: "list[list[AttentionGroup]]",
    support: "AttentionCGSupport",
    model_state: type,
) -> None:
    """A piecewise graph leaves each layer's attention to the host, which then sets the pace."""
    compilation = vllm_config.compilation_config
    builders = [builder for each in groups for group in each for builder in group.metadata_builders]
    stock = {kind for builder in builders for kind in getattr(builder, "captures_beside", ())}
    if (
        vars(compilation).get(_MODE_IS_OPEN)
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
    """vLLM counts on Python running in a prefill's forward pass, and a full graph skips it."""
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
    return "captures_any_batch" in vars(type(builder)) and builder.captures_any_batch


def has_decode_graphs(compilation: CompilationConfig, mode: CUDAGraphMode) -> bool:
    """Under FULL, vLLM has none. A graph for any batch would launch two kernels in each layer."""
    return mode == CUDAGraphMode.FULL and _MODE_IS_OPEN in vars(compilation)


def with_few_rows(
    vllm_config: "VllmConfig", graphs: "list[BatchExecutionDescriptor]"
) -> "list[BatchExecutionDescriptor]":
    """The graphs for any batch, with twins of fewer rows in front. vLLM takes the first that fits.

    vLLM gives such a graph a row for each token, up to --max-num-seqs, and each empty row costs
    idle programs in every layer.
    """
    if _MODE_IS_OPEN not in vars(vllm_config.compilation_config):
        return graphs
    twins = [
        replace(graph, num_reqs=FEW_ROWS)
        for graph in graphs
        if (graph.num_reqs or 0) > 2 * FEW_ROWS
        and graph.num_tokens <= FEW_ROWS * vllm_config.model_config.max_model_len
        and (graph.max_query_len, graph.num_ubatches) == (None, 1)
    ]
    return twins + graphs
