"""FlashInfer's backends, whose layers ask CUDA for the number of SMs as they are made."""

from vllm.v1.attention.backends import flashinfer, triton_flashinfer
from vllm.v1.attention.backends.composite import (
    MMPrefixAttentionRouting,
    create_composite_attention_backend,
)
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend


class FlashInferImpl(flashinfer.FlashInferImpl):
    def __init__(self, *arguments: object, **keywords: object) -> None:
        try:
            super().__init__(*arguments, **keywords)
        except RuntimeError:
            # The question comes last, and sizes only a few counters.
            if not hasattr(self, "_multi_ctas_kv_counter_buffer"):
                raise


class FlashInferBackend(flashinfer.FlashInferBackend):
    @staticmethod
    def get_impl_cls() -> type[FlashInferImpl]:
        return FlashInferImpl


_COMPOSITE = triton_flashinfer.TritonFlashInferBackend
TritonFlashInferBackend = create_composite_attention_backend(
    TritonAttentionBackend,
    FlashInferBackend,
    name=_COMPOSITE.__name__,
    backend_name=_COMPOSITE.get_name(),
    module=__name__,
    routing_policy=MMPrefixAttentionRouting,
    kernel_block_sizes=tuple(_COMPOSITE.get_supported_kernel_block_sizes()),
)
