"""A worker's part in a warm update: refresh, and tell the engine what has changed.

A failure is recorded here and raised by the engine (`engine.py`), so that every rank stays in step.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_dp_group, get_pcp_group, get_pp_group, get_tp_group
from vllm.logger import init_logger

from vllm_overlay.common import metrics
from vllm_overlay.scale_refresh.draft import follow_target_scales
from vllm_overlay.scale_refresh.receive import finish_receive
from vllm_overlay.scale_refresh.refresh import (
    ScaleError,
    checked_survey,
    refresh_host_scales,
    refreshed_models,
)
from vllm_overlay.scale_refresh.snapshot import Snapshot

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm." + __name__)

# Our entry in Worker._incomplete_weight_updates, which the readiness probe reads.
_INCOMPLETE = "scales"
_REFRESHES = metrics.Counter(
    "vllm:scale_refreshes", "Weight updates, by what they did to the scales.", "outcome"
)


@dataclass(frozen=True)
class Verdict:
    """What the updates since the last settlement mean for the engine."""

    failure: str | None = None
    stale_cache: bool = False
    stale_graphs: bool = False

    @classmethod
    def merge(cls, verdicts: list["Verdict"]) -> Self:
        return cls(
            next((verdict.failure for verdict in verdicts if verdict.failure), None),
            any(verdict.stale_cache for verdict in verdicts),
            any(verdict.stale_graphs for verdict in verdicts),
        )


@dataclass
class _State:
    served: list[Snapshot]  # Of the target and the draft, as the cache and the graphs know them.
    verdict: Verdict
    unreported: bool = False


def may_have_scales(config: VllmConfig) -> bool:
    return (
        config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16")
        or config.quant_config is not None
        or config.speculative_config is not None
    )


def watch(worker: "Worker") -> None:
    """Note the scales that the KV cache and the first graphs are about to be built on."""
    if _state(worker) is None and may_have_scales(worker.vllm_config):
        worker._scale_state = _State(_snapshots(worker), Verdict())
        refreshed_models.difference_update(_models(worker))


def overwrites_weights(method: Callable[..., None]) -> Callable[..., None]:
    """Follow a method of the worker with a refresh, if its model may have scales."""

    @functools.wraps(method)
    def update(worker: "Worker", *arguments: Any, **keywords: Any) -> None:
        try:
            method(worker, *arguments, **keywords)
        except Exception as error:
            state = _state(worker)
            if state and (isinstance(error, ScaleError) or _snapshots(worker) != state.served):
                _fail(worker, f"A weight update stopped halfway: {error!r}")
            raise
        if _state(worker):
            refresh(worker)

    return update


def finish_outside_write(worker: "Worker") -> list[dict[str, Any]]:
    """The RPC for those who write the tensors themselves. Returns the target's changes."""
    try:
        with set_current_vllm_config(worker.vllm_config):
            report = finish_receive(worker.get_model())
        worker.model_runner.on_target_weights_replaced()
    except Exception as error:
        if _state(worker) is None:
            raise
        _fail(worker, str(error) if isinstance(error, ScaleError) else repr(error))
        return []
    refresh(worker)
    return [change._asdict() for change in report.changes]


def refresh(worker: "Worker") -> None:
    """Refresh the target and the draft. Before `watch`, nothing else depends on their scales."""
    state, models = _state(worker), _models(worker)
    try:
        for index, model in enumerate(models):
            # A model that this update left alone may still hold dummy weights.
            written = model is models[0] or follow_target_scales(model, models[0])
            if state:
                written = _snapshot(worker, model) != state.served[index]
            if written:
                refresh_host_scales(model)
            else:
                checked_survey(model)
        if state:
            _record(worker, _compare(worker, state.served))
    except ScaleError as error:
        if state is None:
            raise
        _fail(worker, str(error))


def check_ready(worker: "Worker", scheduler_output: "SchedulerOutput") -> None:
    """The last defence, against an update that went around the engine."""
    state = _state(worker)
    if state and state.verdict.stale_cache and scheduler_output.total_num_scheduled_tokens:
        raise ScaleError(
            state.verdict.failure
            or "The scales have changed, but the KV cache and the CUDA graphs have not followed. "
            "Update weights through the engine's collective_rpc, not on the worker or executor."
        )


# The engine sends the rest as RPCs.


def has_news(worker: "Worker") -> bool:
    state = _state(worker)
    if state and any(model in refreshed_models for model in _models(worker)):
        refresh(worker)
    return bool(state and state.unreported)


def report(worker: "Worker", across_engines: bool) -> Verdict:
    """The verdict of all ranks, the same on each."""
    state = worker._scale_state
    state.unreported = False
    verdict = state.verdict
    groups = [get_tp_group(), get_pcp_group(), get_pp_group()]
    for group in [*groups, get_dp_group()] if across_engines else groups:
        if group.world_size > 1:
            verdicts = [verdict] * group.world_size
            torch.distributed.all_gather_object(verdicts, verdict, group=group.cpu_group)
            verdict = Verdict.merge(verdicts)
    return verdict


def refuse(worker: "Worker", failure: str) -> None:
    """Some rank has failed, so this one is not ready either."""
    _fail(worker, failure)
    worker._scale_state.unreported = False
    _REFRESHES.add(1, "failed")


def accept(worker: "Worker") -> None:
    """The engine has emptied the cache and dropped the stale graphs."""
    state = worker._scale_state
    _REFRESHES.add(1, "changed" if state.verdict.stale_cache else "unchanged")
    state.served, state.verdict = _snapshots(worker), Verdict()


def _compare(worker: "Worker", served: list[Snapshot]) -> Verdict:
    now = _snapshots(worker)
    stale_graphs = [new.in_graphs for new in now] != [old.in_graphs for old in served]
    if stale_graphs and worker.vllm_config.kernel_config.monokernel:
        raise ScaleError(
            "A scale has changed, but specialized decode (--monokernel) builds its kernels on the "
            "scales of start-up. Send those scales again, or restart with the new weights."
        )
    # A good update ends a failure, but what ran or was captured in between stays suspect.
    earlier = worker._scale_state.verdict
    return Verdict(None, earlier.stale_cache or now != served, earlier.stale_graphs or stale_graphs)


def _fail(worker: "Worker", failure: str) -> None:
    logger.error("%s This worker serves nothing until an update succeeds.", failure)
    _record(worker, Verdict(failure, stale_cache=True, stale_graphs=True))


def _record(worker: "Worker", verdict: Verdict) -> None:
    state = worker._scale_state
    state.verdict, state.unreported = verdict, True
    refreshed_models.difference_update(_models(worker))
    if verdict.failure:
        worker._incomplete_weight_updates.add(_INCOMPLETE)
    else:
        worker._incomplete_weight_updates.discard(_INCOMPLETE)


def _state(worker: "Worker") -> _State | None:
    return getattr(worker, "_scale_state", None)


def _models(worker: "Worker") -> list[nn.Module]:
    draft = worker.get_draft_model()
    return [worker.get_model()] if draft is None else [worker.get_model(), draft]


def _snapshot(worker: "Worker", model: nn.Module) -> Snapshot:
    fused = worker.vllm_config.compilation_config.pass_config.fuse_attn_quant
    return Snapshot.take(model, fused_output_quant=bool(fused))


def _snapshots(worker: "Worker") -> list[Snapshot]:
    return [_snapshot(worker, model) for model in _models(worker)]
