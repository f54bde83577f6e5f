"""What a feature's `checks.py` gives the self-check: `CHECKS`, a list of `Check`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class Gap:
    """How far one result is from its reference."""

    what: str
    error: float
    limit: float

    @classmethod
    def between(cls, what: str, actual: torch.Tensor, wanted: torch.Tensor, limit: float) -> Self:
        """By the worst vector along the last axis, so that one bad head cannot hide. NaN fails."""
        wanted = wanted.double()
        errors = (actual.double() - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        return cls(what, errors.nan_to_num(torch.inf, torch.inf).max().item(), limit)


class Trial(ABC):
    """Inputs on a device. The times are those of one call, and are taken after `compare`."""

    @abstractmethod
    def compare(self) -> list[Gap]: ...

    def ours_us(self) -> float | None:
        return None

    def stock_us(self) -> float | None:
        return None


@dataclass(frozen=True)
class Check:
    name: str
    prepare: Callable[[torch.device], Trial]
    least_capability: int = 0  # As `gpu.capability` counts.
