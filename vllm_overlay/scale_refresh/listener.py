"""Follows a worker's scales from one update to the next, whoever writes them."""

from typing import TYPE_CHECKING

from torch import nn
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger

from vllm_overlay.common import metrics
from vllm_overlay.common.weights.listener import Listener, UpdateStatus
from vllm_overlay.common.weights.worker import models
from vllm_overlay.scale_refresh.draft import follow_target_scales
from vllm_overlay.scale_refresh.parameters import ParameterWatch
from vllm_overlay.scale_refresh.refresh import (
    ScaleError,
    checked_survey,
    refresh_host_scales,
    refreshed_models,
)
from vllm_overlay.scale_refresh.snapshot import Snapshot

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm." + __name__)

_REFRESHES = metrics.Counter(
    "vllm:scale_refreshes", "Weight updates, by what they did to the scales.", "outcome"
)


class ScaleListener(Listener):
    def __init__(self, worker: "Worker") -> None:
        # Of the target and the draft: as the cache and the graphs know them, and at the last check.
        self._served = self._seen = _snapshots(worker)
        self.parameters = [ParameterWatch(model) for model in models(worker)]
        self.updated = False  # Whether an update has announced itself since the last acceptance.
        # Why an update broke off, and the scales that it left.
        self._broken: tuple[str, list[Snapshot]] | None = None
        refreshed_models.difference_update(models(worker))

    def note_update(self) -> None:
        self.updated, self._broken = True, None

    def note_failure(self, worker: "Worker", failure: str) -> None:
        """Record a failure, which lasts until an update announces itself or the scales change."""
        self.updated, self._broken = True, (failure, _snapshots(worker))
        refreshed_models.difference_update(models(worker))

    def differs(self, worker: "Worker") -> bool:
        return _snapshots(worker) != self._served

    def check(self, worker: "Worker") -> UpdateStatus:
        if any(model in refreshed_models for model in models(worker)):
            self.note_update()
        try:
            self._refresh(worker)
            stale_graphs = self._has_stale_graphs(worker) and _uses_graphs(worker)
        except ScaleError as error:
            self.updated = True
            return UpdateStatus(failure=str(error), stale_host_copies=True)
        finally:
            refreshed_models.difference_update(models(worker))
        changed = self._seen != self._served
        stale_pages = [new.of_pages for new in self._seen] != [old.of_pages for old in self._served]
        self.updated |= changed
        return UpdateStatus(
            stale_host_copies=changed, stale_pages=stale_pages, stale_graphs=stale_graphs
        )

    def fingerprint(self) -> object:
        return [snapshot.on_device for snapshot in self._seen]

    def accept(self, worker: "Worker", status: UpdateStatus) -> None:
        if status.stale_host_copies and status.stale_graphs:
            from vllm_overlay.common.weights import recapture  # Too heavy for the engine's process.

            recapture.release(worker)  # At once, so that no old graph runs before the capture.
        if status.stale_host_copies or self.updated:
            _REFRESHES.add(1, "changed" if status.stale_host_copies else "unchanged")
        self._served, self.updated = self._seen, False

    def rebuild(self, worker: "Worker", status: UpdateStatus) -> None:
        if status.stale_graphs:
            from vllm_overlay.common.weights import recapture

            logger.info("The scales have changed: capturing CUDA graphs again.")
            recapture.recapture(worker)

    def refuse(self, worker: "Worker") -> None:
        _REFRESHES.add(1, "failed")

    def before_discard(self, worker: "Worker") -> None:
        for watch in self.parameters:
            watch.keep()

    def after_discard(self, worker: "Worker") -> None:
        for watch in self.parameters:
            watch.restore()

    def _refresh(self, worker: "Worker") -> None:
        if self._broken and _snapshots(worker) == self._broken[1]:
            raise ScaleError(self._broken[0])
        self._broken, seen = None, []
        for index, model in enumerate(models(worker)):
            self.parameters[index].apply_changes()
            if index:
                follow_target_scales(model, worker.get_model())
            # A model that this update left alone may still hold dummy weights.
            if (now := _snapshot(worker, model)) == self._served[index]:
                checked_survey(model)
            else:
                refresh_host_scales(model)
                now = _snapshot(worker, model)
            seen.append(now)
        self._seen = seen

    def _has_stale_graphs(self, worker: "Worker") -> bool:
        if self._seen != self._served and worker.vllm_config.kernel_config.monokernel:
            raise ScaleError(
                "A scale has changed, but specialized decode (--monokernel) builds its kernels on "
                "the scales of start-up. Send those scales again, or restart with the new weights."
            )
        return [new.in_graphs for new in self._seen] != [old.in_graphs for old in self._served]


def _uses_graphs(worker: "Worker") -> bool:
    config = worker.vllm_config
    mode = config.compilation_config.cudagraph_mode
    return not config.model_config.enforce_eager and mode != CUDAGraphMode.NONE


def _snapshot(worker: "Worker", model: nn.Module) -> Snapshot:
    fused = worker.vllm_config.compilation_config.pass_config.fuse_attn_quant
    return Snapshot.take(model, fused_output_quant=bool(fused))


def _snapshots(worker: "Worker") -> list[Snapshot]:
    return [_snapshot(worker, model) for model in models(worker)]
