"""A worker's listeners, and the RPCs by which the engine reaches them.

A failure goes back as a status, never as an exception, so that the ranks stay in step.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn
from vllm.distributed import get_dp_group, get_pcp_group, get_pp_group, get_tp_group
from vllm.logger import init_logger

from vllm_overlay.common.weights.identity import digest
from vllm_overlay.common.weights.listener import Listener, UpdateStatus

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm." + __name__)

ASLEEP = 'The weights are asleep. Call wake_up(tags=["weights"]) first.'
HALF_LOADED = "A weight update is unfinished: some layers wait for finalize_layerwise_reload."
# Our entry in Worker._incomplete_weight_updates, which the readiness probe reads.
_INCOMPLETE = "refused"
_Value = TypeVar("_Value")
_REFRESH_RPCS: list[str] = []


@dataclass
class _WorkerState:
    listeners: list[Listener] = field(default_factory=list)
    # The engine may not know: verl sends `sleep` and `wake_up` straight to the workers.
    asleep: set[str] = field(default_factory=set)
    discarded: bool = False
    page_format: str = ""


def add_refresh_rpc(name: str) -> None:
    """Declare, on import, a worker's method by which an outside writer ends its update."""
    _REFRESH_RPCS.append(name)


def set_page_format(worker: "Worker", name: str) -> None:
    """Name what else this worker's pages depend on. Only engines with that name share blocks."""
    _state(worker).page_format = name


def add_listener(worker: "Worker", listener: Listener) -> None:
    _state(worker).listeners.append(listener)


def listeners(worker: "Worker") -> list[Listener]:
    return _state(worker).listeners


def models(worker: "Worker") -> list[nn.Module]:
    """The target, and the draft if there is one."""
    draft = worker.get_draft_model()
    return [worker.get_model()] if draft is None else [worker.get_model(), draft]


def before_sleep(worker: "Worker", level: int) -> None:
    state = _state(worker)
    if level == 2 and "weights" not in state.asleep:
        state.discarded = True
        for listener in state.listeners:
            listener.before_discard(worker)
    state.asleep |= {"weights", "kv_cache"}


def after_wake_up(worker: "Worker", tags: list[str] | None) -> None:
    state = _state(worker)
    state.asleep = set() if tags is None else state.asleep - set(tags)
    if state.discarded and "weights" not in state.asleep:
        state.discarded = False
        for listener in state.listeners:
            listener.after_discard(worker)


def weights_are_asleep(worker: "Worker") -> bool:
    return "weights" in _state(worker).asleep


def digest_of_all_ranks(worker: "Worker", is_known: bool = True) -> str | None:
    """The digest of this engine's weights at the last check. Every rank must call this."""
    prints = [listener.fingerprint() for listener in _state(worker).listeners]
    own = digest(prints) if is_known and None not in prints else None
    digests = _all_gather(own, across_engines=False)
    return None if None in digests else digest(digests)


def _check(worker: "Worker", due: UpdateStatus) -> UpdateStatus:
    """This rank's status, on top of what is due. Only a check of the weights ends a failure."""
    state = _state(worker)
    if _weights_are_unavailable(worker):
        return replace(due, blocked=True)
    if _is_half_loaded(worker):
        return replace(due, failure=due.failure or HALF_LOADED)
    statuses = [replace(due, failure=None), UpdateStatus(blocked=bool(state.asleep))]
    for listener in state.listeners:
        try:
            statuses.append(listener.check(worker))
        except Exception as error:
            statuses.append(_failed(error))
    return UpdateStatus.merge(statuses)


def _weights_are_unavailable(worker: "Worker") -> bool:
    return weights_are_asleep(worker) or getattr(worker, "_weight_update_active", False)


# The engine sends the rest as RPCs.


def refresh_rpcs(worker: "Worker") -> list[str]:
    return _REFRESH_RPCS


def page_format(worker: "Worker") -> str:
    return _state(worker).page_format


def is_listening(worker: "Worker") -> bool:
    return bool(_state(worker).listeners)


def report(
    worker: "Worker", across_engines: bool, due: UpdateStatus
) -> tuple[UpdateStatus, str | None]:
    """The status of all ranks and the weights' digest, the same on each."""
    status = _merge_ranks(_check(worker, due), across_engines)
    return status, digest_of_all_ranks(worker, not _weights_are_unavailable(worker))


def on_any_rank(worker: "Worker", here: bool) -> bool:
    return _merge_ranks(UpdateStatus(blocked=here), across_engines=False).blocked


def accept(worker: "Worker", status: UpdateStatus) -> None:
    for listener in _state(worker).listeners:
        listener.accept(worker, status)


def rebuild(worker: "Worker", across_engines: bool, status: UpdateStatus) -> str | None:
    """Have each listener rebuild. Returns the failure of any rank."""
    from vllm.v1.worker.gpu.warmup import _remove_all_requests

    runner, outcome = worker.model_runner, UpdateStatus()
    with torch.inference_mode(), runner.eplb.suppress():
        for listener in _state(worker).listeners:
            try:
                _remove_all_requests(runner)  # The preempted ones still hold their slots.
                listener.rebuild(worker, status)
            except Exception as error:
                outcome = _failed(error)
    return _merge_ranks(outcome, across_engines).failure


def refuse(worker: "Worker", failure: str | None) -> None:
    """Set the worker's readiness. While any rank has a failure, none is ready."""
    if failure is None:
        worker._incomplete_weight_updates.discard(_INCOMPLETE)
        return
    worker._incomplete_weight_updates.add(_INCOMPLETE)
    for listener in _state(worker).listeners:
        listener.refuse(worker)


def _is_half_loaded(worker: "Worker") -> bool:
    """Whether a layerwise reload still keeps some layer's tensors on the meta device."""
    from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

    waiting = {layer for layer, info in LAYERWISE_INFO.items() if info.kernel_tensors is not None}
    return bool(waiting) and any(not waiting.isdisjoint(m.modules()) for m in models(worker))


def _merge_ranks(status: UpdateStatus, across_engines: bool) -> UpdateStatus:
    return UpdateStatus.merge(_all_gather(status, across_engines))


def _all_gather(value: _Value, across_engines: bool) -> list[_Value]:
    groups, values = [get_tp_group(), get_pcp_group(), get_pp_group()], [value]
    for group in [*groups, get_dp_group()] if across_engines else groups:
        if group.world_size > 1:
            parts = [values] * group.world_size
            torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
            values = [each for part in parts for each in part]
    return values


def _failed(error: Exception) -> UpdateStatus:
    logger.error("This worker cannot serve its new weights.", exc_info=error)
    return UpdateStatus(failure=str(error) or repr(error))


def _state(worker: "Worker") -> _WorkerState:
    worker = vars(worker).get("worker", worker)  # A function that is sent gets vLLM's wrapper.
    return vars(worker).setdefault("_weight_listeners", _WorkerState())
