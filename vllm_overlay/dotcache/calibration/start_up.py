"""Setting a worker up: its statistics, now and after each weight update, and its metrics."""

from functools import partial

import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from vllm_overlay.common import weights
from vllm_overlay.dotcache import metrics, tails
from vllm_overlay.dotcache.calibration.calibrator import Calibrator
from vllm_overlay.dotcache.calibration.layers import CodedLayer, layers_of
from vllm_overlay.dotcache.config import must_agree, page_format, refuse_layer
from vllm_overlay.dotcache.shadow.backend import Measurements, ShadowImpl

logger = init_logger(f"vllm.{__name__}")


@torch.inference_mode()
def set_up(worker: Worker) -> None:
    """Calibrate and follow the weights. Nothing made here holds a layer, so all can be freed."""
    if getattr(worker, "dotcache_is_set_up", False):
        return  # A later warm-up, with pages alive.
    parallel, layers = worker.vllm_config.parallel_config, check_layers(worker)
    tails.allocate(worker)
    _follow_rotary_positions(worker, layers)
    calibrator = Calibrator(worker.vllm_config, layers)
    _follow_weights(calibrator, worker)
    if not must_agree(worker.vllm_config):
        weights.listen(worker, partial(_follow_weights, calibrator))
    elif not parallel.enable_elastic_ep:  # Its workers come and go, and all keep the file's.
        weights.check_with(worker, lambda worker: calibrator.check(worker, layers_of(worker)))
    if worker.vllm_config.kv_transfer_config and must_agree(worker.vllm_config):
        weights.set_page_format(worker, page_format(worker.vllm_config))
    worker.dotcache_is_set_up = True
    if layers:
        metrics.export([layer.attention for layer in layers])


def check_layers(worker: Worker) -> list[CodedLayer]:
    """Refuse what shows only once the model is built."""
    config, layers = worker.vllm_config, layers_of(worker)
    if not layers and config.parallel_config.pipeline_parallel_size == 1:
        raise ValueError("No layer of this model can use DotCache. Use another --kv-cache-dtype.")
    names = {layer.name for layer in layers}
    for name, other in config.compilation_config.static_forward_context.items():
        if (owner := getattr(other, "kv_sharing_target_layer_name", None)) in names:
            refuse_layer({f"a cache that another layer reads ({owner}, by {name})": True})
    return layers


def _follow_rotary_positions(worker: Worker, layers: list[CodedLayer]) -> None:
    """A drafter and a microbatch have positions of their own, and go by the index."""
    state = getattr(worker.model_runner.model_state, "rope_state", None)
    if state is not None and not worker.vllm_config.parallel_config.use_ubatching:
        for layer in layers:
            if not layer.drafts:
                layer.impl.rotary = state.positions[-1]  # In text, all dimensions agree.


def _follow_weights(calibrator: Calibrator, worker: Worker) -> None:
    layers = layers_of(worker)
    logger.info(
        "DotCache's key statistics: %s.", calibrator.calibrate(worker, layers) or "no layer here"
    )
    for layer in layers:
        if isinstance(layer.impl, ShadowImpl):
            layer.impl.measurements = Measurements(worker.device)
