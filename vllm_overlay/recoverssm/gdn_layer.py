"""Qwen's GDN layer with RecoverSSM. Its core is an op of ours, at which no graph breaks."""

from typing import TYPE_CHECKING

import torch
from transformers import PretrainedConfig
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock
from vllm.utils.multi_stream_utils import execute_in_parallel
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
    eager_bypass_custom_op,
)

from vllm_overlay.recoverssm.gdn_backend import GDNRecoverSSMBackend, GDNRecoverSSMMetadata
from vllm_overlay.recoverssm.ops.conv import conv_prefills, conv_rows
from vllm_overlay.recoverssm.ops.prefill import gdn_prefill
from vllm_overlay.recoverssm.ops.tensors import GatedNorm, Gates, Records, ShortConv, Tokens
from vllm_overlay.recoverssm.ops.verify import gdn_verify
from vllm_overlay.recoverssm.step import Launches, conv_windows

if TYPE_CHECKING:
    from vllm_overlay.recoverssm.slots import Slots


class RecoverSSMGatedDeltaNet(stock.QwenGatedDeltaNetAttention):
    def __init__(
        self, config: PretrainedConfig, vllm_config: VllmConfig, *args: object, **kwargs: object
    ) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        # --use-replayssm also names stock's ring decode, which this layer does not run.
        self.use_replayssm = False
        self.replayssm_buffer_len = None
        self._forward_method = self.forward_cuda
        self.slots: Slots | None = None  # It sizes the records, once the weights are loaded.
        self.allocate_records(1)
        self.record_bytes = sum(tensor[0, :, 0].nbytes for tensor in vars(self.records).values())
        self._launches = Launches(vllm_config)
        self._export_is_compiled = False

    def allocate_records(self, slots: int, device: torch.device | None = None) -> None:
        key_heads, state = self.num_k_heads // self.tp_size, self.get_state_shape()[1]
        dtype = self.model_config.dtype
        self.records = Records.allocate(slots, self.num_spec + 1, key_heads, state, dtype, device)

    @staticmethod
    def _replayssm_unsupported_reason(
        vllm_config: VllmConfig, beta_scale: float = 1.0
    ) -> str | None:
        return None  # Those are the ring decode's limits. Ours were checked with the config.

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return super().get_state_shape()[:2]  # Conv window and state; no rings.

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
        """In a small graph, the narrow projection runs on the side stream that stock gives it."""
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

        conv = ShortConv(self.conv1d.weight.squeeze(1), conv_windows(self))
        tokens = Tokens(mixed_qkv.new_empty(mixed_qkv.shape), a, b)
        gates, states = Gates(self.A_log, self.dt_bias, self.beta_scale), self.kv_cache[1]
        sigmoid = self.norm.activation == "sigmoid"
        norm = GatedNorm(output_gate, self.norm.weight, self.norm.eps, sigmoid)
        all_rows, prefills = self._launches.choose(metadata, len(mixed_qkv))
        for rows in all_rows:
            conv_rows(mixed_qkv, conv, rows, tokens.qkv)
            gdn_verify(tokens, gates, states, rows, self.records, core_attn_out, norm)
        if prefills is not None:
            heads = {"unit_heads": 2 * self.records.keys.shape[1], "head_size": self.head_k_dim}
            conv_prefills(mixed_qkv, conv, prefills, tokens.qkv, **heads)
            gdn_prefill(tokens, gates, states, prefills, core_attn_out, norm)
        if metadata.stock_prefills:
            self._prefill_as_stock(metadata, (mixed_qkv, b, a, output_gate), core_attn_out)
        if not self._export_is_compiled:
            self._compile_checkpoint_export(mixed_qkv)

    def _prefill_as_stock(
        self, metadata: GDNRecoverSSMMetadata, inputs: tuple[torch.Tensor, ...], out: torch.Tensor
    ) -> None:
        if metadata.step is None:
            super()._forward_core_fused_norm(*inputs, out)
            return
        tokens = metadata.non_spec_token_indx
        prefilled = out.new_empty(len(tokens), *out.shape[1:])
        super()._forward_core_fused_norm(*(x.index_select(0, tokens) for x in inputs), prefilled)
        out.index_copy_(0, tokens, prefilled)

    def _compile_checkpoint_export(self, qkv: torch.Tensor) -> None:
        """vLLM's warm-up misses it. With no rows, a kernel compiles and does not run."""
        self._export_is_compiled = True
        if self.gdn_prefill_backend == "triton" and self.get_cache_checkpoint_alignment():
            none = qkv.new_empty(0, dtype=torch.int32)
            self._checkpoint_exporter.export(
                MambaPrefillCheckpointMetadata(none, none),
                raw_qkv=qkv,
                conv_state=conv_windows(self),
                cu_seqlens=none,
                recurrent_checkpoint=self.kv_cache[1],
                recurrent_state=self.kv_cache[1],
            )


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
