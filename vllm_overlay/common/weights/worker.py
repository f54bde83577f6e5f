"""A worker's listeners, and the RPCs by which the engine reaches them.

A failure goes back as a verdict, never as an exception, so that the ranks stay in step.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn
from vllm.distributed import get_dp_group, get_pcp_group, get_pp_group, get_tp_group
from vllm.logger import init_logger

from vllm_overlay.common.weights.identity import digest
from vllm_overlay.common.weights.listener import Listener, Verdict

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm." + __name__)

ASLEEP = 'The weights are asleep. Call wake_up(tags=["weights"]) first.'
HALF_LOADED = "A weight update is unfinished: some layers wait for finalize_layerwise_reload."
# Our entry in Worker._incomplete_weight_updates, which the readiness probe reads.
_INCOMPLETE = "refused"
_Value = TypeVar("_Value")


@dataclass
class _State:
    listeners: list[Listener] = field(default_factory=list)
    # The engine may not know: verl sends `sleep` and `wake_up` straight to the workers.
    asleep: set[str] = field(default_factory=set)
    discarded: bool = False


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
    """Of this engine's weights, at the last look. Every rank must call this."""
    prints = [listener.fingerprint() for listener in _state(worker).listeners]
    own = digest(prints) if is_known and None not in prints else None
    digests = _gathered(own, across_engines=False)
    return None if None in digests else digest(digests)


def _look(worker: "Worker", due: Verdict) -> Verdict:
    """This rank's verdict, on top of what is due. Only a look at the weights ends a failure."""
    state = _state(worker)
    if _is_out_of_sight(worker):
        return replace(due, blocked=True)
    if _is_half_loaded(worker):
        return replace(due, failure=due.failure or HALF_LOADED)
    verdicts = [replace(due, failure=None), Verdict(blocked=bool(state.asleep))]
    for listener in state.listeners:
        try:
            verdicts.append(listener.look(worker))
        except Exception as error:
            verdicts.append(_failed(error))
    return Verdict.merge(verdicts)


def _is_out_of_sight(worker: "Worker") -> bool:
    return weights_are_asleep(worker) or getattr(worker, "_weight_update_active", False)


# The engine sends the rest as RPCs.


def is_listening(worker: "Worker") -> bool:
    return bool(_state(worker).listeners)


def report(worker: "Worker", across_engines: bool, due: Verdict) -> tuple[Verdict, str | None]:
    """The verdict of all ranks and the weights' digest, the same on each."""
    verdict = _agree(_look(worker, due), across_engines)
    return verdict, digest_of_all_ranks(worker, not _is_out_of_sight(worker))


def on_any_rank(worker: "Worker", here: bool) -> bool:
    return _agree(Verdict(blocked=here), across_engines=False).blocked


def accept(worker: "Worker", verdict: Verdict) -> None:
    for listener in _state(worker).listeners:
        listener.accept(worker, verdict)


def rebuild(worker: "Worker", across_engines: bool, verdict: Verdict) -> str | None:
    """Returns the failure of any rank."""
    from vllm.v1.worker.gpu.warmup import _remove_all_requests

    runner, outcome = worker.model_runner, Verdict()
    with torch.inference_mode(), runner.eplb.suppress():
        for listener in _state(worker).listeners:
            try:
                _remove_all_requests(runner)  # The preempted ones still hold their slots.
                listener.rebuild(worker, verdict)
            except Exception as error:
                outcome = _failed(error)
    return _agree(outcome, across_engines).failure


def refuse(worker: "Worker", failure: str | None) -> None:
    """While any rank has a failure, none is ready."""
    if failure is None:
        worker._incomplete_weight_updates.discard(_INCOMPLETE)
        return
    worker._incomplete_weight_updates.add(_INCOMPLETE)
    for listener in _state(worker).listeners:
        listener.refuse(worker)


def _is_half_loaded(worker: "Worker") -> bool:
    """A layerwise reload keeps a layer's tensors on the meta device until it has them all."""
    from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

    waiting = {layer for layer, info in LAYERWISE_INFO.items() if info.kernel_tensors is not None}
    return bool(waiting) and any(not waiting.isdisjoint(m.modules()) for m in models(worker))


def _agree(verdict: Verdict, across_engines: bool) -> Verdict:
    return Verdict.merge(_gathered(verdict, across_engines))


def _gathered(value: _Value, across_engines: bool) -> list[_Value]:
    groups, values = [get_tp_group(), get_pcp_group(), get_pp_group()], [value]
    for group in [*groups, get_dp_group()] if across_engines else groups:
        if group.world_size > 1:
            parts = [values] * group.world_size
            torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
            values = [each for part in parts for each in part]
    return values


def _failed(error: Exception) -> Verdict:
    logger.error("This worker cannot serve its new weights.", exc_info=error)
    return Verdict(str(error) or repr(error))


def _state(worker: "Worker") -> _State:
    worker = vars(worker).get("worker", worker)  # A function that is sent gets vLLM's wrapper.
    state = getattr(worker, "_weight_listeners", None)  # Upstream's tests use mocks for workers.
    if not isinstance(state, _State):
        state = worker._weight_listeners = _State()
    return state
