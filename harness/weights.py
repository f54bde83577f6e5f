"""The load format `seeded`: repeatable weights at the scale of a trained model.

vLLM's dummy weights lie within 0.001 of zero, where a wrong kernel hardly changes a token.
"""

import zlib

import torch
from vllm.config import ModelConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

# One value for each head, and the heads are split among the ranks. A_log's lets some heads forget
# in a few tokens, and some in hundreds. Mamba2's A is loaded from an A_log.
_MEAN_PER_HEAD = {"A_log": -2.0, "A": -2.0, "dt_bias": -1.0, "sinks": 0.0}


def seed_weights(model: torch.nn.Module, seed: int = 0) -> None:
    """Each value depends on the seed and its parameter's name and whole shape alone.

    So any number of ranks hold the same model, but for experts, whose shards are all alike, and
    a Mamba2 layer with one group, whose shapes grow with the ranks.
    """
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        matrix = parameter.dim() >= 2 and "norm" not in name
        if not parameter.is_floating_point() or not (matrix or kind in _MEAN_PER_HEAD):
            continue  # Norms, biases and scales keep what their layer gave them.
        shape = _whole_shape(model.get_submodule(path), kind, parameter)
        generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode(), seed))
        values = torch.randn(shape, generator=generator, device=parameter.device)
        if kind in _MEAN_PER_HEAD:
            values += _MEAN_PER_HEAD[kind]
        elif "embed" not in name or _has_small_embeddings(model):
            values /= shape[-1] ** 0.5
        if shape == parameter.shape and kind != "A":  # Its loader makes it negative.
            parameter.data.copy_(values)
        else:
            parameter.weight_loader(parameter, values)  # type: ignore[attr-defined]


def _whole_shape(layer: torch.nn.Module, kind: str, parameter: torch.Tensor) -> tuple[int, ...]:
    rows, *rest = parameter.shape
    if kind in _MEAN_PER_HEAD and hasattr(parameter, "weight_loader"):
        return (rows * get_tensor_model_parallel_world_size(), *rest)
    if kind == "weight" and getattr(layer, "tp_size", 1) > 1:
        if isinstance(layer, QKVParallelLinear):
            keys_and_values = layer.total_num_kv_heads * (layer.head_size + layer.v_head_size)
            return (layer.total_num_heads * layer.head_size + keys_and_values, *rest)
        if isinstance(layer, ColumnParallelLinear):
            return (layer.output_size, *rest)
        if isinstance(layer, RowParallelLinear):
            return (rows, layer.input_size)
        if isinstance(layer, VocabParallelEmbedding):
            return (layer.org_vocab_size, *rest)
    return (rows, *rest)


def _has_small_embeddings(model: torch.nn.Module) -> bool:
    """Gemma multiplies them by the root of their width, and tied ones also make the logits."""
    config = getattr(model, "config", None)
    return getattr(config, "tie_word_embeddings", False) or "Gemma" in type(config).__name__


def _set_norms(model: torch.nn.Module, model_config: ModelConfig) -> None:
    """Those to which their layer gives no value, or one that does not suit untrained weights."""
    unset = model_config.using_transformers_backend()
    unscaled_scores = model_config.hf_text_config.model_type.startswith("gemma4")
    for name, layer in model.named_modules():
        if isinstance(scalar := getattr(layer, "layer_scalar", None), torch.Tensor):
            scalar.data.fill_(1)
        if not isinstance(weight := getattr(layer, "weight", None), torch.Tensor):
            continue
        if unscaled_scores and name.endswith("q_norm"):
            weight.data.fill_(len(weight) ** -0.5)
        elif unset and "Norm" in type(layer).__name__:
            weight.data.fill_(0 if isinstance(layer, GemmaRMSNorm) else 1)


@register_model_loader("seeded")
class SeededLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        made = {name: p.detach().clone() for name, p in model.named_parameters() if p.dim() < 2}
        super().load_weights(model, model_config)
        for name, parameter in model.named_parameters():
            if name in made and not name.endswith("bias"):
                parameter.data.copy_(made[name])
        _set_norms(model, model_config)
        seed_weights(model, model_config.seed)


class WorkerExtension:
    """Named as --worker-extension-cls, this makes every worker import the load format."""
