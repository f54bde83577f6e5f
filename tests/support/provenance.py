"""vLLM's real engine core, whose forward pass only notes which weights wrote each token's KV.

The scheduler, the watch, the listeners and the weights are the real ones. A connector keeps
blocks by their hashes, and holds them for some steps as it loads and sends.
"""

import math
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import suppress

from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.v1.engine import FinishReason
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_overlay.common import weights
from vllm_overlay.common.weights import contents
from vllm_overlay.common.weights.watch import State

BLOCK, DELAY = 16, 3
TRANSFER = {"kv_connector": "SlowStore", "kv_connector_module_path": __name__}
TRANSFER |= {"kv_role": "kv_both", "kv_connector_extra_config": {"keyed_by_block_hash": True}}
# The first three share a block. The third holds the second's answer, which is all fours.
PROMPTS = [[5] * 20, [5] * 16 + [6] * 13, [5] * 16 + [6] * 13 + [4] * 6, [8] * 3]


class SlowStore(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.stored, self.loads, self.sends, self.cache = {}, {}, {}, {}

    def get_num_new_matched_tokens(self, request, computed):
        hashes = request.block_hashes[: (request.num_tokens - 1) // BLOCK]
        found = next((i for i, key in enumerate(hashes) if key not in self.stored), len(hashes))
        return (tokens := max(0, found * BLOCK - computed)), tokens > 0

    def update_state_after_alloc(self, request, blocks, tokens):
        if tokens:
            pairs = [*zip(blocks.get_block_ids()[0], request.block_hashes, strict=False)]
            self.loads[request.request_id] = [DELAY, pairs[-tokens // BLOCK :]]

    def request_finished(self, request, blocks):
        if request.request_id in self.loads or not blocks:
            return False, None
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        for block, key in zip(blocks[: computed // BLOCK], request.block_hashes, strict=False):
            self.stored[key] = [self.cache.get((block, slot)) for slot in range(BLOCK)]
        self.sends[request.request_id] = [DELAY, []]
        return True, None

    def poll(self):
        done = []
        for transfers in (self.sends, self.loads):
            for transfer in transfers.values():
                transfer[0] -= 1
            done.append({name for name, (left, _) in transfers.items() if not left})
            for block, key in (pair for name in done[-1] for pair in transfers.pop(name)[1]):
                self.cache.update(((block, slot), by) for slot, by in enumerate(self.stored[key]))
        return KVConnectorOutput(finished_sending=done[0], finished_recving=done[1])

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


class Scenario:
    """Its public methods are the events. They may come in any order."""

    def __init__(self, llm):
        self._core = core = llm.llm_engine.engine_core.engine_core
        self._scheduler, self._store = core.scheduler, core.scheduler.connector
        self._executor, self._worker = core.model_executor, core.model_executor.driver_worker.worker
        self._executor.execute_model = self._forward
        self._executor.sample_tokens = lambda *_, non_block=False: self._answer(non_block)
        self._worker.sleep = lambda level=1: weights.before_sleep(self._worker, level)
        self._worker.wake_up = lambda tags=None: weights.after_wake_up(self._worker, tags)
        self._names, self._statistics, self._is_spoilt = 0, 0, False
        self._kept, self._may_fail, self._open = set(), set(), set()
        self.seen = Counter()
        self.update(0, 1)

    def keep_a_step_in_flight(self):
        """As async scheduling does, which vLLM's CPU platform turns off."""
        core = self._core
        core.batch_queue, core.batch_queue_size = core.batch_queue or deque(maxlen=2), 2
        core._weight_watch._step = core.step_with_batch_queue

    def measures(self, does):
        """Whether a listener measures again after each update."""
        contents._listener(self._worker).callbacks[:] = [self._measure] * does

    def request(self, prompt, streams):
        self._names += 1
        self._add(name := str(self._names), PROMPTS[prompt], streams)
        self._open.add(name)
        self._may_fail |= {name} if self._is_spoilt else set()

    def next_turn(self):
        for request in list(self._scheduler.requests.values()):
            idle = request.status == RequestStatus.WAITING_FOR_STREAMING_REQ
            if idle and request.num_tokens < 45:
                self._add(request.request_id, [9], streams=True)

    def step(self, count):
        for _ in range(count):
            self.seen[self._core._weight_watch.state.name] += 1
            outputs, _ = self._core.step_fn()
            for output in (o for each in (outputs or {}).values() for o in each.outputs):
                if output.finish_reason == FinishReason.ERROR:
                    assert output.request_id in self._may_fail, "an update ended a request"
                if output.finish_reason is not None:
                    self._open.discard(output.request_id)

    def update(self, seed, scale):
        """By a trainer's own call, or with no call at all while the engine is paused."""
        if self._executor.is_sleeping:
            return
        paused = self._core.is_scheduler_paused()
        (self._executor if paused else self._core).collective_rpc(
            "write_weights", args=(seed, scale)
        )
        self._weights, self._is_spoilt = (seed, scale), False
        self._may_fail |= self._open if self._core._weight_watch.failure and paused else set()

    def refresh(self):
        with suppress(weights.WeightsError):
            self._core.collective_rpc("refresh_host_scales")

    def spoil(self):
        if not self._executor.is_sleeping:
            self._core.collective_rpc("write_scale", args=("_k_scale", math.nan))
            self._is_spoilt = True
            self._may_fail |= self._scheduler.requests.keys()

    def pause(self, clear_cache):
        with suppress(RuntimeError):  # As in stock, blocks that are held cannot be cleared.
            self._core.pause_scheduler("keep", clear_cache, reset_connector=True)
        self._kept |= {r.request_id for r in self._holders()}

    def sleep(self):
        self.pause(clear_cache=True)
        if not (self._scheduler.get_kv_cache_usage() or self._core.batch_queue):
            self._executor.sleep(1)
            self._store.cache.clear()

    def resume(self):
        self._core.wake_up() if self._executor.is_sleeping else self._core.resume_scheduler()

    def finish(self):
        """Whatever has happened, good weights end it, and every request gets its answer."""
        self.resume()
        self.update(*self._weights)
        self.request(3, streams=False)
        self.step(60)
        assert not self._open
        self._core.abort_requests([*self._scheduler.requests])
        self.request(3, streams=False)
        self.step(20)
        assert self._core._weight_watch.state is State.SERVING
        assert not self._scheduler.requests and not self._scheduler.get_kv_cache_usage()

    def _add(self, name, prompt, streams):
        options = SamplingParams(max_tokens=9, ignore_eos=True)
        hasher = self._core.request_block_hasher
        self._core.add_request(
            Request(name, [*prompt], options, None, block_hasher=hasher, resumable=streams)
        )

    def _holders(self):
        return [r for r in self._scheduler.requests.values() if r.num_computed_tokens]

    def _measure(self, worker):
        """As DotCache does: it writes into the first block, and changes how all are read."""
        assert not self._scheduler.running
        self._statistics += 1
        self._store.cache.update(((1, slot), None) for slot in range(BLOCK))

    def _forward(self, step, non_block=False):
        cache, sampled = self._store.cache, []
        writer = (*self._weights, self._statistics)
        for name, count in step.num_scheduled_tokens.items():
            assert not (self._is_spoilt or self._executor.is_sleeping)
            request = self._scheduler.requests[name]
            (blocks,) = self._scheduler.kv_cache_manager.get_block_ids(name)
            slots = [(blocks[i // BLOCK], i % BLOCK) for i in range(request.num_computed_tokens)]
            for by in (cache.get(slot) for slot in slots[:-count]):
                # Kept blocks may be of other weights, but not of other scales or statistics.
                assert by == writer or (name in self._kept and by and by[1:] == writer[1:]), name
                self.seen["a kept token" if by != writer else "a cached token"] += 1
            cache.update(dict.fromkeys(slots[-count:], writer))
            sampled.append([4] * (len(slots) >= request.num_tokens))
        self.seen["a stale load"] += self._core._weight_watch.cache.has_stale_loads()
        self._output = ModelRunnerOutput(
            [*step.num_scheduled_tokens], sampled, kv_connector_output=self._store.poll()
        )
        return self._answer(non_block)

    def _answer(self, non_block):
        (future := Future()).set_result(self._output)
        return future if non_block else self._output


def play(llm, events):
    scenario = llm.scenario = getattr(llm, "scenario", None) or Scenario(llm)
    for name, *arguments in [*events, ("finish",)]:
        getattr(scenario, name)(*arguments)
    return scenario.seen
