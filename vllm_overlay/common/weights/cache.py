"""What a change of the identity does to the scheduler's requests and caches.

No block has to be free for it. One that a transfer still holds keeps its old hash, which no request
asks for any more.
"""

import time
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.v1.request import Request, RequestStatus

from vllm_overlay.common import connectors
from vllm_overlay.common.weights.identity import Identity, add_salt, unique

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = init_logger("vllm." + __name__)


class Cache:
    def __init__(self, engine: "EngineCore") -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self.identity: Identity = engine._first_identity
        # Requests that are loading blocks of an earlier identity. A load cannot be called off.
        self._stale_loads: list[Request] = []

    def switch_to(self, identity: Identity, *, keep: bool) -> None:
        """Change the identity. Requests are computed again, unless they `keep` their blocks.

        Kept blocks hold the work of two sets of weights, so no other request finds later ones.
        """
        scheduler = self._scheduler
        if identity.weights:
            from vllm_overlay.common.weights.detached import detach_stores_keyed_by_tokens

            detach_stores_keyed_by_tokens(scheduler)
        self.identity = identity
        # An image's embeddings go with the weights, so a prompt that still needs one starts again.
        self._preempt([r for r in self._holders() if not keep or _needs_the_encoder(r)])
        self._stale_loads = []
        for request in self._unfinished():
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self._stale_loads.append(request)
            else:
                self._move(request, unique() if request.num_computed_tokens else identity.salt)
        self.discard_stale_loads()
        scheduler.reset_encoder_cache()
        self._engine.model_executor.reset_encoder_cache()
        if not scheduler.get_kv_cache_usage():  # Then KV events can tell of it.
            scheduler.reset_prefix_cache()
        logger.info("The KV cache's older blocks serve no new request.")

    def preempt_all(self) -> None:
        self._preempt(self._holders())

    def is_in_use(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.kv_holding_waiting)

    def is_loading(self) -> bool:
        scheduler = self._scheduler
        waiting = (request.status for request in scheduler.kv_holding_waiting)
        return bool(scheduler._aborted_kv_loads) or RequestStatus.WAITING_FOR_REMOTE_KVS in waiting

    def has_stale_loads(self) -> bool:
        return bool(self._stale_loads)

    def discard_stale_loads(self) -> None:
        """Mark ended stale loads as failed, before a step. The scheduler frees their blocks."""
        scheduler, loading = self._scheduler, []
        for request in (request for request in self._stale_loads if not request.is_finished()):
            name = request.request_id
            if scheduler.deferred_loads.pop(name, None) is not None:  # It has not begun.
                scheduler.finished_recving_kv_req_ids.add(name)
            if name in scheduler.finished_recving_kv_req_ids:
                scheduler.failed_recving_kv_req_ids.add(name)
                request.num_computed_tokens = 0
                self._move(request, self.identity.salt)
            else:
                loading.append(request)
        self._stale_loads = loading

    def _move(self, request: Request, salt: str) -> None:
        """Give the request a new salt. A connector may remember hits under its old hashes."""
        scheduler = self._scheduler
        names = [name for name, _ in connectors.configured(scheduler.vllm_config)]
        is_new = request.status == RequestStatus.WAITING and not request.num_preemptions
        is_new &= request not in scheduler.deferred_waiting
        # Mooncake's store looks up a request as it arrives.
        request.has_failed_kv_load |= not is_new or "MooncakeStoreConnector" in names
        add_salt(request, salt)

    def _unfinished(self) -> list[Request]:
        return [r for r in self._scheduler.requests.values() if not r.is_finished()]

    def _holders(self) -> list[Request]:
        """The running requests, then idle streaming sessions and those whose blocks have come."""
        loading = RequestStatus.WAITING_FOR_REMOTE_KVS
        parked = [r for r in self._scheduler.kv_holding_waiting if r.status != loading]
        return [*self._scheduler.running, *(r for r in parked if r.num_computed_tokens)]

    def _preempt(self, requests: list[Request]) -> None:
        scheduler, now = self._scheduler, time.monotonic()
        for request in reversed(requests):  # Each goes to the front of the queue.
            if (status := request.status) == RequestStatus.RUNNING:
                scheduler.running.remove(request)
            else:
                scheduler.kv_holding_waiting.remove_request(request)
                scheduler._unreserve_parked(request)
                request.status = RequestStatus.RUNNING
            scheduler._preempt_request(request, now, drop_stale_output=True)
            if status == RequestStatus.WAITING_FOR_STREAMING_REQ:
                request.status = status


def _needs_the_encoder(request: Request) -> bool:
    return request.has_encoder_inputs and request.num_computed_tokens < request.num_prompt_tokens
