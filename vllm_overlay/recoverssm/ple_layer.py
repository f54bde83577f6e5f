"""Qwen4Exp's PLE layer with RecoverSSM. Its short conv is ours, so no graph breaks at it."""

import torch
from transformers import PretrainedConfig
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.models.qwen4_exp.nvidia.ple_layer import Qwen4ExpPLELayer

from vllm_overlay.recoverssm.ops.tensors import ShortConv
from vllm_overlay.recoverssm.ple_backend import PleRecoverSSMBackend, short_conv
from vllm_overlay.recoverssm.step import Launches, conv_windows


class RecoverSSMPLELayer(Qwen4ExpPLELayer):
    def __init__(self, config: PretrainedConfig, vllm_config: VllmConfig, **kwargs: object) -> None:
        super().__init__(config, vllm_config, **kwargs)
        self._launches = Launches(vllm_config)

    def get_attn_backend(self) -> type[PleRecoverSSMBackend]:
        return PleRecoverSSMBackend

    def _short_conv(
        self, inputs: torch.Tensor, residual: torch.Tensor, outer_residual: torch.Tensor | None
    ) -> None:
        by_layer = get_forward_context().attn_metadata
        if not (metadata := by_layer and by_layer.get(self.prefix)):  # Memory profiling.
            super()._short_conv(inputs, residual, outer_residual)
            return
        weight = self.conv1d.weight.squeeze(1)
        conv = ShortConv(weight, conv_windows(self), self.short_conv_dilation)
        short_conv(self._launches, metadata, conv, inputs, residual, outer_residual)
