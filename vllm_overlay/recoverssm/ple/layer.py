"""Qwen4Exp's PLE layer with RecoverSSM. Its short conv is ours, so no graph breaks at it."""

import torch
from transformers import PretrainedConfig
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.models.qwen4_exp.nvidia.ple_layer import Qwen4ExpPLELayer

from vllm_overlay.recoverssm.launches import Launches
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.tensors import ShortConv
from vllm_overlay.recoverssm.ple.backend import PleRecoverSSMBackend
from vllm_overlay.recoverssm.protocol import RecurrentLayer


class RecoverSSMPLELayer(RecurrentLayer, Qwen4ExpPLELayer):
    def __init__(self, config: PretrainedConfig, vllm_config: VllmConfig, **kwargs: object) -> None:
        super().__init__(config, vllm_config, **kwargs)
        self._launches = Launches(vllm_config)

    def get_record_spec(self) -> None:
        return None

    def get_attn_backend(self) -> type[PleRecoverSSMBackend]:
        return PleRecoverSSMBackend

    def _short_conv(
        self, inputs: torch.Tensor, residual: torch.Tensor, outer_residual: torch.Tensor | None
    ) -> None:
        by_layer = get_forward_context().attn_metadata
        if not (metadata := by_layer and by_layer.get(self.prefix)):  # Memory profiling.
            super()._short_conv(inputs, residual, outer_residual)
            return
        conv = ShortConv(self.conv1d.weight.squeeze(1), self.conv_state, self.short_conv_dilation)
        all_rows, prefills = self._launches.choose(metadata, len(inputs))
        for rows in all_rows:
            conv_verify(inputs, conv, rows, residual, outer_residual)
        if prefills is not None:
            conv_prefill(inputs, conv, prefills, residual, outer_residual)
