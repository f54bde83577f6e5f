"""vLLM's dummy loader, with the layout changes that a model makes as it loads a checkpoint."""

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


class PlaceholderLoader(DummyModelLoader):
    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        _finalize_layout(model)


def _finalize_layout(module: nn.Module) -> None:
    if finalize := getattr(module, "finalize_mega_moe_weights", None):
        finalize()  # It takes care of the module's children.
    else:
        for child in module.children():
            _finalize_layout(child)
