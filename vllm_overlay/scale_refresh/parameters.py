"""Carries a checkpoint's scale parameters (`k_scale`) into the buffers that kernels read."""

from array import array
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
from torch import nn
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from vllm_overlay.scale_refresh.refresh import ScaleError
from vllm_overlay.scale_refresh.survey import read_values

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention

_PARAMETERS = ("q_scale", "k_scale", "v_scale", "prob_scale")
_BUFFERS = ("_q_scale", "_k_scale", "_v_scale")


@torch.no_grad()
def apply_scale_parameters(model: nn.Module, written: Collection[str] | None = None) -> None:
    """Apply the parameters that an update wrote in place. `written` names them, if known."""
    if written is None:
        for name, each in _layers(model).items():
            _apply(name, each)
        return
    places = (name.rpartition(".") for name in written)
    for name in sorted({name for name, _, leaf in places if leaf in _PARAMETERS}):
        layer: Attention = model.get_submodule(name)
        # vLLM takes a K scale without a V scale, but not the reverse. K may be in the next call.
        if _has_parameters(layer) and (f"{name}.k_scale" in written or layer.k_scale.min() >= 0):
            _apply(name, layer)


class ParameterWatch:
    """Notices parameters that were loaded with no post-load processing, as by `load_weights`."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = _layers(model)
        self._last = self._read()
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []

    @torch.no_grad()
    def apply_changes(self) -> None:
        """Apply each layer's changed parameters, unless its buffers have changed too."""
        now = self._read()
        for name, (parameters, buffers) in now.items():
            if parameters != self._last[name][0] and buffers == self._last[name][1]:
                _apply(name, self._layers[name])
        self._last = self._read()

    def keep(self) -> None:
        """Copy the parameters, which a level-2 sleep loses and the next update need not hold."""
        tensors = [t for layer in self._layers.values() for t in _tensors(layer, _PARAMETERS)]
        self._kept = [(t, t.detach().to("cpu", copy=True)) for t in tensors]

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, values in self._kept:
            tensor.copy_(values)
        self._kept = []

    def _read(self) -> dict[str, tuple[bytes, bytes]]:
        """Read the parameters and buffers as bytes, so that a NaN equals itself."""
        parts = [
            _tensors(layer, names)
            for layer in self._layers.values()
            for names in (_PARAMETERS, _BUFFERS)
        ]
        values = iter(read_values([tensor for part in parts for tensor in part]))
        packed = [b"".join(array("d", next(values)).tobytes() for _ in part) for part in parts]
        return dict(zip(self._layers, zip(packed[::2], packed[1::2], strict=True), strict=True))


def _apply(name: str, layer: "Attention") -> None:
    try:
        layer.quant_method.process_weights_after_loading(layer)
    except AssertionError as error:
        raise ScaleError(
            f"{name} got k_scale {layer.k_scale.tolist()} and v_scale "
            f"{layer.v_scale.tolist()}, but a scale must be finite and positive. "
            "Check the source of the weights, and send them again."
        ) from error


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in model.named_modules() if _has_parameters(layer)}


def _has_parameters(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod)


def _tensors(layer: nn.Module, names: tuple[str, ...]) -> list[torch.Tensor]:
    found = (getattr(layer, name, None) for name in names)
    return [tensor for tensor in found if isinstance(tensor, torch.Tensor) and not tensor.is_meta]
