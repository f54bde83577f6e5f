"""Which of a chat's cached states are evicted first.

A turn may leave four states, each as large as a few thousand tokens of attention. Under LRU alone
they would push other chats out. So only the state that the next turn is likely to hit keeps its
place, and the one that this turn hit, for a question that is edited or sent again.

States are named by their lengths in tokens, or between requests by their hashes.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import get_reusable_prefix_length
from vllm.v1.request import Request

_RENEWAL_STEPS = 32
_RECENT_TURNS = 32  # If so many in a row treat answers alike, a new chat is expected to as well.


@dataclass
class _Running:
    hit: int
    tail: int  # The state at its prompt's end.
    # Whether this chat's prompts repeat its answers. Templates that drop the reasoning do not.
    repeats_answers: bool | None = None
    is_first: bool = True
    expects_end_state: bool = False
    # The hit, if the previous turn left it. It is that turn's `kept`, which a fork empties.
    inherited: set[BlockHash | None] = field(default_factory=set)
    # The attention blocks in which such a hit ended, with their hashes. vLLM has copied them.
    copied: list[tuple[KVCacheBlock, bytes | None]] = field(default_factory=list)
    is_prefilled: bool = False


@dataclass
class _Finished:
    repeats_answers: bool | None
    answer: int  # Its answer's last state, or 0.
    answer_hash: BlockHash | None
    kept: set[BlockHash | None]
    inherited: set[BlockHash | None]
    is_extended: bool = False


class Eviction:
    def __init__(self, manager: KVCacheManager) -> None:
        self._pool, self._unit = manager.block_pool, manager.block_pool.hash_block_size
        groups = [each for each in manager.coordinator.single_type_managers if each.enable_caching]
        self._recurrent = [group for group in groups if isinstance(group, MambaManager)]
        self._attention = [group for group in groups if group not in self._recurrent]
        self._block_size = self._recurrent[0].block_size
        self._running: dict[str, _Running] = {}
        self._to_renew: deque[Request] = deque()
        self._recent: deque[bool | None] = deque([None], _RECENT_TURNS)
        # By the hash of the prompt's tail, so that a turn is found even if its states are gone.
        self._finished: OrderedDict[BlockHash | None, _Finished] = OrderedDict()

    def admit(self, request: Request, hit: int, blocks: KVCacheBlocks | None) -> None:
        """Find the chat's previous turn, and give up those of its states that were not hit."""
        lookahead = self._pool.num_hash_lookahead_tokens
        tail = get_reusable_prefix_length(request.num_prompt_tokens, lookahead, self._unit)
        if request.request_id in self._running or not tail:
            return
        turn = self._running[request.request_id] = _Running(hit, tail)
        earlier = reversed(request.block_hashes[: tail // self._unit - 1])
        if (previous := next(filter(None, map(self._finished.get, earlier)), None)) is None:
            turn.repeats_answers = self._recent[0] if len({*self._recent}) == 1 else None
            turn.expects_end_state = bool(request.ending)
            return
        turn.is_first, turn.repeats_answers = False, previous.repeats_answers
        if previous.answer:
            turn.repeats_answers = self._hash(request, previous.answer) == previous.answer_hash
            self._recent.append(turn.repeats_answers)
        turn.expects_end_state = bool(request.ending and previous.answer % self._block_size)
        if previous.is_extended:  # It is a shared prefix now, and left to LRU.
            previous.kept.clear()
            return
        states, state = previous.kept | previous.inherited, {self._hash(request, hit)}
        self.evict_first(states - state)
        previous.is_extended = True
        previous.kept = turn.inherited = states & state
        if blocks and turn.inherited:
            groups = (group for group in self._attention if hit % group.block_size)
            lasts = (blocks.blocks[group.kv_cache_group_id][-1] for group in groups)
            turn.copied = [(block, block.block_hash) for block in lasts]

    def after_prefill(self, request: Request) -> None:
        """Give up what the prefill has freed and the next turn will not need."""
        turn = self._running.get(request.request_id)
        if turn is None or turn.is_prefilled:
            return
        turn.is_prefilled = True
        self._serve_hit_from_copies(request, turn)
        if turn.inherited:
            self._pool.deprioritize_blocks(b for b, was in turn.copied if b.block_hash == was)
        self.evict_first(self._divide(request, turn, 0, turn.expects_end_state)[1])
        if turn.repeats_answers is False:
            self._to_renew.append(request)

    def new_step_starts(self) -> None:
        """A prompt's state is freed at once, and must not age while a long answer is written."""
        for _ in range(-(-len(self._to_renew) // _RENEWAL_STEPS)):
            request = self._to_renew.popleft()
            if turn := self._running.get(request.request_id):
                self._renew(self._hash(request, turn.tail))
                self._to_renew.append(request)

    def finish(self, request: Request, end_state: int) -> set[BlockHash | None]:
        """Call it before the request's blocks are freed, and `evict_first` on the result after."""
        turn = self._running.pop(request.request_id, None)
        if turn is None or request.num_computed_tokens < request.num_prompt_tokens:
            return set()
        if turn.is_prefilled:  # A block's longer hash has replaced its others.
            self._serve_hit_from_copies(request, turn)
        answer = end_state or self._boundary_in_answer(request, turn)
        kept, unlikely = self._divide(request, turn, answer, bool(end_state))
        if (key := self._hash(request, turn.tail)) in kept:
            self._renew(key)
        finished = _Finished(
            turn.repeats_answers, answer, self._hash(request, answer), kept, turn.inherited
        )
        if self._finished.pop(key, None):  # Any of this prompt's answers may be extended.
            finished.answer, finished.is_extended = 0, True
        self._finished[key] = finished
        if len(self._finished) > self._pool.num_gpu_blocks:
            self._finished.popitem(last=False)
        return unlikely

    def evict_first(self, states: Iterable[BlockHash | None]) -> None:
        self._pool.deprioritize_blocks([block for state in states for block in self._blocks(state)])

    def _divide(
        self, request: Request, turn: _Running, answer: int, has_end_state: bool
    ) -> tuple[set[BlockHash | None], set[BlockHash | None]]:
        """The turn's states that keep their place, and its others."""
        boundary = turn.tail // self._block_size * self._block_size
        kept = set() if turn.repeats_answers is False else {answer}
        if not (turn.repeats_answers and has_end_state):
            kept.add(turn.tail)
        if turn.is_first or boundary >= turn.hit + self._block_size:
            kept.add(boundary)  # For another question on a document.
        shared = max(turn.hit, request.shared_prefix_boundary)
        every = (boundary, turn.tail, self._boundary_in_answer(request, turn), answer)
        own = {self._hash(request, n): n in kept for n in every if n > shared}
        own.pop(None, None)
        return {state for state in own if own[state]}, {state for state in own if not own[state]}

    def _boundary_in_answer(self, request: Request, turn: _Running) -> int:
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        boundary = min(processed, request.num_tokens) // self._block_size * self._block_size
        return boundary if boundary > turn.tail else 0

    def _serve_hit_from_copies(self, request: Request, turn: _Running) -> None:
        for group in self._attention:
            index, inside = divmod(turn.hit, group.block_size)
            if inside and turn.copied:
                copy = group.req_to_blocks[request.request_id][index]
                self._pool.cache_partial_block(
                    request, copy, turn.hit, group.kv_cache_group_id, group.block_size
                )

    def _renew(self, state: BlockHash | None) -> None:
        queue, free = self._pool.free_block_queue, [b for b in self._blocks(state) if not b.ref_cnt]
        for block in free:
            queue.remove(block)
        queue.append_n(free)

    def _blocks(self, state: BlockHash | None) -> list[KVCacheBlock]:
        ids = ([group.kv_cache_group_id] for group in self._recurrent if state)
        return [block for one in ids for block in self._pool.get_cached_block(state, one) or ()]

    def _hash(self, request: Request, tokens: int) -> BlockHash | None:
        index = tokens // self._unit - 1
        return request.block_hashes[index] if 0 <= index < len(request.block_hashes) else None
