"""Which CUDA graphs an engine with FISH_KVCACHE captures."""

from typing import TYPE_CHECKING

from vllm.config.compilation import CompilationConfig, CUDAGraphMode
from vllm.logger import init_logger

from vllm_overlay.common.graph_sizes import cover_mixed_steps

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.worker.utils import AttentionGroup

logger = init_logger(f"vllm.{__name__}")

# On the compilation config of such an engine: whether the user left the mode open. Only a worker
# knows if whole steps can be captured, and by then vLLM has filled in its own default.
_MODE_IS_OPEN = "fish_kvcache_mode_is_open"


def set_defaults(vllm_config: "VllmConfig") -> None:
    """Before vLLM sets its own."""
    compilation = vllm_config.compilation_config
    vars(compilation).setdefault(_MODE_IS_OPEN, compilation.cudagraph_mode is None)
    if not vllm_config.model_config.enforce_eager:
        cover_mixed_steps(vllm_config)


def choose_graph_mode(
    vllm_config: "VllmConfig", groups: "list[list[AttentionGroup]]", support: "AttentionCGSupport"
) -> None:
    """A piecewise graph leaves each layer's attention to the host, which then sets the pace."""
    compilation = vllm_config.compilation_config
    if not vars(compilation).get(_MODE_IS_OPEN):
        return
    from vllm_overlay.fish_kvcache.backend import FishKVCacheMetadataBuilder
    from vllm_overlay.fish_kvcache.triton_backend import FishTritonMetadataBuilder

    # A model that wraps the builder may choose on the host, by the batch.
    ours = (FishKVCacheMetadataBuilder, FishTritonMetadataBuilder)
    builders = [builder for each in groups for group in each for builder in group.metadata_builders]
    if (
        compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
        and support == type(support).ALWAYS
        and all(type(builder) in ours and not builder.router.reason for builder in builders)
    ):
        logger.info_once("FISH_KVCACHE captures whole steps: cudagraph_mode is FULL.")
        compilation.cudagraph_mode = CUDAGraphMode.FULL


def has_decode_graphs(compilation: CompilationConfig, mode: CUDAGraphMode) -> bool:
    """Under FULL, vLLM has none. A graph for any batch would launch two kernels in each layer."""
    return mode == CUDAGraphMode.FULL and _MODE_IS_OPEN in vars(compilation)
