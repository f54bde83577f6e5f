"""Qwen's GDN layer with RecoverSSM. Its core is an op of ours, at which no graph breaks."""

import torch
from transformers import PretrainedConfig
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock
from vllm.utils.multi_stream_utils import execute_in_parallel
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
    eager_bypass_custom_op,
)

from vllm_overlay.recoverssm.gdn.backend import GDNRecoverSSMBackend, GDNRecoverSSMMetadata
from vllm_overlay.recoverssm.gdn.ops.prefill import gdn_prefill
from vllm_overlay.recoverssm.gdn.ops.tensors import GatedNorm, Gates, Tokens
from vllm_overlay.recoverssm.gdn.ops.verify import gdn_verify
from vllm_overlay.recoverssm.launches import Launches
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.tensors import RecordSpec, ShortConv
from vllm_overlay.recoverssm.protocol import RecurrentLayer


class RecoverSSMGatedDeltaNet(RecurrentLayer, stock.QwenGatedDeltaNetAttention):
    _exports_checkpoints = False  # Stock's kernels get no step with one, and need no buffer.

    def __init__(
        self, config: PretrainedConfig, vllm_config: VllmConfig, *args: object, **kwargs: object
    ) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        # --use-replayssm also names stock's ring decode, which this layer does not run.
        self.use_replayssm = False
        self.replayssm_buffer_len = None
        self.requires_grid_checkpoint_alignment = False
        # Stock's warm-up then compiles the norm that `_prefill_as_stock` runs.
        self.enable_fused_gdn_spec_decode = True
        self._forward_method = self.forward_cuda
        self._launches = Launches(vllm_config)

    def get_record_spec(self) -> RecordSpec:
        shape, dtype = self.get_state_shape()[1], self.get_state_dtype()[1]
        return RecordSpec(self.num_k_heads // self.tp_size, self.model_config.dtype, shape, dtype)

    @staticmethod
    def _replayssm_unsupported_reason(
        vllm_config: VllmConfig, beta_scale: float = 1.0
    ) -> str | None:
        return None  # Those are the ring decode's limits. Ours were checked with the config.

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return super().get_state_shape()[:2]  # The conv and SSM states; no rings.

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return super().get_state_dtype()[:2]

    def get_attn_backend(self) -> type[GDNRecoverSSMBackend]:
        return GDNRecoverSSMBackend

    def forward_cuda(
        self, hidden_states: torch.Tensor, qkvz_input: QuantizedActivation | None = None
    ) -> torch.Tensor:
        qkvz, ba = self._project(hidden_states, hidden_states if qkvz_input is None else qkvz_input)
        if self.gqa_interleaved_layout:
            *parts, gate, b, a = self.fix_query_key_value_ordering(qkvz, ba)
            qkv = torch.cat([part.flatten(1) for part in parts], dim=1)
            b, a = b.contiguous(), a.contiguous()
        else:
            channels = self.conv_dim // self.tp_size
            qkv, gate = qkvz[:, :channels], qkvz[:, channels:].unflatten(1, (-1, self.head_v_dim))
            b, a = self.split_ba(ba)
        out = hidden_states.new_empty(gate.shape)
        _run_core(qkv, b, a, gate, out, _encode_layer_name(self.prefix))
        return self.out_proj(out.flatten(1))[0]

    def _project(
        self, hidden_states: torch.Tensor, qkvz_input: torch.Tensor | QuantizedActivation
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run both input projections. In a small graph, b and a's takes stock's side stream."""
        narrow = (
            len(hidden_states) <= stock._BA_PROJ_OVERLAP_MAX_TOKENS if self._ba_stream else False
        )
        if not (narrow and torch.cuda.is_current_stream_capturing()):
            return self.in_proj_qkvz(qkvz_input)[0], self.in_proj_ba(hidden_states)[0]
        (qkvz, _), [(ba, _)] = execute_in_parallel(
            lambda: self.in_proj_qkvz(qkvz_input), [lambda: self.in_proj_ba(hidden_states)],
            self._ba_events[0], [self._ba_events[1]], [self._ba_stream], enable=True,
        )  # fmt: skip
        return qkvz, ba

    def _forward_core_fused_norm(
        self,
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        output_gate: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        by_layer = get_forward_context().attn_metadata
        metadata = by_layer.get(self.prefix) if isinstance(by_layer, dict) else None
        if metadata is None:  # Memory profiling.
            core_attn_out.zero_()
            self._warmup_prefill_kernels(mixed_qkv, 0)
            return

        conv = ShortConv(self.conv1d.weight.squeeze(1), self.conv_state)
        tokens = Tokens(mixed_qkv.new_empty(mixed_qkv.shape), a, b)
        gates, states = Gates(self.A_log, self.dt_bias, self.beta_scale), self.ssm_state
        sigmoid = self.norm.activation == "sigmoid"
        norm = GatedNorm(output_gate, self.norm.weight, self.norm.eps, sigmoid)
        all_rows, prefills = self._launches.choose(metadata, len(mixed_qkv))
        for rows in all_rows:
            conv_verify(mixed_qkv, conv, rows, tokens.qkv)
            gdn_verify(tokens, gates, states, rows, self.records, core_attn_out, norm)
        if prefills is not None:
            heads = {"l2norm_heads": 2 * self.records.keys.shape[1], "head_size": self.head_k_dim}
            conv_prefill(mixed_qkv, conv, prefills, tokens.qkv, **heads)
            gdn_prefill(tokens, gates, states, prefills, core_attn_out, norm)
        if metadata.stock_prefills:
            self._prefill_as_stock(metadata, (mixed_qkv, b, a, output_gate), core_attn_out)

    def _prefill_as_stock(
        self, metadata: GDNRecoverSSMMetadata, inputs: tuple[torch.Tensor, ...], out: torch.Tensor
    ) -> None:
        if not (metadata.requests and metadata.requests.num_spec_decodes):
            super()._forward_core_fused_norm(*inputs, out)
            return
        tokens = metadata.non_spec_token_indx
        prefilled = out.new_empty(len(tokens), *out.shape[1:])
        super()._forward_core_fused_norm(*(x.index_select(0, tokens) for x in inputs), prefilled)
        out.index_copy_(0, tokens, prefilled)


def _core(
    qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    gate: torch.Tensor,
    out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    layer._forward_core_fused_norm(qkv, b, a, gate, out)


direct_register_custom_op("recoverssm_gdn_core", _core, mutates_args=["out"])
_run_core = eager_bypass_custom_op("recoverssm_gdn_core", _core)
