"""Prefix hits for exact layers with chunked attention, whose blocks are smaller than ours."""

from dataclasses import replace
from typing import Any

from vllm.config import CacheConfig
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig


class SmallBlockChunkManager(ChunkedLocalAttentionManager):
    """A manager whose hits end at aligned blocks. vLLM's asserts that any block is one."""

    acts_at_boundaries = True  # For `SkippingCacheManager`.

    @classmethod
    def find_longest_cache_hit(
        cls, *, block_size: int, alignment_tokens: int, **other: Any
    ) -> tuple[tuple[list[KVCacheBlock], ...], int]:
        groups, length = super().find_longest_cache_hit(
            block_size=block_size, alignment_tokens=block_size, **other
        )
        # Chunks start at aligned places, so this never goes back into the chunk before.
        length -= length % alignment_tokens
        return tuple(blocks[: length // block_size] for blocks in groups), length


def with_small_blocks(layer: KVCacheLayerConfig, cache: CacheConfig) -> KVCacheLayerConfig:
    if layer.manager_cls is not ChunkedLocalAttentionManager:
        return layer
    chunk = layer.manager_config.params.attention_chunk_size
    if cache.enable_prefix_caching and chunk % cache.block_size:
        raise ValueError(
            f"This model attends in chunks of {chunk} tokens, which blocks of {cache.block_size} "
            f"do not fill. With DotCache, give a --block-size that divides {chunk}."
        )
    return replace(layer, manager_config=SmallBlockChunkManager.config(attention_chunk_size=chunk))
