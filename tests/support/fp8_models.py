"""Real vLLM models with an FP8 KV cache, outside an engine and on any device."""

import contextlib
from unittest import mock

import torch
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from support.configs import one_rank, vllm_config


class DeepseekV2WithScales(DeepseekV2ForCausalLM):
    """Upstream's class finds no place for a checkpoint's K and V scales. Kimi K2.5 maps them so."""

    def load_weights(self, weights):
        names = {f".attn.{x}_scale": f".mla_attn.mla_attn.{x}_scale" for x in "kv"}
        mapper = self.quant_config.get_cache_scale_mapper() | WeightsMapper(
            orig_to_new_suffix=names
        )
        return AutoWeightsLoader(self).load_weights(weights, mapper=mapper)


def fp8_config(checkpoint, **arguments):
    return vllm_config(checkpoint, **{"kv_cache_dtype": "fp8", "enforce_eager": True} | arguments)


@contextlib.contextmanager
def attention_backend(name):
    """Give new layers this backend, which the device need not be able to run."""
    path = AttentionBackendEnum[name].get_path()
    try:
        with mock.patch.object(type(current_platform), "get_attn_backend_cls", return_value=path):
            yield
    finally:
        selector._cached_get_attn_backend.cache_clear()


def load_model(checkpoint, backend="TRITON_ATTN", build=get_model, **arguments):
    """Returns the model and its config."""
    config = fp8_config(checkpoint, **arguments)
    with one_rank(config), attention_backend(backend):
        return build(vllm_config=config), config


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "_k_scale_float")]


def host_scales(model):
    return [
        [float(getattr(layer, name)) for name in _HOST_NAMES] for layer in attention_layers(model)
    ]


@torch.no_grad()
def overwrite(model, source):
    """What an RDMA receive does."""
    for name, tensor in source.state_dict().items():
        model.state_dict()[name].copy_(tensor)


_HOST_NAMES = ("_q_scale_float", "_k_scale_float", "_v_scale_float", "_k_scale_cpu", "_v_scale_cpu")
