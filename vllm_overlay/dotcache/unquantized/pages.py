"""Smaller blocks for the layers that stay exact, so that their pages are no larger than ours.

Where layers need several block tables, vLLM pads every page to the largest. It shrinks the blocks
of exact windows itself; any other exact layer would cost DotCache its whole gain. So would
coded layers of two shapes, as in Gemma 4, whose pages the headers keep from dividing each other.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import log2

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.attention import _largest_kernel_block_within
from vllm.utils.math_utils import round_up
from vllm.v1.core.kv_cache_planning import can_share_block_table
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, KVQuantMode

from vllm_overlay.dotcache.unquantized.chunked_attention import with_small_blocks

logger = init_logger(f"vllm.{__name__}")


def fitted(
    vllm_config: VllmConfig, layers: Mapping[str, KVCacheLayerConfig]
) -> dict[str, KVCacheLayerConfig]:
    """The layers that change."""
    evened = _evened(vllm_config, layers)
    return evened | _shrunk(vllm_config, {**layers, **evened})


def _evened(
    vllm_config: VllmConfig, layers: Mapping[str, KVCacheLayerConfig]
) -> dict[str, KVCacheLayerConfig]:
    """Longer blocks for the coded layers with smaller tokens, so that all have about one page."""
    specs = {n: layer.spec for n, layer in layers.items() if type(layer.spec) is AttentionSpec}
    cache = vllm_config.cache_config
    tokens = {
        name: spec.real_page_size_bytes // spec.block_size
        for name, spec in specs.items()
        if spec.kv_quant_mode == KVQuantMode.CUSTOM
    }
    if len(set(tokens.values())) < 2 or cache.mamba_page_size_padded or _share(vllm_config, layers):
        return {}
    most = max(tokens.values())
    blocks = {name: cache.block_size << round(log2(most / size)) for name, size in tokens.items()}
    page = max(cache.skip_page_size_padded or 0, *(blocks[n] * tokens[n] for n in tokens))
    changed = {n: replace(s, page_size_padded=page) for n, s in specs.items() if s.page_size_padded}
    for name, block in blocks.items():
        padded = page if block * tokens[name] < page else None
        changed[name] = replace(specs[name], block_size=block, page_size_padded=padded)
    return {name: replace(layers[name], spec=spec) for name, spec in changed.items()}


def _share(vllm_config: VllmConfig, layers: Mapping[str, KVCacheLayerConfig]) -> bool:
    """Whether all have one block table, and so need no common page."""
    one_table = vllm_config.scheduler_config.disable_hybrid_kv_cache_manager
    return bool(one_table or can_share_block_table(dict(layers)))


def _shrunk(
    vllm_config: VllmConfig, layers: Mapping[str, KVCacheLayerConfig]
) -> dict[str, KVCacheLayerConfig]:
    specs = {
        name: layer.spec for name, layer in layers.items() if type(layer.spec) is AttentionSpec
    }
    ours = [s.page_size_bytes for s in specs.values() if s.kv_quant_mode == KVQuantMode.CUSTOM]
    if not ours:
        return {}
    cache, changed = vllm_config.cache_config, {}
    page = max(*ours, cache.skip_page_size_padded or 0, cache.mamba_page_size_padded or 0)
    padded = {name: spec for name, spec in specs.items() if spec.page_size_padded}
    # A window's backend may have no block that fits the page which vLLM chose.
    if (largest := max((s.unpadded_page_size_bytes for s in padded.values()), default=0)) > page:
        page = round_up(largest, max(ours))
        for name, spec in padded.items():
            specs[name] = replace(spec, page_size_padded=page)
            changed[name] = replace(layers[name], spec=specs[name])
    if _share(vllm_config, {**layers, **changed}):
        return changed
    for name, spec in specs.items():
        if spec.page_size_bytes > page:
            token = spec.real_page_size_bytes // spec.block_size
            backend = vllm_config.compilation_config.static_forward_context[name].get_attn_backend()
            # A block that did not divide ours would make prefix hits coarser.
            with set_current_vllm_config(vllm_config):
                block = _largest_kernel_block_within(
                    backend, token, page, spec.block_size, spec, divisor_of=spec.block_size
                )
            if block * token <= page:
                smaller = replace(spec, block_size=block, page_size_padded=page)
                changed[name] = with_small_blocks(replace(layers[name], spec=smaller), cache)
            if 2 * block * token < page:
                logger.warning_once(
                    "The layers that DotCache does not code use under half of each page. A larger "
                    "--block-size that is a power of two wastes less."
                )
    return changed
