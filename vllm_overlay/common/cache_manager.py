"""The scheduler's KV cache manager for a feature that is on.

vLLM asks every cache group about every request twice a step, and a model with windows or states has
up to ten. That is half of a decode step's time on the host, though nothing happens until a block
boundary. A feature returns this class or a subclass from `policy` in its `cache_policy.py`.
"""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import TYPE_CHECKING, Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request, RequestStatus

from vllm_overlay.common import policies

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_NO_TOKENS = range(0)
# Any other, and a subclass too, may act inside a block unless it sets `acts_at_boundaries`.
_KNOWN = {FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager, MambaManager}


def cache_manager_class(
    stock: type[KVCacheManager], vllm_config: "VllmConfig"
) -> Callable[..., KVCacheManager]:
    """The most derived class that a feature asks for."""
    if not (wanted := policies.ask("cache_policy", vllm_config)):
        return stock
    return partial(max(wanted, key=lambda each: len(each.mro())), vllm_config)


class SkippingCacheManager(KVCacheManager):
    def __init__(self, vllm_config: "VllmConfig", **arguments: Any) -> None:
        super().__init__(**arguments)
        groups = self.coordinator.single_type_managers
        self.acts_at_boundaries = bool(groups) and all(
            getattr(group, "acts_at_boundaries", type(group) in _KNOWN) for group in groups
        )
        chunks = (getattr(group, "attention_chunk_size", 0) for group in groups)
        self.block_size = gcd(*(group.block_size for group in groups), *chunks)
        windows = (group for group in groups if isinstance(group, SlidingWindowManager))
        self._windows = {(group.num_retained_tokens, group.block_size) for group in windows}
        # By request: the lengths at which no group has anything to allocate, cache or free.
        self._settled: dict[str, range] = {}

    def allocate_slots(
        self, request: Request, num_new_tokens: int, *arguments: Any, **options: Any
    ) -> KVCacheBlocks | None:
        name, computed = request.request_id, request.num_computed_tokens
        end = computed + num_new_tokens + options.get("num_lookahead_tokens", 0)
        is_running, settled = request.status == RequestStatus.RUNNING, self._settled.get(name)
        if is_running and settled and settled.start <= computed and end < settled.stop:
            return self.empty_kv_cache_blocks
        self._settled.pop(name, None)
        blocks = self._allocate(request, num_new_tokens, *arguments, **options)
        if self.acts_at_boundaries and is_running and blocks is not None:
            self._settle(request, end)
        return blocks

    def _allocate(self, request: Request, *arguments: Any, **options: Any) -> KVCacheBlocks | None:
        """`allocate_slots` for a request that is not skipped."""
        return super().allocate_slots(request, *arguments, **options)

    def _settle(self, request: Request, end: int) -> None:
        """Skip the request until the next boundary, if all is done for its prompt and the last."""
        boundary = end // self.block_size * self.block_size
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        hashed = len(request.block_hashes) * self.block_pool.hash_block_size
        is_cached = hashed >= boundary or not self.enable_caching
        if is_cached and processed > max(boundary, request.num_prompt_tokens):
            # A window frees a block when its start reaches a boundary.
            frees = (processed + size - (processed - kept) % size for kept, size in self._windows)
            stop = min((boundary + self.block_size, *frees))
            self._settled[request.request_id] = range(boundary + 1, stop)

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        if num_computed_tokens not in self._settled.get(request.request_id, _NO_TOKENS):
            super().cache_blocks(request, num_computed_tokens)

    def free(self, request: Request) -> None:
        self._settled.pop(request.request_id, None)
        super().free(request)

    def pop_blocks_for_free(self, request: Request) -> list[KVCacheBlock]:
        self._settled.pop(request.request_id, None)
        return super().pop_blocks_for_free(request)
