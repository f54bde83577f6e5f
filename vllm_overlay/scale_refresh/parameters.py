"""Carries a checkpoint's scale parameters (`k_scale`) into the buffers that kernels read."""

from collections.abc import Collection

import torch
from torch import nn
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from vllm_overlay.scale_refresh.refresh import ScaleError

_PARAMETERS = ("q_scale", "k_scale", "v_scale", "prob_scale")


@torch.no_grad()
def apply_scale_parameters(model: nn.Module, written: Collection[str] | None = None) -> None:
    """For updates that write parameters in place. `written` names them, where that is known."""
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if not isinstance(method, BaseKVCacheMethod):
            continue
        if written is None or any(f"{name}.{scale}" in written for scale in _PARAMETERS):
            try:
                method.process_weights_after_loading(layer)
            except AssertionError as error:
                raise ScaleError(
                    f"{name} got k_scale {layer.k_scale.tolist()} and v_scale "
                    f"{layer.v_scale.tolist()}, but a scale must be finite and positive. "
                    "Check the source of the weights, and send them again."
                ) from error
