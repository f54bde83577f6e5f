"""Models whose tokens see the whole of their image: the requests with that mask, and graphs."""

from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.composite import MMPrefixAttentionRouting
from vllm.v1.kv_cache_interface import KVCacheSpec


def _images_fit_every_window(vllm_config: VllmConfig) -> bool:
    """Whether each image has a mask. Unless a model clamps it, one past a window has none."""
    longest = vllm_config.model_config.get_sliding_window()
    layers = vllm_config.compilation_config.static_forward_context.values()
    owners = (vllm_config.model_config.hf_text_config, *layers)
    clamped = any(getattr(each, "mm_prefix_clamp_sliding_window", False) for each in owners)
    windows = {getattr(layer, "sliding_window", None) for layer in layers}
    return not clamped and windows <= {None, longest}


class ImageRouting(MMPrefixAttentionRouting):
    """Upstream's routing, with graphs for decode steps where no image is longer than a window.

    Upstream captures nothing for Gemma 3, lest a lone token of an image see past its window.
    """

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

    def masks_a_short_query(self, batch: CommonAttentionMetadata, max_query_len: int) -> bool:
        """Whether some image's last chunk is as short as a decode, and so needs its mask."""
        if not batch.mm_req_doc_ranges:
            return False
        widths, images = batch.query_start_loc_cpu.diff().tolist(), batch.mm_req_doc_ranges
        narrow = {row: images[row] for row in images if widths[row] <= max_query_len}
        return self.variant_uses_mm_prefix(self.select(batch.replace(mm_req_doc_ranges=narrow)))


def graph_support(
    stock: AttentionCGSupport, vllm_config: VllmConfig, spec: KVCacheSpec
) -> AttentionCGSupport:
    """The prefill kernel's support, unless the host must look for images in each batch."""
    if not vllm_config.model_config.is_mm_prefix_lm:
        return stock
    masked = ImageRouting.get_cudagraph_support(vllm_config, spec)
    return min(stock, masked, key=lambda support: support.value)
