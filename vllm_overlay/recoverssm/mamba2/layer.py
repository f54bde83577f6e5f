"""The Mamba2 mixer with RecoverSSM. Its conv and scan are an op of ours, at which no graph breaks.

The projections and the gated norm are upstream's. A norm's group spans heads, and may span ranks.
"""

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
    eager_bypass_custom_op,
)

from vllm_overlay.recoverssm.launches import Launches
from vllm_overlay.recoverssm.mamba2.backend import Mamba2RecoverSSMBackend
from vllm_overlay.recoverssm.mamba2.ops.prefill import allocate_scratch, mamba2_prefill
from vllm_overlay.recoverssm.mamba2.ops.tensors import Tokens, Weights
from vllm_overlay.recoverssm.mamba2.ops.verify import mamba2_verify
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.tensors import RecordSpec, ShortConv
from vllm_overlay.recoverssm.protocol import RecurrentLayer


class RecoverSSMMambaMixer2(RecurrentLayer, MambaMixer2):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if self.activation not in ("silu", "swish"):
            raise ValueError(
                f"The model's config gives Mamba2's conv the activation {self.activation!r}, and "
                "its kernels have only silu. Correct the config."
            )
        if self.num_heads * self.head_dim != self.intermediate_size:
            raise ValueError(
                f"The model's config gives Mamba2 {self.num_heads} heads of {self.head_dim}, which "
                f"do not make its inner size of {self.intermediate_size}. Correct the config."
            )
        if self.head_dim % 8 or self.tped_intermediate_size % 16:
            raise ValueError(
                "RecoverSSM needs Mamba2 heads of a multiple of 8, and a multiple of 16 channels a "
                f"rank, not {self.head_dim} and {self.tped_intermediate_size}. Leave out "
                "--use-replayssm."
            )
        # --use-replayssm also names stock's ring, which would lie in the page.
        self.use_replayssm, self.replayssm_buffer_len = False, None
        self.kv_cache = (torch.tensor([]), torch.tensor([]))
        self._launches = Launches(get_current_vllm_config())

    def get_record_spec(self) -> RecordSpec:
        shape, dtype = self.get_state_shape()[1], self.get_state_dtype()[1]
        return RecordSpec(self.n_groups // self.tp_size, self.model_config.dtype, shape, dtype)

    def get_attn_backend(self) -> type[Mamba2RecoverSSMBackend]:
        return Mamba2RecoverSSMBackend

    def forward(
        self, hidden_states: torch.Tensor, mup_vector: torch.Tensor | None = None
    ) -> torch.Tensor:
        gate, projected = self._project_in(hidden_states)
        if mup_vector is not None:
            projected = projected * mup_vector
            gate = projected[:, : self.tped_intermediate_size]
        out = hidden_states.new_empty(gate.shape)
        _run_core(projected, out, _encode_layer_name(self.prefix))
        return self.out_proj(self.norm(out, gate))[0]

    def conv_ssm_forward(self, projected_states: torch.Tensor, output: torch.Tensor) -> None:
        # The gate comes first, unless its weights have a format of their own.
        heads = self.tped_dt_size
        xbc = projected_states[:, -heads - self.tped_conv_size : -heads]
        tokens = Tokens(xbc.new_empty(xbc.shape), projected_states[:, -heads:])
        by_layer = get_forward_context().attn_metadata
        if not (metadata := by_layer and by_layer.get(self.prefix)):  # Memory profiling.
            allocate_scratch(tokens)
            output.zero_()
            return

        conv = ShortConv(self.conv_weights, self.conv_state, bias=self.conv1d.bias)
        weights, out = Weights(self.A, self.D, self.dt_bias), output.view(len(xbc), heads, -1)
        all_rows, prefills = self._launches.choose(metadata, len(xbc))
        for rows in all_rows:
            conv_verify(xbc, conv, rows, tokens.xbc)
            mamba2_verify(tokens, weights, self.ssm_state, rows, self.records, out)
        if prefills is not None:
            conv_prefill(xbc, conv, prefills, tokens.xbc)
            mamba2_prefill(tokens, weights, self.ssm_state, prefills, out)


def _core(projected: torch.Tensor, out: torch.Tensor, layer_name: LayerNameType) -> None:
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    layer.conv_ssm_forward(projected, out)


direct_register_custom_op("recoverssm_mamba2_core", _core, mutates_args=["out"])
_run_core = eager_bypass_custom_op("recoverssm_mamba2_core", _core)
