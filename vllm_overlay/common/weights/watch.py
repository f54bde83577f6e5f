"""An engine's part in an update: it asks its workers, empties the cache, and refuses requests.

An update is settled in three stages, each of which waits until it can be done:
    look     the workers compare their weights with those they have served;
    accept   with no step in flight, a stale cache is emptied and stale graphs are dropped;
    rebuild  with all memory awake and all ranks ready, the listeners may run the model.
A forward may come before the last stage only where lockstep or traffic delays it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from vllm_overlay.common.errors import WeightsError
from vllm_overlay.common.weights import worker
from vllm_overlay.common.weights.listener import Verdict

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = init_logger("vllm." + __name__)

Outputs = dict[int, EngineCoreOutputs]
Step = Callable[[], tuple[Outputs | None, bool]]

# Under traffic, steps run between the calls of one update. Its capture waits for so many steps
# without a call. A count, not a time, so that engines under torchrun decide alike.
QUIET_STEPS = 32


class Watch:
    def __init__(self, engine: "EngineCore", step: Step) -> None:
        self._engine, self._step = engine, step
        # Data-parallel engines of an MoE model get RPCs one by one, but run each forward together.
        self._in_lockstep = hasattr(engine, "dp_group")
        # As under torchrun: one program drives a data-parallel engine on each rank.
        parallel = engine.vllm_config.parallel_config
        self.is_one_of_many = parallel.data_parallel_size > 1 and not hasattr(engine, "input_queue")
        self._is_launched = parallel.distributed_executor_backend == "external_launcher"

        self._busy = False  # Whether a step has anything to do here. It is all that serving reads.
        self._in_doubt = False
        self._due = Verdict()
        self._accepted = True
        # A rebuild that failed. The next look makes it due again, and only its success ends that.
        self._unbuilt = Verdict()
        self._announced: str | None = None
        self._steps_to_wait = 0

    @property
    def failure(self) -> str | None:
        reason = self._due.failure or self._unbuilt.failure
        return reason and f"{reason} The engine refuses requests until a weight update succeeds."

    def check(self) -> None:
        if self.failure:
            raise WeightsError(self.failure)

    def doubt(self) -> None:
        self._in_doubt = self._busy = True
        self._steps_to_wait = QUIET_STEPS if self._engine.scheduler.has_unfinished_requests() else 0

    def share_doubt(self) -> None:
        """Under torchrun each rank has an engine, and an RPC may have gone to only one."""
        idle = self._is_launched and not self._engine.scheduler.has_unfinished_requests()
        if idle and self._ask(worker.on_any_rank, self._in_doubt):
            self.doubt()

    def step(self) -> tuple[Outputs | None, bool]:
        if not (self._busy and self._will_run_the_model()):
            return self._step()
        self._steps_to_wait = max(0, self._steps_to_wait - 1)
        self._settle(together=False, ready=True)
        if self._has_step_in_flight() and (self.failure or self._waits_for_that_step()):
            with self._scheduling_nothing():
                return self._step()
        if self.failure and (outputs := self.end_requests()):
            return outputs, False
        if self._due.stale_graphs and not self.failure:
            logger.warning_once(
                "The scales changed while this engine was not paused. It runs without CUDA graphs "
                "until it can capture them. Pause for an update, and resume, to avoid this."
            )
        return self._step()

    def settle_alone(self) -> None:
        if self._busy:
            self._settle(together=False, ready=not self._engine.is_scheduler_paused())

    def settle_after_update(self) -> None:
        self._steps_to_wait = 0
        self._settle(self.is_one_of_many, ready=not self._engine.is_scheduler_paused())

    def settle_at_resume(self) -> None:
        self._in_doubt, self._steps_to_wait = True, 0
        if self._in_lockstep:
            self.settle_with_peers(ready=True)
        else:
            self._settle(self.is_one_of_many, ready=True)

    def settle_with_peers(self, ready: bool) -> None:
        """Every lockstep engine must call this. If any has to rebuild and all can, all do."""
        engine = self._engine
        self._settle(together=False, ready=False)
        ready = ready and self._can_run() and engine.deferred_step is None
        mine = [self._due.stale_graphs, self._due.stale_weights, not ready]
        flags = torch.tensor(mine, dtype=torch.int32, device="cpu")
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX, group=engine.dp_group)
        stale_graphs, stale_weights, someone_cannot = map(bool, flags.tolist())
        if someone_cannot or not (stale_graphs or stale_weights):
            return
        while self._has_step_in_flight():
            with self._scheduling_nothing():
                engine._process_engine_step()
        self._settle(together=False, ready=False)
        self._rebuild(Verdict(stale_graphs=stale_graphs, stale_weights=stale_weights), False)
        self._conclude()

    def end_requests(self) -> Outputs:
        error = RequestError(code="stale_scales", message=self.failure, retryable=True)
        outputs: Outputs = defaultdict(EngineCoreOutputs)
        for request in self._engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED):
            name, theirs = request.request_id, outputs[request.client_index]
            end = EngineCoreOutput(name, [], finish_reason=FinishReason.ERROR, error=error)
            theirs.outputs.append(end)
            theirs.finished_requests = {name, *(theirs.finished_requests or ())}
        return dict(outputs)

    def _settle(self, together: bool, ready: bool) -> None:
        """Go as far as is possible now. `together`: all engines of one program are in this call."""
        if self._in_doubt:
            self._look(together)
        in_flight = self._has_step_in_flight()
        if not (self._accepted or self._due.failure or (in_flight and self._due.stale_cache)):
            self._accept()
        ready = ready and not in_flight and (together or not self._has_peers())
        if ready and (work := self._work_for_now()):
            self._rebuild(work, together)
        self._conclude()

    def _look(self, together: bool) -> None:
        # Engines that are together must all rebuild or all wait.
        blocked = together and self._has_step_in_flight()
        due = Verdict.merge([self._due, replace(self._unbuilt, failure=None)])
        self._due = self._ask(worker.report, together, replace(due, blocked=blocked))
        self._in_doubt = self._accepted = False

    def _accept(self) -> None:
        if self._due.stale_cache and (failure := self._empty_cache()):
            self._due = replace(self._due, failure=failure)
            return
        self._ask(worker.accept, self._due)
        self._due, self._accepted = replace(self._due, stale_cache=False), True

    def _rebuild(self, work: Verdict, together: bool) -> None:
        scheduler, failure = self._engine.scheduler, None
        if work.stale_weights:
            failure = self._empty_cache()
        elif scheduler.get_request_counts()[0]:  # A capture takes their places in the workers.
            self._empty_cache(connector=False)  # Even where it fails, it has preempted them.
        if failure is None or self._has_peers():  # Those would wait for these workers.
            failure = self._ask(worker.rebuild, together, work) or failure
        if failure:
            self._unbuilt = Verdict.merge([replace(work, failure=failure), self._unbuilt])
        elif work.stale_weights or not self._unbuilt.stale_weights:
            self._unbuilt = Verdict()
        stale_graphs = self._due.stale_graphs and not work.stale_graphs
        self._due = replace(self._due, stale_graphs=stale_graphs, stale_weights=False)

    def _conclude(self) -> None:
        failure, due = self.failure, self._due
        if failure != self._announced:
            if failure:
                logger.error("%s", failure)
            self._ask(worker.refuse, failure)
            self._announced = failure
        self._busy = bool(failure or not self._accepted or due.stale_graphs or due.stale_weights)

    def _work_for_now(self) -> Verdict | None:
        stale_graphs = self._due.stale_graphs and not self._steps_to_wait
        if self._can_run() and (stale_graphs or self._due.stale_weights):
            return Verdict(stale_graphs=stale_graphs, stale_weights=self._due.stale_weights)
        return None

    def _empty_cache(self, connector: bool = True) -> str | None:
        """Running requests go back to the queue and are computed again. Returns what went wrong."""
        try:
            if self._engine.scheduler.reset_prefix_cache(True, reset_connector=connector):
                logger.info("Emptied the KV cache after a weight update.")
                if connector and self._engine.scheduler.get_kv_connector():
                    logger.warning_once(
                        "vLLM does not empty a KV connector's disk or network storage, and blocks "
                        "from the old weights can come back from there as hits. If you use such "
                        "storage, give requests a new cache_salt after each update."
                    )
                return None
            cause = "The KV connector kept its cache."
        except RuntimeError as error:
            cause = str(error)
        return (
            f"The weights have changed, but the KV cache could not be emptied. {cause} "
            "Let KV transfers end, then pause and resume the engine."
        )

    def _waits_for_that_step(self) -> bool:
        return self._due.stale_cache or bool(not self._has_peers() and self._work_for_now())

    def _has_peers(self) -> bool:
        return self._in_lockstep or self.is_one_of_many

    def _can_run(self) -> bool:
        return not (
            self._due.failure or self._due.blocked or self._engine.model_executor.is_sleeping
        )

    def _will_run_the_model(self) -> bool:
        """A lockstep engine with no request still lends its experts to its peers."""
        lends = self._in_lockstep and self._engine.engines_running
        return bool(lends or self._engine.scheduler.has_unfinished_requests())

    def _has_step_in_flight(self) -> bool:
        queued = (step.total_num_scheduled_tokens for _, step, _ in self._engine.batch_queue or ())
        return self._engine.deferred_step is not None or any(queued)

    @contextmanager
    def _scheduling_nothing(self) -> Iterator[None]:
        """A step then only collects what is in flight."""
        scheduler = self._engine.scheduler
        before = scheduler.pause_state
        scheduler.set_pause_state(PauseState.PAUSED_ALL)
        try:
            yield
        finally:
            scheduler.set_pause_state(before)

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._engine.model_executor.collective_rpc(function, args=arguments)[0]
