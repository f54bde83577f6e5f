"""Receiving a model in its runtime layout, by any transport that copies bytes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from vllm_overlay.scale_refresh.refresh import RefreshReport, ScaleError, refresh_host_scales
from vllm_overlay.scale_refresh.survey import survey

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_LOCAL_ATTRIBUTES = {"kv_cache", "_k_scale_cpu", "_v_scale_cpu"}
# Far enough for quant_method.moe_quant_config._w1.alpha_or_gscale, and for a kernel's copy of it.
_QUANT_METHOD_DEPTH = 6


def prepare_receive(
    vllm_config: "VllmConfig", model_config: "ModelConfig | None" = None, prefix: str = ""
) -> nn.Module:
    """Build a model with the tensors of a loaded one, and placeholder values in them."""
    from vllm.config import LoadConfig, set_current_vllm_config

    from vllm_overlay.scale_refresh.placeholder_loader import PlaceholderLoader

    loader = PlaceholderLoader(LoadConfig(load_format="dummy"))
    with set_current_vllm_config(vllm_config):
        return loader.load_model(vllm_config, model_config or vllm_config.model_config, prefix)


def runtime_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The memory to register: each storage once, whole, as a flat `uint8` view.

    The name is that of the first tensor in the storage, so it is the same on both sides.
    """
    storages: dict[tuple[torch.device, int], tuple[str, torch.Tensor]] = {}
    for name, tensor in _named_tensors(model):
        if tensor.is_meta or not tensor.numel():
            continue
        storage = tensor.untyped_storage()
        view = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        storages.setdefault((tensor.device, storage.data_ptr()), (name, view))
    return dict(storages.values())


@torch.no_grad()
def finish_receive(model: nn.Module) -> RefreshReport:
    """Rebuild what the model derives from the received tensors, and refresh its host scales."""
    from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
    from vllm.model_executor.utils import weights_already_processed

    _check_logit_scale(model)
    report = refresh_host_scales(model)  # Bad scales stop us before anything is derived.
    # The hook of an attention layer with no quantization method resets its scales to 1.
    received = [(scale, scale.clone()) for scale in survey(model).scales]
    with weights_already_processed():
        finalize_model_weights(model)
    for tensor, values in received:
        tensor.copy_(values)
    refresh_host_scales(model)
    return report


def _check_logit_scale(model: Any) -> None:
    is_flint = type(model).__module__.startswith("vllm.models.flint.")
    if is_flint and getattr(model, "gguf_path", None) and model.logits_processor.scale == 1:
        raise ScaleError(
            "Flint keeps a GGUF file's logit scale in no tensor, so a transfer of tensors cannot "
            "bring it. Load this model from its file."
        )


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()
    # Post-load processing also leaves tensors unregistered. The integer ones among those are
    # indices, locks and addresses, which belong to their process.
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in _LOCAL_ATTRIBUTES:
                depth = _QUANT_METHOD_DEPTH if name == "quant_method" else 0
                yield from _float_tensors(f"{prefix}.{name}".lstrip("."), value, depth, seen)


def _float_tensors(
    name: str, value: object, depth: int, seen: set[int]
) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if value.is_floating_point():
            yield name, value
    elif depth and id(value) not in seen and _is_helper(value):
        seen.add(id(value))
        for key, member in getattr(value, "__dict__", {}).items():
            yield from _float_tensors(f"{name}.{key}", member, depth - 1, seen)


def _is_helper(value: object) -> bool:
    return type(value).__module__.startswith("vllm.model_executor.") and not isinstance(
        value, nn.Module
    )
