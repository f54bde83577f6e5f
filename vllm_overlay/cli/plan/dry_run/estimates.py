"""What the meta device cannot count. The factors are fitted to engines on an H200."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE

_MIB = 2**20


def weights_saved(vllm_config: VllmConfig, model: torch.nn.Module) -> int:
    """Bytes of the weights as built that leave the GPU while they load."""
    saved = 0.0
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if getattr(method, "uses_meta_device", False):  # It quantizes them then.
            size = 0.5 + 1 / 16 if "fp4" in type(method).__name__.lower() else 1
            matrices = (p for p in layer.parameters(recurse=False) if p.dim() > 1)
            saved += sum(max(0, p.nbytes - size * p.numel()) for p in matrices)
    offloaded = vllm_config.offload_config.uva.cpu_offload_gb * 2**30
    in_layers = sum(p.nbytes for name, p in model.named_parameters() if ".layers." in name)
    return int(saved + max(0, min(offloaded, in_layers - saved)))


def _bytes_a_token(vllm_config: VllmConfig, model: torch.nn.Module) -> float:
    """A layer's peak: its widest projection and what follows it, beside the residual stream."""
    config = vllm_config.model_config
    widths = [
        getattr(layer, "output_size_per_partition", 0)
        for layer in model.modules()
        if isinstance(layer, LinearBase)
    ]
    return (1.5 * max(widths, default=0) + 4 * config.get_hidden_size()) * config.dtype.itemsize


def activations(vllm_config: VllmConfig, model: torch.nn.Module, samples: bool) -> int:
    scheduler, config = vllm_config.scheduler_config, vllm_config.model_config
    tokens = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * config.max_model_len)
    peak = tokens * _bytes_a_token(vllm_config, model)
    if samples:
        rows = max(scheduler.max_num_seqs * 10, min(CHUNK_SIZE, tokens) * 4)
        peak = max(peak, rows * config.get_vocab_size())
    return int(peak)


def graphs(vllm_config: VllmConfig, model: torch.nn.Module) -> int:
    compilation = vllm_config.compilation_config
    if not compilation.cudagraph_mode:
        return 0
    return 500 * _MIB


def communicators(vllm_config: VllmConfig) -> int:
    """NCCL's buffers, and those of vLLM's own all-reduce."""
    parallel = vllm_config.parallel_config
    sizes = (parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    return 700 * _MIB * sum(size > 1 for size in sizes)
