"""Models whose tokens see the whole of their image: which rows need that mask, and which graphs."""

from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.composite import MMPrefixAttentionRouting
from vllm.v1.kv_cache_interface import KVCacheSpec


def _images_fit_every_window(vllm_config: VllmConfig) -> bool:
    """Unless a model clamps the mask, vLLM gives none to an image longer than its window."""
    longest = vllm_config.model_config.get_sliding_window()
    layers = vllm_config.compilation_config.static_forward_context.values()
    owners = (vllm_config.model_config.hf_text_config, *layers)
    clamped = any(getattr(each, "mm_prefix_clamp_sliding_window", False) for each in owners)
    windows = {getattr(layer, "sliding_window", None) for layer in layers}
    return not clamped and windows <= {None, longest}


class ImageRouting(MMPrefixAttentionRouting):
    """Upstream's policy captures nothing for Gemma 3, lest a lone token of an image see past its
    window. Where no image is that long, such a token is causal, and decode steps get graphs."""

    def __init__(self, layer_names: list[str], vllm_config: VllmConfig) -> None:
        super().__init__(layer_names, vllm_config)
        self.unclamped_window &= not _images_fit_every_window(vllm_config)

    @staticmethod
    def get_cudagraph_support(
        vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        if _images_fit_every_window(vllm_config):
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return MMPrefixAttentionRouting.get_cudagraph_support(vllm_config, kv_cache_spec)

    def masks_a_narrow_row(self, batch: CommonAttentionMetadata, most_queries: int) -> bool:
        """The last chunk of an image may be as narrow as a decode."""
        if not batch.mm_req_doc_ranges:
            return False
        widths, images = batch.query_start_loc_cpu.diff().tolist(), batch.mm_req_doc_ranges
        narrow = {row: images[row] for row in images if widths[row] <= most_queries}
        return self.variant_uses_mm_prefix(self.select(batch.replace(mm_req_doc_ranges=narrow)))


def graph_support(
    stock: AttentionCGSupport, vllm_config: VllmConfig, spec: KVCacheSpec
) -> AttentionCGSupport:
    """That of the kernel for prefills, unless the host must look for images in each batch."""
    if not vllm_config.model_config.is_mm_prefix_lm:
        return stock
    masked = ImageRouting.get_cudagraph_support(vllm_config, spec)
    return min(stock, masked, key=lambda support: support.value)
