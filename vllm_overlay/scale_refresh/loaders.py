"""The refresh after a loader that brings weights which were processed elsewhere."""

from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from vllm_overlay.scale_refresh.refresh import refresh_surveyed
from vllm_overlay.scale_refresh.survey import survey

logger = init_logger("vllm." + __name__)


def after_load(loader: BaseModelLoader, model: nn.Module) -> nn.Module:
    """Refresh after a loader with its own `load_model`, which may have set no host copy."""
    if type(loader).load_model is not BaseModelLoader.load_model:
        found = survey(model)
        for fault in found.faults:
            logger.warning("%s, so its scales stay as %s left them.", fault, type(loader).__name__)
        refresh_surveyed(found)
    return model
