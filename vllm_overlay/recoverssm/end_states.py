"""The scheduler's side of end states: a finished request's page joins the prefix cache."""

from math import gcd
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request, RequestStatus

from vllm_overlay.common.prefix_matching import cache_prompt_boundaries
from vllm_overlay.recoverssm.ending import Ending
from vllm_overlay.recoverssm.ops.rings import FOLD_INTERVAL

if TYPE_CHECKING:
    from vllm.v1.executor import Executor
    from vllm.v1.worker.worker_base import WorkerBase

    from vllm_overlay.recoverssm.cache_manager import RecurrentCacheManager

logger = init_logger(f"vllm.{__name__}")

_ENDED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


def turn_on(manager: "RecurrentCacheManager", executor: "Executor") -> None:
    """Keep end states if a hit can end at each fold, and every worker has rings."""
    if not manager.has_fine_hits:
        return
    end_states = EndStates(manager, min(executor.collective_rpc(_count_rings)))
    if end_states.rings and end_states.interval % manager.block_pool.hash_block_size == 0:
        executor.collective_rpc(_leave_rings_to_the_scheduler)
        manager.end_states = end_states
        logger.info("Up to %d requests at a time keep a state at their end.", end_states.rings)


def _count_rings(worker: "WorkerBase") -> int:
    slots = worker.model_runner.model_state.slots
    return slots.pool.rings if slots.saved_conv_states else 0


def _leave_rings_to_the_scheduler(worker: "WorkerBase") -> None:
    worker.model_runner.model_state.slots.keeps_end_states = True


class EndStates:
    """Gives requests their `Ending`, and with it a ring, and hashes the pages of those that end."""

    def __init__(self, manager: "RecurrentCacheManager", rings: int) -> None:
        self.rings, self._manager, self._pool = rings, manager, manager.block_pool
        groups = manager.coordinator.single_type_managers
        self._groups = [group for group in groups if group.enable_caching]
        recurrent = next(group for group in self._groups if isinstance(group, MambaManager))
        self.interval = gcd(FOLD_INTERVAL, recurrent.block_size)
        self._holders: set[str] = set()

    def admit(self, request: Request) -> None:
        if len(self._holders) < self.rings or request.request_id in self._holders:
            self._holders.add(request.request_id)
            manager = self._manager
            request.ending = Ending.of(request, manager.max_model_len, manager.block_size)

    def release(self, request: Request) -> int:
        """Take the request's ring back. Returns the length of its end state, or 0."""
        ending, request.ending = request.ending, None
        self._holders.discard(request.request_id)
        if ending is None or request.status not in _ENDED:
            return 0
        length = ending.state_length(request.num_tokens, request.all_token_ids[-1], self.interval)
        if not length or length > len(request.block_hashes) * self._pool.hash_block_size:
            return 0
        for group in self._groups:
            index, inside = divmod(length, group.block_size)
            if not inside:  # The block is whole, and left to vLLM.
                continue
            block = group.req_to_blocks[request.request_id][index]
            self._pool.cache_partial_block(
                request, block, length, group.kv_cache_group_id, group.block_size
            )
            if not isinstance(group, MambaManager):  # The block has lost its shorter hashes.
                cache_prompt_boundaries(group, request, index, length)
        return length
