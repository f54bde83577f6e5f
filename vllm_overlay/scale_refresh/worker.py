"""The hooks in a worker. They tell its listener of updates, and the engine then asks that."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.logger import init_logger

from vllm_overlay.common.weights import worker as weights
from vllm_overlay.scale_refresh.draft import follow_target_scales
from vllm_overlay.scale_refresh.listener import ScaleListener
from vllm_overlay.scale_refresh.receive import finish_receive
from vllm_overlay.scale_refresh.refresh import (
    ScaleChange,
    ScaleError,
    checked_survey,
    refresh_host_scales,
)
from vllm_overlay.scale_refresh.survey import Key, survey

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm." + __name__)

weights.add_refresh_rpc("refresh_host_scales")


def may_have_scales(config: VllmConfig) -> bool:
    return (
        config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16")
        or config.quant_config is not None
        or config.speculative_config is not None
    )


def watch(worker: "Worker") -> None:
    """Note the scales that the KV cache and the first graphs are about to be built on."""
    if _listener(worker) is None and may_have_scales(worker.vllm_config):
        listener = worker._scale_listener = ScaleListener(worker)
        weights.add_listener(worker, listener)


def overwrites_weights(method: Callable[..., None]) -> Callable[..., None]:
    """Decorate a worker's own update. Success ends a failure, and breaking off may be one."""

    @functools.wraps(method)
    def update(worker: "Worker", *arguments: Any, **keywords: Any) -> None:
        listener = _listener(worker)
        try:
            method(worker, *arguments, **keywords)
        except Exception as error:
            if listener and (isinstance(error, ScaleError) or listener.differs(worker)):
                _fail(worker, listener, f"A weight update stopped halfway: {error!r}")
            raise
        if listener:
            listener.note_update()

    return update


def finish_outside_write(worker: "Worker") -> list[dict[str, Any]]:
    """The RPC for those who write the tensors themselves. Returns the target's changes."""
    if weights.weights_are_asleep(worker):
        raise ScaleError(weights.ASLEEP)
    listener, model = _listener(worker), worker.get_model()
    before = _host_floats(model)
    try:
        with set_current_vllm_config(worker.vllm_config):
            if listener:
                listener.parameters[0].apply_changes()
            finish_receive(model)
        worker.model_runner.on_target_weights_replaced()
    except Exception as error:
        if listener is None:
            raise
        _fail(worker, listener, str(error) if isinstance(error, ScaleError) else repr(error))
        return []
    refresh(worker)
    changes = (ScaleChange(*key, before[key], new) for key, new in _host_floats(model).items())
    return [change._asdict() for change in changes if change.new != change.old]


def refresh(worker: "Worker") -> None:
    """Refresh the target and the draft. Before `watch`, nothing else depends on their scales."""
    if listener := _listener(worker):
        listener.note_update()
        listener.check(worker)  # The engine's own check will find the same failure, if any.
        return
    target, *drafts = weights.models(worker)
    refresh_host_scales(target)
    for draft in drafts:  # One that shares nothing with the target may still hold dummy weights.
        (refresh_host_scales if follow_target_scales(draft, target) else checked_survey)(draft)


def has_pending_update(worker: "Worker") -> bool:
    """Whether an update has announced itself, and the engine has yet to accept it."""
    listener = _listener(worker)
    return listener is not None and listener.updated


def check_ready(worker: "Worker", scheduler_output: "SchedulerOutput") -> None:
    """Raise before a forward if the scales were updated behind the engine's back."""
    if not (has_pending_update(worker) and scheduler_output.total_num_scheduled_tokens):
        return
    status = worker._scale_listener.check(worker)
    if status.stale_host_copies:
        raise ScaleError(
            status.failure
            or "The scales have changed, but the KV cache and the CUDA graphs have not followed. "
            "Update weights through the engine's collective_rpc, not on the worker or executor."
        )
    worker._scale_listener.accept(worker, status)


def _fail(worker: "Worker", listener: ScaleListener, failure: str) -> None:
    logger.error("%s This worker serves nothing until an update succeeds.", failure)
    listener.note_failure(worker, failure)


def _host_floats(model: nn.Module) -> dict[Key, float]:
    return {key: getattr(owner, key[1]) for key, owner, _, _ in survey(model).floats}


def _listener(worker: "Worker") -> ScaleListener | None:
    return vars(worker).get("_scale_listener")
