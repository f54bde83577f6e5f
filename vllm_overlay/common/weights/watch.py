"""An engine's part in an update, as one state machine. `State` has the transitions."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from vllm_overlay.common.errors import WeightsError
from vllm_overlay.common.weights import worker
from vllm_overlay.common.weights.cache import Cache
from vllm_overlay.common.weights.identity import Identity, unique
from vllm_overlay.common.weights.listener import UpdateStatus

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = init_logger("vllm." + __name__)

Outputs = dict[int, EngineCoreOutputs]
StepFn = Callable[[], tuple[Outputs | None, bool]]

# Under traffic, steps run between the calls of one update. Its capture waits for so many steps
# without a call. A count, not a time, so that engines under torchrun decide alike.
QUIET_STEPS = 32


class State(Enum):
    """The watch's states. From each, a call that may have written weights leads to DIRTY."""

    # Steps are upstream's.
    SERVING = auto()
    # The workers check their weights before the next forward. Then: any of the next four.
    DIRTY = auto()
    # Requests end with an error.
    FAILED = auto()
    # Some layers have no weights yet. Requests wait.
    HALF_LOADED = auto()
    # The weights are asleep, lost or being sent. What requests write, no others find.
    UNKNOWN = auto()
    # The step in flight ends, and then the cache gets the new identity. Then: PENDING.
    SWITCHING = auto()
    # Requests are served rightly, while a capture, a measurement or an old load is still to
    # come. Then: SERVING, or FAILED.
    PENDING = auto()


