"""The scheduler's KV cache manager under RecoverSSM: which states are kept, and for how long."""

from typing import TYPE_CHECKING, Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.request import Request, RequestStatus

from vllm_overlay.common.cache_manager import SkippingCacheManager
from vllm_overlay.recoverssm.end_states import EndStates
from vllm_overlay.recoverssm.eviction import Eviction
from vllm_overlay.recoverssm.last_boundaries import LastBoundaries

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_HITS = ("num_new_computed_tokens", "num_external_computed_tokens")


class RecurrentCacheManager(SkippingCacheManager):
    def __init__(self, vllm_config: "VllmConfig", **arguments: Any) -> None:
        super().__init__(vllm_config, **arguments)
        self.end_states: EndStates | None = None
        self._boundaries = LastBoundaries(self)
        kinds = {*map(type, self.coordinator.single_type_managers)}
        is_plain = kinds <= {FullAttentionManager, MambaManager}
        self.has_fine_hits = is_plain and self.coordinator.enable_partial_hash_hits
        self._eviction = Eviction(self) if self.has_fine_hits else None
        self._drafts = vllm_config.num_speculative_tokens
        self._commits_late = self._drafts and vllm_config.parallel_config.pipeline_parallel_size > 1
        self._sessions: dict[str, Request] = {}

    def new_step_starts(self) -> None:
        super().new_step_starts()
        self._boundaries.new_step_starts()
        if self._eviction:
            self._eviction.new_step_starts()
        # A session goes on from its page, which must hold no draft from beyond a turn's end.
        for request in self._sessions.values():
            request.spec_token_ids = []

    def _allocate(self, request: Request, *arguments: Any, **options: Any) -> KVCacheBlocks | None:
        name, computed = request.request_id, request.num_computed_tokens
        blocks = super()._allocate(request, *arguments, **options)
        if blocks is None:
            return None
        if computed < request.num_prompt_tokens and self.enable_caching:
            start = computed + sum(options.get(key, 0) for key in _HITS)
            self._boundaries.keep(request, start, blocks, options.get("reserved_blocks", 0))
        if request.status == RequestStatus.RUNNING:
            processed = computed - request.num_in_flight_tokens
            if self._eviction and processed > request.num_prompt_tokens:
                self._eviction.after_prefill(request)
        elif request.resumable and self._drafts:
            self._sessions[name] = request
        elif not request.resumable:
            if self.end_states:
                self.end_states.admit(request)
            if self._eviction:
                hit = options.get("num_new_computed_tokens", 0)
                self._eviction.admit(request, hit, options.get("new_computed_blocks"))
        return blocks

    def free(self, request: Request) -> None:
        unlikely = self._release(request)
        super().free(request)
        if self._eviction:
            self._eviction.evict_first(unlikely)

    def pop_blocks_for_free(self, request: Request) -> list[KVCacheBlock]:
        self._release(request)
        return super().pop_blocks_for_free(request)

    def _release(self, request: Request) -> set[BlockHash | None]:
        """Forget a request. Returns those of its states that are least likely to be hit."""
        self._sessions.pop(request.request_id, None)
        self._boundaries.release(request)
        if self._commits_late:
            # Earlier pipeline ranks may never commit its last step, so vLLM must not cache that.
            request.num_computed_tokens = max(0, request.num_computed_tokens - self._drafts - 1)
        end_state = self.end_states.release(request) if self.end_states else 0
        if self._eviction and request.is_finished():
            return self._eviction.finish(request, end_state)
        return set()
