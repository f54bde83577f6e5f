"""The hooks in the engine: the moments at which weights may have changed, or must be settled.

Any RPC may write weights, and so may anyone at all while the engine is paused. An RPC only leaves
the engine in doubt, which costs nothing. The doubt is settled at the next resume or step, or at
once after a call that is known to end an update. An engine with no listener has no `Watch` until
its first such update.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger

from vllm_overlay.common.errors import WeightsError
from vllm_overlay.common.weights import contents, worker
from vllm_overlay.common.weights.identity import Identity, add_salt
from vllm_overlay.common.weights.watch import Step, Watch

if TYPE_CHECKING:
    from vllm.v1.engine.core import DPEngineCoreProc, EngineCore
    from vllm.v1.engine.core_client import EngineCoreClient
    from vllm.v1.request import Request

logger = init_logger("vllm." + __name__)

_UPDATES = ("reload_weights", "finish_weight_update")
_OWN_CALLS = (*_UPDATES, "start_weight_update", "start_draft_weight_update", "refresh_host_scales")
_READINESS_PROBE = "has_incomplete_weight_update"
# After one rank has raised, the others may be waiting for it in a collective, for ever.
_PATIENCE_S = 30
# Lockstep engines that were updated without a pause wait for at most so many steps.
_MEETING_STEPS = 1024


def guard_steps(engine: "EngineCore", step: Step) -> Step:
    """At the end of start-up. With no listener, this returns the step as it is."""
    from vllm.v1.executor.abstract import Executor

    executor = engine.model_executor
    # Upstream's tests start engines on fake executors.
    if not (isinstance(executor, Executor) and any(executor.collective_rpc(worker.is_listening))):
        return step
    first_weights = executor.collective_rpc(contents.start_listening, args=(True,))[0]
    watch = engine._weight_watch = Watch(engine, step, first_weights)
    return watch.step


def salt_request(engine: "EngineCore", request: "Request") -> None:
    """Before the scheduler gets it."""
    watch = _watch(engine)
    add_salt(request, (watch.cache.identity if watch else _first_identity(engine)).salt)


def watches_rpcs(collective_rpc: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective_rpc)
    def call(
        engine: "EngineCore",
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        send = functools.partial(collective_rpc, engine, method, timeout, args, kwargs)
        if (watch := _watch(engine) or _watch_from_now(engine, method)) is None:
            return send()
        if method == _READINESS_PROBE:
            if watch.failure:  # A load balancer sends no request that would show the recovery.
                watch.settle_alone()
            return send()
        if method == "refresh_host_scales" and "weights" in engine.model_executor.sleeping_tags:
            raise WeightsError(worker.ASLEEP)

        watch.doubt()
        try:
            results = send()
        except TimeoutError:
            raise  # The workers would not answer us either.
        except Exception:
            _pass_over_late_errors(engine)
            raise
        if method in _UPDATES:
            watch.note_update()
        if _ends_an_update(method, args, kwargs or {}):
            watch.settle_after_update()
            watch.check()
        return results

    return call


def before_cache_reset(engine: "EngineCore") -> None:
    """A trainer in the engine's own process, such as TRL's, gives no other sign of its update."""
    if watch := _watch(engine):
        watch.doubt()
        if watch.is_one_of_many:  # Its peers would not meet it at a step.
            watch.settle_after_update()


def before_resume(engine: "EngineCore") -> None:
    if watch := _watch(engine):
        watch.settle_at_resume()


def meet_peers(engine: "DPEngineCoreProc", has_requests: bool) -> bool:
    """All lockstep engines pass here after the same step. Requests may arrive meanwhile."""
    if (
        (watch := _watch(engine))
        and watch.in_lockstep
        and (engine.step_counter == 1 or engine.step_counter % _meeting_steps(engine) == 0)
        and not engine.enable_fault_tolerance  # A peer may be gone.
    ):
        watch.settle_with_peers(ready=not engine.is_scheduler_paused())
        return has_requests or engine.scheduler.has_unfinished_requests()
    return has_requests


def check_serving(client: "EngineCoreClient") -> None:
    """Before a request to an engine in the caller's process, which can get the reason at once."""
    engine = getattr(client, "engine_core", None)
    if engine is not None and (watch := _watch(engine)):
        watch.share_doubt()
        watch.settle_alone()
        watch.check()


def _ends_an_update(method: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if method == "reload_weights":  # In kernel format, it may hold any part of the weights.
        return bool(args[2] if len(args) > 2 else kwargs.get("is_checkpoint_format", True))
    return method in ("finish_weight_update", "refresh_host_scales")


def _meeting_steps(engine: "DPEngineCoreProc") -> int:
    interval: int = engine.dp_sync_interval
    return interval * max(1, _MEETING_STEPS // interval)


def _pass_over_late_errors(engine: "EngineCore") -> None:
    """Raises nothing, since the caller needs the first error.

    The multiprocess executor stops reading at the first rank that failed. Later ranks' errors then
    surface one in each following RPC, and their replies stay behind: only rank 0's are reliable.
    """
    for _ in range(engine.vllm_config.parallel_config.world_size):
        try:
            engine.model_executor.collective_rpc(worker.is_listening, _PATIENCE_S)
            return
        except TimeoutError:
            return
        except Exception as error:
            logger.debug("Another rank failed too: %r", error)


def _watch_from_now(engine: "EngineCore", method: object) -> Watch | None:
    from vllm.v1.executor.abstract import Executor

    if method not in _OWN_CALLS or not isinstance(engine.model_executor, Executor):
        return None
    engine.model_executor.collective_rpc(contents.start_listening, args=(False,))
    watch = engine._weight_watch = Watch(engine, engine.step_fn, None)
    engine.step_fn = watch.step
    return watch


def _first_identity(engine: "EngineCore") -> Identity:
    config = getattr(engine, "vllm_config", None)  # Upstream's tests leave it out.
    return Identity.at_start_up(config) if config else Identity()


def _watch(engine: "EngineCore") -> Watch | None:
    return vars(engine).get("_weight_watch")
