"""What a feature implements on a worker to follow weight updates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


@dataclass(frozen=True)
class Verdict:
    """What the updates so far ask of the engine."""

    failure: str | None = None
    stale_scales: bool = False
    stale_pages: bool = False  # Their bytes would now be read with another scale.
    stale_graphs: bool = False
    # What was measured on the old weights must be measured again.
    stale_weights: bool = False
    # The model cannot run now: some of its memory is asleep, or an update is under way.
    blocked: bool = False

    @classmethod
    def merge(cls, verdicts: list["Verdict"]) -> Self:
        return cls(
            next((verdict.failure for verdict in verdicts if verdict.failure), None),
            any(verdict.stale_scales for verdict in verdicts),
            any(verdict.stale_pages for verdict in verdicts),
            any(verdict.stale_graphs for verdict in verdicts),
            any(verdict.stale_weights for verdict in verdicts),
            any(verdict.blocked for verdict in verdicts),
        )


class Listener(ABC):
    """Every rank gets the same calls, and a verdict that it is given is that of all ranks."""

    @abstractmethod
    def look(self, worker: "Worker") -> Verdict:
        """Compare the weights with those last accepted. The model may not run."""

    @abstractmethod
    def accept(self, worker: "Worker", verdict: Verdict) -> None:
        """The weights of the last look will be served. The cache has their identity."""

    @abstractmethod
    def fingerprint(self) -> object:
        """Of what the last look saw, by its `repr`. None if that was no weights."""

    @abstractmethod
    def rebuild(self, worker: "Worker", verdict: Verdict) -> None:
        """The model may run, and holds no request. An exception refuses the weights."""

    @abstractmethod
    def after_discard(self, worker: "Worker") -> None:
        """The parameters are awake after a level-2 sleep, and hold whatever their memory held."""

    def before_discard(self, worker: "Worker") -> None:  # noqa: B027
        """A level-2 sleep is about to lose the parameters."""

    def refuse(self, worker: "Worker") -> None:  # noqa: B027
        """Some rank has failed."""
