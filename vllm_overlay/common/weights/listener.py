"""What a feature implements on a worker to follow weight updates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


@dataclass(frozen=True)
class UpdateStatus:
    """What the updates so far ask of the engine."""

    failure: str | None = None
    stale_host_copies: bool = False  # Of values on the device.
    stale_pages: bool = False  # Their bytes would now be read with other values.
    stale_graphs: bool = False
    # What was measured on the old weights must be measured again.
    stale_weights: bool = False
    # The model cannot run now: some of its memory is asleep, or an update is under way.
    blocked: bool = False

    @classmethod
    def merge(cls, statuses: list["UpdateStatus"]) -> Self:
        names = [field.name for field in fields(cls) if field.name != "failure"]
        flags = {name: any(getattr(status, name) for status in statuses) for name in names}
        return cls(next((status.failure for status in statuses if status.failure), None), **flags)


class Listener(ABC):
    """A feature's part in an update. Every rank gets the same calls, and all ranks' status."""

    @abstractmethod
    def check(self, worker: "Worker") -> UpdateStatus:
        """Compare the weights with those last accepted. The model may not run."""

    @abstractmethod
    def accept(self, worker: "Worker", status: UpdateStatus) -> None:
        """Take the weights of the last check as those served. The cache has their identity."""

    @abstractmethod
    def fingerprint(self) -> object:
        """Return a value whose `repr` identifies what the last check saw. None for no weights."""

    @abstractmethod
    def rebuild(self, worker: "Worker", status: UpdateStatus) -> None:
        """Redo what is stale. The model may run, and holds no request. Raise to refuse it."""

    @abstractmethod
    def after_discard(self, worker: "Worker") -> None:
        """Called on waking from a level-2 sleep, when the parameters hold arbitrary bytes."""

    def before_discard(self, worker: "Worker") -> None:  # noqa: B027
        """Called before a level-2 sleep loses the parameters."""

    def refuse(self, worker: "Worker") -> None:  # noqa: B027
        """Called when some rank has failed."""
