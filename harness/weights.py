"""The load format `seeded`: repeatable weights at the scale of a trained model.

vLLM's dummy weights lie within 0.001 of zero, where a wrong kernel hardly changes a token.
"""

import zlib

import torch
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


def seed_weights(model: torch.nn.Module, seed: int = 0) -> None:
    """Each value depends on the seed and its parameter's name and shape alone."""
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode(), seed))
        noise = torch.randn(parameter.shape, generator=generator, device=parameter.device)
        if name.endswith("A_log"):
            values = noise - 2  # Some heads forget in a few tokens, some in hundreds.
        elif name.endswith("dt_bias"):
            values = noise - 1
        elif "embed" in name:
            values = noise
        elif parameter.dim() >= 2 and "norm" not in name:
            values = noise / parameter.shape[-1] ** 0.5
        else:
            continue  # Norms, biases and scales keep what their layer gave them.
        parameter.data.copy_(values)


@register_model_loader("seeded")
class SeededLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        made = {name: p.detach().clone() for name, p in model.named_parameters() if p.dim() < 2}
        super().load_weights(model, model_config)
        for name, parameter in model.named_parameters():
            if name in made and not name.endswith("bias"):
                parameter.data.copy_(made[name])
        seed_weights(model, model_config.seed)


class WorkerExtension:
    """Named as --worker-extension-cls, this makes every worker import the load format."""
