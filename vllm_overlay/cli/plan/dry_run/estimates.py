"""What the meta device cannot count. The factors are fitted to engines on an H200."""

from collections.abc import Iterable
from math import prod
from statistics import mode

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE

from vllm_overlay.recoverssm.protocol import RecurrentLayer

_MIB = 2**20
# What an encoder is profiled on depends on the processor's files. This is a 16-megapixel image.
_IMAGE_PATCHES = 2**16


def weights_saved(vllm_config: VllmConfig, model: torch.nn.Module) -> int:
    """Bytes of the weights as built that never reach the GPU, or leave it while they load."""
    saved = 0.0
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if any(base.__name__ == "Qwen4ExpPLEHostStagedEmbedding" for base in type(layer).__mro__):
            saved += sum(p.nbytes for p in layer.parameters(recurse=False))
        elif getattr(method, "uses_meta_device", False):  # It quantizes them then.
            size = 0.5 + 1 / 16 if "fp4" in type(method).__name__.lower() else 1
            matrices = (p for p in layer.parameters(recurse=False) if p.dim() > 1)
            saved += sum(max(0, p.nbytes - size * p.numel()) for p in matrices)
    offloaded = vllm_config.offload_config.uva.cpu_offload_gb * 2**30
    in_layers = sum(p.nbytes for name, p in model.named_parameters() if ".layers." in name)
    return int(saved + max(0, min(offloaded, in_layers - saved)))


def activations(vllm_config: VllmConfig, model: torch.nn.Module, samples: bool) -> int:
    """The largest of a step's peaks. No two of them meet."""
    scheduler, config = vllm_config.scheduler_config, vllm_config.model_config
    text = _language_model(model)
    peaks: list[float] = [_step_tokens(vllm_config) * _bytes_a_token(vllm_config, text.modules())]
    others = set(model.modules()) - set(text.modules())
    if tower := [layer for layer in others if isinstance(layer, ColumnParallelLinear)]:
        # Its blocks see every patch. The few wider layers follow a merging of patches.
        width = mode(layer.input_size for layer in tower)
        blocks = (layer for layer in tower if layer.input_size == width)
        peaks.append(_IMAGE_PATCHES * _bytes_a_token(vllm_config, blocks))
    for layer in text.modules():
        if isinstance(layer, MLAAttention):  # It widens a part of the cached context.
            width = layer.num_heads * 1.5 * (layer.qk_nope_head_dim + layer.v_head_dim)
            peaks.append(layer.chunked_prefill_workspace_size * width * config.dtype.itemsize)
        elif isinstance(layer, GatedDeltaNetAttention | MambaMixer2):
            peaks.append(1.1 * _recurrent_prefill(vllm_config, layer))
    if samples:
        prompt_rows = min(CHUNK_SIZE, _step_tokens(vllm_config))
        peaks.append(config.get_vocab_size() * max(10 * scheduler.max_num_seqs, 4 * prompt_rows))
    return int(max(peaks))


def _recurrent_prefill(vllm_config: VllmConfig, layer: GatedDeltaNetAttention | MambaMixer2) -> int:
    """A chunked prefill's many terms, in a step with as many prompts as may run."""
    states = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    shape, dtype = max(states, key=lambda state: prod(state[0]))
    tokens = _step_tokens(vllm_config)
    prompts = min(vllm_config.scheduler_config.max_num_seqs, tokens)
    if isinstance(layer, MambaMixer2):
        # Stock's holds each chunk's matrices, and its state in fp32 and in the cache's type.
        chunks = prompts + tokens // vllm_config.model_config.get_mamba_chunk_size()
        return (
            0 if isinstance(layer, RecurrentLayer) else chunks * prod(shape) * (5 + dtype.itemsize)
        )
    in_place = getattr(layer, "gdn_prefill_backend", None) == "flashinfer"
    copies = 0 if in_place else 2 * prompts  # Each one's first state and its last.
    return tokens * 36 * prod(shape[:-1]) + copies * prod(shape) * dtype.itemsize


def workspace(vllm_config: VllmConfig, model: torch.nn.Module) -> int:
    """The one buffer that vLLM's layers share. It stays once a step has run."""
    tokens = _step_tokens(vllm_config) * vllm_config.parallel_config.data_parallel_size
    sizes = [0.0]
    for layer in model.modules():
        if isinstance(moe := getattr(layer, "moe_config", None), FusedMoEConfig):
            # Two rows for each token and chosen expert.
            width = 2 * max(moe.hidden_dim, 1.5 * moe.intermediate_size_per_partition)
            sizes.append(tokens * moe.experts_per_token * width * moe.in_dtype.itemsize)
        elif isinstance(layer, QwenGatedDeltaNetAttention) and layer._exports_checkpoints:
            shape, dtype = layer._checkpoint_buffer_spec
            sizes.append(prod(shape) * dtype.itemsize)
    return int(max(sizes))


def graphs(vllm_config: VllmConfig, model: torch.nn.Module) -> int:
    """The graphs' pool, which the widest sizes, and the driver's memory for their kernels."""
    compilation = vllm_config.compilation_config
    if not compilation.cudagraph_mode:
        return 0
    mixed = compilation.prefill_cudagraph_capture_token_sizes or []
    count = len(mixed) + len(compilation.decode_cudagraph_capture_request_sizes or mixed)
    pool = max(mixed, default=0) * _bytes_a_token(vllm_config, _language_model(model).modules())
    layers = len(compilation.static_forward_context)
    return int(pool + (200 + count * (2.5 + layers / 10)) * _MIB)


def _step_tokens(vllm_config: VllmConfig) -> int:
    scheduler, max_len = vllm_config.scheduler_config, vllm_config.model_config.max_model_len
    return min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * max_len)


def _language_model(model: torch.nn.Module) -> torch.nn.Module:
    return model.get_language_model() if supports_multimodal(model) else model  # type: ignore[operator]


def _bytes_a_token(vllm_config: VllmConfig, layers: Iterable[torch.nn.Module]) -> float:
    """A layer's peak: its widest projection and what follows it, beside the residual stream.

    PyTorch reserves about a third more than it hands out, and vLLM keeps that free too.
    """
    widths = [
        2 * layer.output_size_per_partition + 5 * layer.input_size
        for layer in layers
        if isinstance(layer, ColumnParallelLinear)
    ]
    return max(widths, default=0) * vllm_config.model_config.dtype.itemsize


def driver_growth(vllm_config: VllmConfig) -> int:
    """What the driver holds beyond its context, once the steps that size the cache have run."""
    return 1200 * _MIB * bool(vllm_config.cache_config.enable_extensible_kv_cache)


def communicators(vllm_config: VllmConfig) -> int:
    """NCCL's buffers, and those of vLLM's own all-reduce."""
    parallel = vllm_config.parallel_config
    sizes = (parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    return 700 * _MIB * sum(size > 1 for size in sizes)
