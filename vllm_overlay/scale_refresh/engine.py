"""The engine core's part in a warm update: the KV cache, the graphs, and refusing requests.

Weights change inside an RPC, so after each RPC the engine asks its workers for news, and acts on
one verdict for them all.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.config import CUDAGraphMode, ParallelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from vllm_overlay.scale_refresh import worker
from vllm_overlay.scale_refresh.refresh import ScaleError

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.core_client import EngineCoreClient
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm." + __name__)

# After one rank has raised, the others may be waiting for it in a collective, for ever.
_PATIENCE_S = 30


@dataclass
class _State:
    failure: str | None = None
    capture_due: bool = False


def settles_scales(collective_rpc: Callable[..., Any]) -> Callable[..., Any]:
    """Settle whatever an RPC did to the scales before its result goes back."""

    @functools.wraps(collective_rpc)
    def call(
        engine: "EngineCore", method: str | Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        if method == "refresh_host_scales" and "weights" in engine.model_executor.sleeping_tags:
            raise ScaleError('The weights are asleep. Call wake_up(tags=["weights"]) first.')
        try:
            results = collective_rpc(engine, method, *arguments, **keywords)
        except TimeoutError:
            raise  # The workers would not answer us either.
        except Exception:
            _settle_after_error(engine)
            raise
        _settle(engine)
        return results

    return call


def before_resume(engine: "EngineCore") -> None:
    """Capture the graphs that had to wait for the KV cache, or for the other engines."""
    if not _may_have_scales(engine) or engine.model_executor.is_sleeping:
        return
    with suppress(ScaleError):  # It is logged, and requests will be refused.
        _settle(engine)
    due = _state(engine).capture_due
    if not _in_lockstep(engine):
        _capture_if_possible(engine)
    elif ParallelConfig.has_unfinished_dp(engine.dp_group, due):  # An "or" over the engines.
        _capture(engine)


def refuse_requests(engine: "EngineCore") -> None:
    """After a failed refresh, end every request with the reason."""
    failure = _state(engine).failure
    if failure is None:
        return
    error = RequestError(code="stale_scales", message=_refusal(failure), retryable=True)
    for request in engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED):
        if _has_own_process(engine):
            engine._send_finish_outputs_to_client(
                [request.request_id], request.client_index, FinishReason.ERROR, error
            )


def check_serving(client: "EngineCoreClient") -> None:
    """An engine core in its caller's process has no way to end a request, so this raises."""
    engine = getattr(client, "engine_core", None)
    if engine is not None and (failure := _state(engine).failure):
        raise ScaleError(_refusal(failure))


def _settle_after_error(engine: "EngineCore") -> None:
    """Raises nothing, since the caller needs the first error.

    The multiprocess executor stops reading at the first rank that failed. Later ranks' errors then
    surface one in each following RPC, and their replies stay behind: only rank 0's are reliable.
    """
    for _ in range(engine.vllm_config.parallel_config.world_size):
        try:
            _settle(engine, _PATIENCE_S)
            return
        except (ScaleError, TimeoutError):
            return
        except Exception as error:
            logger.debug("Could not ask the workers about their scales: %r", error)


def _settle(engine: "EngineCore", timeout: float | None = None) -> None:
    rpc = engine.model_executor.collective_rpc
    if not _may_have_scales(engine):
        return
    if not any(reply is True for reply in rpc(worker.has_news, timeout)):
        return
    state = _state(engine)
    verdict = rpc(worker.report, args=(_is_one_of_many(engine),))[0]
    state.failure = verdict.failure
    if state.failure is None and verdict.stale_cache:
        state.failure = _empty_cache(engine)
    if state.failure is not None:
        rpc(worker.refuse, args=(state.failure,))
        refuse_requests(engine)
        raise ScaleError(_refusal(state.failure))

    if verdict.stale_graphs and _uses_graphs(engine.vllm_config):
        rpc(_release)  # At once, so that no delay of the capture can let an old graph run.
        state.capture_due = True
    rpc(worker.accept)
    _capture_if_possible(engine)


def _empty_cache(engine: "EngineCore") -> str | None:
    """Running requests go back to the queue and are computed again. Returns what went wrong."""
    if _has_own_process(engine):
        while engine.deferred_step is not None:  # Its sampling is still to come.
            engine._process_engine_step()
    try:
        if engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            logger.info("The scales have changed: emptied the KV cache.")
            return None
        cause = "The KV connector kept its cache."
    except RuntimeError as error:
        cause = str(error)
    return (
        f"The scales have changed, but the KV cache could not be emptied. {cause} "
        "Let KV transfers end, then call the RPC refresh_host_scales."
    )


def _capture_if_possible(engine: "EngineCore") -> None:
    if not _state(engine).capture_due:
        return
    if engine.model_executor.is_sleeping or (_in_lockstep(engine) and engine.is_scheduler_paused()):
        return  # No forward comes before `before_resume`.
    if _in_lockstep(engine) or engine.deferred_step is not None:
        # A capture would wait for ranks that wait for our next step, or overwrite a step's output.
        logger.warning(
            "The scales changed while this engine was running. It runs without CUDA graphs until "
            "it is paused and resumed. Pause before an update to avoid this."
        )
    else:
        _capture(engine)


def _capture(engine: "EngineCore") -> None:
    logger.info("The scales have changed: capturing CUDA graphs again.")
    if engine.scheduler.get_request_counts()[0]:  # A capture takes their places in the workers.
        engine.reset_prefix_cache(reset_running_requests=True)
    engine.model_executor.collective_rpc(_recapture)
    _state(engine).capture_due = False


def _release(gpu_worker: "Worker") -> None:
    from vllm_overlay.scale_refresh import graphs  # Too heavy for a process with no worker.

    graphs.release(gpu_worker)


def _recapture(gpu_worker: "Worker") -> None:
    from vllm_overlay.scale_refresh import graphs

    graphs.recapture(gpu_worker)


def _refusal(failure: str) -> str:
    return f"{failure} The engine refuses requests until a weight update succeeds."


def _may_have_scales(engine: "EngineCore") -> bool:
    # Upstream's tests pause and resume engines that have no config.
    return hasattr(engine, "vllm_config") and worker.may_have_scales(engine.vllm_config)


def _uses_graphs(config: VllmConfig) -> bool:
    mode = config.compilation_config.cudagraph_mode
    return not config.model_config.enforce_eager and mode != CUDAGraphMode.NONE


def _has_own_process(engine: "EngineCore") -> bool:
    return hasattr(engine, "output_queue")


def _in_lockstep(engine: "EngineCore") -> bool:
    """Data-parallel engines of an MoE model get RPCs one by one, but run each forward together."""
    return hasattr(engine, "dp_group")


def _is_one_of_many(engine: "EngineCore") -> bool:
    """As under torchrun: the same program drives an engine on each rank."""
    parallel = engine.vllm_config.parallel_config
    launched = parallel.distributed_executor_backend == "external_launcher"
    return not _has_own_process(engine) and (launched or parallel.data_parallel_size > 1)


def _state(engine: "EngineCore") -> _State:
    state: _State = vars(engine).setdefault("_scale_state", _State())
    return state
