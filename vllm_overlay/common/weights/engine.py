"""The hooks in the engine: the moments at which weights may have changed, or must be checked.

Any RPC may write weights, and so may anyone while the engine is paused. An RPC only marks them
dirty, which costs nothing. They are checked at the next resume or step, or at once after a call
that ends an update. An engine with no listener has no `Watch` until its first update.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger

from vllm_overlay.common.errors import WeightsError
from vllm_overlay.common.weights import contents, worker
from vllm_overlay.common.weights.identity import Identity, add_salt
from vllm_overlay.common.weights.watch import StepFn, Watch

if TYPE_CHECKING:
    from vllm.v1.engine.core import DPEngineCoreProc, EngineCore
    from vllm.v1.engine.core_client import EngineCoreClient
    from vllm.v1.request import Request

logger = init_logger("vllm." + __name__)

_UPDATES = ("reload_weights", "finish_weight_update")
_UPDATE_STARTS = ("start_weight_update", "start_draft_weight_update")
_READINESS_PROBE = "has_incomplete_weight_update"
# After one rank has raised, the others may be waiting for it in a collective, for ever.
_RPC_TIMEOUT_S = 30
# Lockstep engines that were updated without a pause wait for at most so many steps.
_DP_SYNC_STEPS = 1024


def guard_steps(engine: "EngineCore", step: StepFn) -> StepFn:
    """Wrap the step, at the end of start-up. With no listener, this returns it as it is."""
    from vllm.v1.executor.abstract import Executor

    if not isinstance(executor := engine.model_executor, Executor):
        return step
    engine._refresh_rpcs = executor.collective_rpc(worker.refresh_rpcs)[0]
    engine._first_identity = Identity(executor.collective_rpc(worker.page_format)[0])
    if not any(executor.collective_rpc(worker.is_listening)):
        return step
    first_weights = executor.collective_rpc(contents.start_listening, args=(True,))[0]
    watch = engine._weight_watch = Watch(engine, step, first_weights)
    return watch.step


def salt_request(engine: "EngineCore", request: "Request") -> None:
    """Add the weights' identity to a request's hashes, before the scheduler gets it."""
    if _is_on(engine):
        watch = _watch(engine)
        identity = watch.cache.identity if watch else engine._first_identity
        add_salt(request, identity.salt)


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
                watch.advance()
            return send()
        is_refresh = method in engine._refresh_rpcs
        if is_refresh and "weights" in engine.model_executor.sleeping_tags:
            raise WeightsError(worker.ASLEEP)

        watch.mark_dirty()
        try:
            results = send()
        except TimeoutError:
            raise  # The workers would not answer us either.
        except Exception:
            _drain_late_errors(engine)
            raise
        if method in _UPDATES:
            watch.note_update()
        if is_refresh or _ends_an_update(method, args, kwargs or {}):
            watch.advance_after_update()
            watch.raise_if_failed()
        return results

    return call


def before_cache_reset(engine: "EngineCore") -> None:
    """Mark the weights dirty: a trainer in this process, such as TRL's, gives no other sign."""
    if watch := _watch(engine):
        watch.mark_dirty()
        if watch.is_spmd_dp:  # Its peers would not sync with it at a step.
            watch.advance_after_update()


def before_resume(engine: "EngineCore") -> None:
    if watch := _watch(engine):
        watch.advance_at_resume()


def sync_dp_ranks(engine: "DPEngineCoreProc", has_requests: bool) -> bool:
    """Sync lockstep engines, which all get here after one step. Requests may arrive meanwhile."""
    if (
        (watch := _watch(engine))
        and watch.in_lockstep
        and (engine.step_counter == 1 or engine.step_counter % _dp_sync_steps(engine) == 0)
        and not engine.enable_fault_tolerance  # A peer may be gone.
    ):
        watch.sync_dp_ranks(ready=not engine.is_scheduler_paused())
        return has_requests or engine.scheduler.has_unfinished_requests()
    return has_requests


def check_serving(client: "EngineCoreClient") -> None:
    """Raise at once, before a request is added, if an engine in this process would refuse it."""
    engine = getattr(client, "engine_core", None)
    if engine is not None and (watch := _watch(engine)):
        watch.sync_dirty()
        watch.advance()
        watch.raise_if_failed()


def _ends_an_update(method: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if method == "reload_weights":  # In kernel format, it may hold any part of the weights.
        return bool(args[2] if len(args) > 2 else kwargs.get("is_checkpoint_format", True))
    return method == "finish_weight_update"


def _dp_sync_steps(engine: "DPEngineCoreProc") -> int:
    interval: int = engine.dp_sync_interval
    return interval * max(1, _DP_SYNC_STEPS // interval)


def _drain_late_errors(engine: "EngineCore") -> None:
    """Read the other ranks' errors, and raise none: the caller needs the first.

    The multiprocess executor stops reading at the first rank that failed. Later ranks' errors then
    surface one in each following RPC, and their replies stay behind: only rank 0's are reliable.
    """
    for _ in range(engine.vllm_config.parallel_config.world_size):
        try:
            engine.model_executor.collective_rpc(worker.is_listening, _RPC_TIMEOUT_S)
            return
        except TimeoutError:
            return
        except Exception as error:
            logger.debug("Another rank failed too: %r", error)


def _watch_from_now(engine: "EngineCore", method: object) -> Watch | None:
    if not (_is_on(engine) and method in (*_UPDATES, *_UPDATE_STARTS, *engine._refresh_rpcs)):
        return None
    engine.model_executor.collective_rpc(contents.start_listening, args=(False,))
    watch = engine._weight_watch = Watch(engine, engine.step_fn, None)
    engine.step_fn = watch.step
    return watch


def _is_on(engine: "EngineCore") -> bool:
    """Whether the engine has started on real workers. Those of upstream's tests may not have."""
    return "_refresh_rpcs" in vars(engine)


def _watch(engine: "EngineCore") -> Watch | None:
    return vars(engine).get("_weight_watch")
