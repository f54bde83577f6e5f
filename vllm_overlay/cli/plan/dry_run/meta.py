"""Lets vLLM's models be built on the meta device, through PyTorch's and vLLM's extension points."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

DEVICE = torch.device("meta")
LOAD_FORMAT = "graft_plan"


@register_model_loader(LOAD_FORMAT)
class ShapesOnlyLoader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        """It needs no file of weights."""

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        """Meta tensors hold no values."""

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        """Builds the model, without the repacking of weights, which runs kernels."""
        with set_default_torch_dtype(model_config.dtype), DEVICE:
            return self.create_model(vllm_config, model_config, prefix).eval()


class _InspectedHere(registry._LazyRegisteredModel):
    def inspect_model_cls(self) -> registry._ModelInfo:
        return registry._ModelInfo.from_model_cls(self.load_model_cls())


def register_models() -> None:
    """Inspects models here. vLLM would import itself once more for each, to keep CUDA out."""
    models = registry.ModelRegistry.models
    for name, entry in models.items():
        if isinstance(entry, registry._LazyRegisteredModel):
            models[name] = _InspectedHere(entry.module_name, entry.class_name)


class _CudaAsMeta(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # While a mode has this key PyTorch does not start CUDA, as for its own fake tensors.
        self._mode_key = torch._C._TorchDispatchModeKey.FAKE

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        # Qwen4Exp keeps an embedding in host memory, which may be larger than this machine's.
        table = func is torch.ops.aten.empty.memory_format and prod(args[0]) > 2**28
        if table or getattr(kwargs.get("device"), "type", None) == "cuda":
            kwargs = kwargs | {"device": DEVICE}
        return func(*args, **kwargs)


class _Unused:
    """A CUDA stream or event that a layer keeps for its steps, of which none runs."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass


@contextmanager
def without_cuda() -> Iterator[None]:
    """Keeps a rank's layers from CUDA, for the rest of its process.

    Some name the device, and some make streams and events. PyTorch has no extension point for
    those, so they are replaced, as vLLM's own CPU runner does.
    """
    vars(torch.cuda).update(Stream=_Unused, Event=_Unused)
    torch._C._ensureCUDADeviceGuardSet()
    with _CudaAsMeta():
        yield
