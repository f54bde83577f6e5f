"""The scheduler's side of end states: a finished request's page joins the prefix cache."""

from math import gcd
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import get_reusable_prefix_length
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
    if not (manager.acts_at_boundaries and manager.coordinator.enable_partial_hash_hits):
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
        self._recurrent = [group for group in self._groups if isinstance(group, MambaManager)]
        self.interval = gcd(FOLD_INTERVAL, self._recurrent[0].block_size)
        # By request: whether it went on from an answer, or from a prompt. None if from neither.
        self._follows_answer: dict[str, bool | None] = {}
        # By block: the hash of a finished request's state, and whether that is its answer's.
        self._states: dict[int, tuple[bytes, bool]] = {}

    def admit(self, request: Request, hit: KVCacheBlocks | None) -> None:
        name = request.request_id
        if name not in self._follows_answer:
            if len(self._follows_answer) == self.rings:
                return
            blocks = hit.blocks[self._recurrent[0].kv_cache_group_id] if hit else []
            state = self._states.get(blocks[-1].block_id) if blocks else None
            is_known = state and state[0] == blocks[-1].block_hash
            self._follows_answer[name] = state[1] if state and is_known else None
        request.ending = Ending.of(request, self._manager.max_model_len, self._manager.block_size)

    def release(self, request: Request) -> list[KVCacheBlock]:
        """Returns the states that the chat's next turn will not need, judging by this turn."""
        ending, request.ending = request.ending, None
        if ending is None:
            return []
        follows_answer = self._follows_answer.pop(request.request_id)
        if request.status not in _ENDED:
            return []
        at_prompt, at_end = self._prompts_states(request), []
        length = ending.state_length(request.num_tokens, request.all_token_ids[-1], self.interval)
        if length and length <= len(request.block_hashes) * self._pool.hash_block_size:
            at_end = self._cache(request, length, is_tip=bool(follows_answer))
        for blocks in filter(None, (at_prompt, at_end)):
            self._states[blocks[0].block_id] = blocks[0].block_hash, blocks is at_end
        if follows_answer is None or not at_end:
            return []
        return at_prompt if follows_answer else at_end

    def _prompts_states(self, request: Request) -> list[KVCacheBlock]:
        pool, unit = self._pool, self._pool.hash_block_size
        tail = get_reusable_prefix_length(
            request.num_prompt_tokens, pool.num_hash_lookahead_tokens, unit
        )
        if tail <= request.shared_prefix_boundary:
            return []
        ids = [group.kv_cache_group_id for group in self._recurrent]
        return pool.get_cached_block(request.block_hashes[tail // unit - 1], ids) or []

    def _cache(self, request: Request, length: int, is_tip: bool) -> list[KVCacheBlock]:
        """Hash each group's last block. One that ends there is whole, and left to vLLM."""
        states = []
        for group in self._groups:
            index, inside = divmod(length, group.block_size)
            if not inside:
                continue
            block = group.req_to_blocks[request.request_id][index]
            self._pool.cache_partial_block(
                request, block, length, group.kv_cache_group_id, group.block_size
            )
            if not isinstance(group, MambaManager):  # The block has lost its shorter hashes.
                cache_prompt_boundaries(group, request, index, length)
                continue
            states.append(block)
            if is_tip:  # Then vLLM retires it two turns later.
                group._record_tip(request.request_id, block)
        return states
