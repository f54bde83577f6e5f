"""Rebuilds the host copies of a model's scales from the device."""

import math
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import nn

from vllm_overlay.common.errors import WeightsError
from vllm_overlay.scale_refresh.survey import Survey, TensorCopy, read_values, survey

# From this a worker learns that someone else has refreshed its model, or tried to.
refreshed_models: WeakSet[nn.Module] = WeakSet()


ScaleError = WeightsError


class ScaleChange(NamedTuple):
    module: str
    name: str
    old: float
    new: float


@dataclass(frozen=True)
class RefreshReport:
    changes: tuple[ScaleChange, ...]

    @property
    def changed(self) -> bool:
        return bool(self.changes)


def refresh_host_scales(model: nn.Module) -> RefreshReport:
    """Make every host copy of a scale agree with the device, and report the floats that changed.

    Raises `ScaleError`, with nothing changed, on a scale that is not finite and positive and on
    a quantized attention layer whose host copies are incomplete or unknown.
    """
    refreshed_models.add(model)
    return refresh_surveyed(checked_survey(model))


def refresh_surveyed(found: Survey) -> RefreshReport:
    """Refresh the copies that the survey knows, whatever its faults."""
    maxima = _checked_maxima(found)

    changes = []
    for (module, name), owner, value, scales in found.floats:
        for scale in scales:
            value *= maxima[scale]
        state = owner.__dict__  # nn.Module.__setattr__ is ten times slower.
        if state[name] != value:
            changes.append(ScaleChange(module, name, state[name], value))
            state[name] = value
    _fill_tensors(found.tensors, maxima)
    for holder, name in found.lazy:
        vars(holder)[name] = None
    return RefreshReport(tuple(changes))


def checked_survey(model: nn.Module) -> Survey:
    found = survey(model)
    if found.faults:
        raise ScaleError(
            f"{found.faults[0]}, so its scales cannot be refreshed. Load this model from a "
            "checkpoint, or give the layer the scales of vLLM's set_default_quant_scales."
        )
    return found


def _checked_maxima(found: Survey) -> list[float]:
    values = read_values(found.scales)
    for index, (module, name) in enumerate(found.keys):
        for value in values[index]:
            if not (0 < value < math.inf or (value == 0 and index in found.optional)):
                raise ScaleError(
                    f"{module}.{name} holds {value}, but a scale must be finite and positive. "
                    "Check the source of the weights, and send them again."
                )
    return [max(scale) or 1.0 for scale in values]


def _fill_tensors(copies: list[TensorCopy], maxima: list[float]) -> None:
    """Fill the `_cpu` copies, which in fact lie on whatever device the model was built on."""
    tensors, values = [], []
    for name, owner, scale in copies:
        state = owner.__dict__
        if state[name].is_meta:
            state[name] = torch.empty((), dtype=torch.float32, device="cpu")
        tensors.append(state[name])
        values.append(maxima[scale])
    if tensors:
        with torch.inference_mode():  # Two launches, where fill_ would take one a tensor.
            torch._foreach_zero_(tensors)
            torch._foreach_add_(tensors, values)