class Watch:
    def __init__(self, engine: "EngineCore", step: StepFn, digest: str | None) -> None:
        """Start from the first weights' `digest`, which is None if no listener rebuilds."""
        self._engine, self._step, self.cache = engine, step, Cache(engine)
        parallel, rebuilds = engine.vllm_config.parallel_config, digest is not None
        # Data-parallel engines of an MoE model get RPCs one by one, but run each forward together.
        self._is_moe_dp = hasattr(engine, "dp_group")
        self.in_lockstep = rebuilds and self._is_moe_dp
        # As under torchrun: one program drives a data-parallel engine on each rank.
        self._has_own_loop = hasattr(engine, "input_queue")
        self.is_spmd_dp = rebuilds and parallel.data_parallel_size > 1 and not self._has_own_loop
        self._is_external_launcher = (
            rebuilds and parallel.distributed_executor_backend == "external_launcher"
        )

        self.state = State.SERVING
        self._due = UpdateStatus()
        self._seen = digest  # At the last check that found weights.
        self._never_updated_from = digest
        self._experts = ""  # Stands for what the digest leaves out.
        self._keep = False  # The caller has paused, and left its requests their blocks.
        self._is_isolated = False
        self._failed_rebuild: str | None = None
        self._announced: str | None = None
        self._steps_to_wait = 0

    @property
    def failure(self) -> str | None:
        reason = self._due.failure or self._failed_rebuild
        return reason and f"{reason} The engine refuses requests until a weight update succeeds."

    def raise_if_failed(self) -> None:
        if self.failure:
            raise WeightsError(self.failure)

    def mark_dirty(self) -> None:
        self.state = State.DIRTY
        self._steps_to_wait = QUIET_STEPS if self._engine.scheduler.has_unfinished_requests() else 0

    def note_update(self) -> None:
        """Note a whole update, after which engines agree whatever weights each began with."""
        self._never_updated_from = None
        if self._engine.vllm_config.parallel_config.enable_eplb:
            self._experts = unique()

    def sync_dirty(self) -> None:
        """Share the dirty mark under torchrun, where an RPC may have gone to one rank's engine."""
        idle = self._is_external_launcher and not self._engine.scheduler.has_unfinished_requests()
        if idle and self._rpc(worker.on_any_rank, self.state is State.DIRTY):
            self.mark_dirty()

    def step(self) -> tuple[Outputs | None, bool]:
        if self.state is State.SERVING or not self._will_run_the_model():
            return self._step()
        self._steps_to_wait = max(0, self._steps_to_wait - 1)
        self._advance(together=False, ready=True)
        # In the caller's own process, nobody could finish the update while a request waits.
        waits = self.state is State.HALF_LOADED and self._has_own_loop
        if waits or (self._has_step_in_flight() and self._waits_for_that_step()):
            with self._scheduling_nothing():
                return self._step()
        if self.failure and (outputs := self._end_requests()):
            return outputs, False
        is_unknown = self.state is State.UNKNOWN and not self._is_isolated
        if is_unknown and self._engine.scheduler.has_unfinished_requests():
            self.cache.switch_to(replace(self.cache.identity, weights=unique()), keep=True)
            self._is_isolated, self._never_updated_from = True, None
        if self._due.stale_graphs and not self.failure:
            logger.warning_once(
                "The weights changed while this engine was not paused. It runs without CUDA graphs "
                "until it can capture them. Pause for an update, and resume, to avoid this."
            )
        self.cache.discard_stale_loads()
        return self._step()

    def advance(self) -> None:
        self._advance(together=False, ready=not self._engine.is_scheduler_paused())

    def advance_after_update(self) -> None:
        self._steps_to_wait = 0
        self._advance(self.is_spmd_dp, ready=not self._engine.is_scheduler_paused())

    def advance_at_resume(self) -> None:
        self.state, self._steps_to_wait = State.DIRTY, 0
        if self.in_lockstep:
            self.sync_dp_ranks(ready=True)
        else:
            self._advance(self.is_spmd_dp, ready=True)

    def sync_dp_ranks(self, ready: bool) -> None:
        """Rebuild on all lockstep engines, if any has to and all can. Each must call this."""
        engine = self._engine
        self._advance(together=False, ready=False)
        ready = ready and self._can_run() and engine.deferred_step is None
        due = UpdateStatus() if self.state is State.FAILED else self._due
        mine = [due.stale_graphs, due.stale_weights, self._has_kept_blocks(), not ready]
        flags = torch.tensor(mine, dtype=torch.int32, device="cpu")
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX, group=engine.dp_group)
        stale_graphs, stale_weights, someone_keeps, someone_cannot = map(bool, flags.tolist())
        stale_weights &= not someone_keeps
        if someone_cannot or not (stale_graphs or stale_weights):
            return
        while self._has_step_in_flight():
            with self._scheduling_nothing():
                engine._process_engine_step()
        self._advance(together=False, ready=False)
        self._rebuild(UpdateStatus(stale_graphs=stale_graphs, stale_weights=stale_weights), False)
        self.state = State.FAILED if self.failure else State.PENDING
        self._advance(together=False, ready=False)

    def _advance(self, together: bool, ready: bool) -> None:
        """Go as far as is possible now. `together`: all engines of one program are in this call."""
        if self.state is State.DIRTY:
            self.state = self._check(together)
        if self.state is State.SWITCHING:
            self.state = self._switch()
        if self.state is State.PENDING:
            self.state = self._finish_pending(together, ready)
        if (failure := self.failure) != self._announced:
            if failure:
                logger.error("%s", failure)
            self._rpc(worker.refuse, failure)
            self._announced = failure

    def _check(self, together: bool) -> State:
        # Engines that are together must all rebuild or all wait.
        due = replace(self._due, blocked=together and self._has_step_in_flight())
        self._due, digest = self._rpc(worker.report, together, due)
        if self._due.failure:
            return State.HALF_LOADED if self._due.failure == worker.HALF_LOADED else State.FAILED
        if digest is None:
            return State.FAILED if self.failure else State.UNKNOWN
        self._seen, self._is_isolated = digest, False
        if digest != self._never_updated_from:
            self._never_updated_from = None
        if self._identity() != self.cache.identity:
            readable = not (self._due.stale_pages or self._due.stale_graphs)
            self._keep = readable and self._engine.is_scheduler_paused()
        return State.SWITCHING

    def _switch(self) -> State:
        if (identity := self._identity()) != self.cache.identity:
            if self._has_step_in_flight() and not self._keep:
                return State.SWITCHING
            self.cache.switch_to(identity, keep=self._keep)
        self._rpc(worker.accept, self._due)
        self._due = replace(self._due, stale_host_copies=False, stale_pages=False)
        return State.PENDING

    def _finish_pending(self, together: bool, ready: bool) -> State:
        ready = ready and not self._has_step_in_flight() and (together or not self._has_peers())
        if ready and (work := self._work_for_now()):
            self._rebuild(work, together)
            if self.failure:
                return State.FAILED
        if self._due.stale_graphs or self._due.stale_weights or self.cache.has_stale_loads():
            return State.PENDING
        return State.SERVING

    def _rebuild(self, work: UpdateStatus, together: bool) -> None:
        """Capture or measure again. What fails stays due, and is retried after the next check."""
        if work.stale_weights:  # Measuring overwrites blocks, and changes how pages are read.
            identity = self.cache.identity
            self.cache.switch_to(
                replace(identity, measurements=identity.measurements + 1), keep=False
            )
        else:
            self.cache.preempt_all()  # A capture takes their places in the workers.
        self._failed_rebuild = self._rpc(worker.rebuild, together, work)
        done = not self._failed_rebuild
        self._due = replace(
            self._due,
            stale_graphs=not done if work.stale_graphs else self._due.stale_graphs,
            stale_weights=not done if work.stale_weights else self._due.stale_weights,
        )

    def _identity(self) -> Identity:
        weights = "" if self._never_updated_from else f"{self._seen}{self._experts}"
        return replace(self.cache.identity, weights=weights)

    def _work_for_now(self) -> UpdateStatus | None:
        """Choose what to rebuild. A measurement can wait, so it spares kept and loading blocks.

        Engines with peers must all decide alike, and so do not consider their own blocks.
        """
        graphs, measure = self._due.stale_graphs, self._due.stale_weights
        if not self._failed_rebuild:
            graphs &= not self._steps_to_wait
            measure &= self._has_peers() or not (self._has_kept_blocks() or self.cache.is_loading())
        if self._can_run() and (graphs or measure):
            return UpdateStatus(stale_graphs=graphs, stale_weights=measure)
        return None

    def _has_kept_blocks(self) -> bool:
        return self._keep and self.cache.is_in_use()

    def _waits_for_that_step(self) -> bool:
        if self.state is State.PENDING and not self.failure:
            return bool(not self._has_peers() and self._work_for_now())
        return self.state not in (State.SERVING, State.UNKNOWN)

    def _end_requests(self) -> Outputs:
        error = RequestError(code="stale_weights", message=self.failure, retryable=True)
        outputs: Outputs = defaultdict(EngineCoreOutputs)
        for request in self._engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED):
            name, theirs = request.request_id, outputs[request.client_index]
            end = EngineCoreOutput(name, [], finish_reason=FinishReason.ERROR, error=error)
            theirs.outputs.append(end)
            theirs.finished_requests = {name, *(theirs.finished_requests or ())}
        return dict(outputs)

    def _has_peers(self) -> bool:
        return self.in_lockstep or self.is_spmd_dp

    def _can_run(self) -> bool:
        return not (
            self._due.failure or self._due.blocked or self._engine.model_executor.is_sleeping
        )

    def _will_run_the_model(self) -> bool:
        """Whether a forward follows. An idle MoE engine still runs its experts for its peers."""
        for_peers = self._is_moe_dp and self._engine.engines_running
        return bool(for_peers or self._engine.scheduler.has_unfinished_requests())

    def _has_step_in_flight(self) -> bool:
        queued = (step.total_num_scheduled_tokens for _, step, _ in self._engine.batch_queue or ())
        return self._engine.deferred_step is not None or any(queued)

    @contextmanager
    def _scheduling_nothing(self) -> Iterator[None]:
        """Make steps only collect what is in flight."""
        scheduler = self._engine.scheduler
        # Not by its setter, which logs a line.
        before, scheduler._pause_state = scheduler.pause_state, PauseState.PAUSED_ALL
        try:
            yield
        finally:
            scheduler._pause_state = before

    def _rpc(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._engine.model_executor.collective_rpc(function, args=arguments)[0]
