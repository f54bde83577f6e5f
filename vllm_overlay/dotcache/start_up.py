"""Giving a worker its statistics: from a file, or from a prefill of its own."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from vllm_overlay.common import metrics
from vllm_overlay.dotcache.calibration.file import Calibration
from vllm_overlay.dotcache.calibration.measuring import describe_model, measure
from vllm_overlay.dotcache.calibration.sample import CALIBRATION_TOKENS, random_tokens
from vllm_overlay.dotcache.config import Options
from vllm_overlay.dotcache.layers import Layer, find_layers
from vllm_overlay.dotcache.ops.basis import Basis, Statistics
from vllm_overlay.dotcache.shadow.backend import Measurements, ShadowImpl

logger = init_logger(f"vllm.{__name__}")


@torch.inference_mode()
def set_up(worker: Worker) -> None:
    """Fix each layer's basis for the worker's life, and start reporting to /metrics."""
    config, layers = worker.vllm_config, find_layers(worker.get_model(), worker.get_draft_model())
    if getattr(worker, "dotcache_is_set_up", False):
        return  # A later warm-up, with pages alive.
    if not layers and config.parallel_config.pipeline_parallel_size == 1:
        raise ValueError("No layer of this model can use DotCache. Use another --kv-cache-dtype.")
    if path := Options.of(config).calibration:
        file = Calibration.load(path)
        file.check(
            path, describe_model(config), {layer.name: layer.signature() for layer in layers}
        )
        statistics = {layer.name: _own_heads(file.layers[layer.name], layer) for layer in layers}
    else:
        tokens = random_tokens(CALIBRATION_TOKENS, config.model_config.get_vocab_size())
        statistics = measure(worker, layers, [tokens])
    for layer in layers:
        basis = Basis.of(statistics[layer.name], layer.rope(), layer.impl.longest)
        # In place: graphs may hold the addresses.
        layer.impl.basis(worker.device).key_gain.copy_(basis.key_gain)
        layer.impl.basis(worker.device).key_means.copy_(basis.key_means)
        if isinstance(layer.impl, ShadowImpl):
            layer.impl.measurements = Measurements(worker.device)
    worker.dotcache_is_set_up = True
    metrics.add_source(partial(_samples, layers))
    logger.info(
        "DotCache: %d layers have their key statistics from %s.", len(layers), path or "start-up"
    )


def _own_heads(statistics: Statistics, layer: Layer) -> Statistics:
    heads = layer.heads(len(statistics.key_mean))
    return Statistics(statistics.key_mean[heads], statistics.key_gain[heads], statistics.turns)


def _samples(layers: Sequence[Layer]) -> Iterator[metrics.Sample]:
    pool = sum(
        layer.attention.kv_cache.shape[:3].numel() * layer.impl.form.token_bytes for layer in layers
    )
    text = "DotCache pages in the blocks that requests hold, on one rank."
    yield metrics.Sample("vllm:dotcache_resident_bytes", text, "cache_share", {}, pool)
    yield metrics.Sample(
        "vllm:dotcache_pool_bytes", "The same for a full cache.", "gauge", {}, pool
    )
    for layer in layers:
        if isinstance(layer.impl, ShadowImpl):
            yield from layer.impl.samples(layer.name, layer.attention.kv_cache)
