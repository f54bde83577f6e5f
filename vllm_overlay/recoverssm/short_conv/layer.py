"""LFM2's short conv with RecoverSSM. The conv is an op of ours, at which no graph breaks."""

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba import short_conv as stock
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
    eager_bypass_custom_op,
)

from vllm_overlay.recoverssm.launches import Launches
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.tensors import ShortConv
from vllm_overlay.recoverssm.protocol import RecurrentLayer
from vllm_overlay.recoverssm.short_conv.backend import ShortConvRecoverSSMBackend


class RecoverSSMShortConv(RecurrentLayer, stock.ShortConv):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._launches = Launches(get_current_vllm_config())

    def get_record_spec(self) -> None:
        return None

    def get_attn_backend(self) -> type[ShortConvRecoverSSMBackend]:
        return ShortConvRecoverSSMBackend

    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        B, C, x = self.in_proj(hidden_states)[0].chunk(3, dim=-1)
        convolved = x.new_zeros(x.shape)  # The kernels skip padding.
        _run_core(B * x, convolved, _encode_layer_name(self.prefix))
        output.copy_(self.out_proj(C * convolved)[0])

    def convolve(self, inputs: torch.Tensor, out: torch.Tensor) -> None:
        by_layer = get_forward_context().attn_metadata
        if not (metadata := by_layer and by_layer.get(self.prefix)):  # Memory profiling.
            return
        weight, bias = self.conv.weight.squeeze(1), self.conv.bias
        conv = ShortConv(weight, self.conv_state, bias=bias, silu=False)
        all_rows, prefills = self._launches.choose(metadata, len(inputs))
        for rows in all_rows:
            conv_verify(inputs, conv, rows, out)
        if prefills is not None:
            conv_prefill(inputs, conv, prefills, out)


def _core(inputs: torch.Tensor, out: torch.Tensor, layer_name: LayerNameType) -> None:
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    layer.convolve(inputs, out)


direct_register_custom_op("recoverssm_short_conv_core", _core, mutates_args=["out"])
_run_core = eager_bypass_custom_op("recoverssm_short_conv_core", _core)
