"""Qwen's GDN layer with RecoverSSM: we verify, and stock's code does the prefills."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

from vllm_overlay.recoverssm.gdn_backend import GDNRecoverSSMBackend, GDNRecoverSSMMetadata
from vllm_overlay.recoverssm.ops.tensors import GatedNorm, Gates, Records, Rows, Tokens
from vllm_overlay.recoverssm.ops.verify import gdn_verify
from vllm_overlay.recoverssm.step import conv_windows

logger = init_logger(f"vllm.{__name__}")


class RecoverSSMGatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, config: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        # --use-replayssm also names stock's ring decode, which this layer does not run.
        self.use_replayssm = False
        self.replayssm_buffer_len = None
        # Made with the weights, so that memory profiling counts them and graphs keep the address.
        self.records = Records.allocate(
            vllm_config.scheduler_config.max_num_seqs,
            self.num_spec + 1,
            self.num_k_heads // self.tp_size,
            self.get_state_shape()[1],
            self.model_config.dtype,
        )
        self._warmed_up = False
        logger.info_once(
            "GDN layers verify with RecoverSSM. Its records take %.0f MiB a layer, "
            "in proportion to --max-num-seqs.",
            sum(tensor.nbytes for tensor in vars(self.records).values()) / 2**20,
        )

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

    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        if (metadata := self._verifying_metadata()) is None:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
            return
        self._verify(metadata, mixed_qkv, b, a, core_attn_out, None)
        if metadata.num_prefills:
            tokens = metadata.non_spec_token_indx
            prefilled = core_attn_out.new_empty(len(tokens), *core_attn_out.shape[1:])
            inputs = (tensor.index_select(0, tokens) for tensor in (mixed_qkv, b, a))
            super()._forward_core(*inputs, prefilled)
            core_attn_out.index_copy_(0, tokens, prefilled)

    def _forward_core_fused_norm(
        self,
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        output_gate: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        metadata = self._verifying_metadata()
        if metadata is None or metadata.num_prefills:
            # Stock calls _forward_core, then norms every token.
            super()._forward_core_fused_norm(mixed_qkv, b, a, output_gate, core_attn_out)
            return
        sigmoid = self.norm.activation == "sigmoid"
        norm = GatedNorm(output_gate, self.norm.weight, self.norm.eps, sigmoid)
        self._verify(metadata, mixed_qkv, b, a, core_attn_out, norm)

    def _verifying_metadata(self) -> GDNRecoverSSMMetadata | None:
        by_layer = get_forward_context().attn_metadata
        metadata = by_layer.get(self.prefix) if isinstance(by_layer, dict) else None
        return metadata if metadata is not None and metadata.step is not None else None

    def _verify(
        self,
        metadata: GDNRecoverSSMMetadata,
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        out: torch.Tensor,
        norm: GatedNorm | None,
    ) -> None:
        assert metadata.step is not None
        rows = metadata.step.rows
        # In place, and only on the rows that have a block.
        qkv = causal_conv1d_update(
            mixed_qkv,
            conv_windows(self),
            self.conv1d.weight.squeeze(1),
            self.conv1d.bias,
            self.activation,
            conv_state_indices=rows.blocks,
            num_accepted_tokens=metadata.num_accepted_tokens,
            query_start_loc=rows.query_start_loc,
            max_query_len=self.records.window,
            validate_data=False,
        )
        inputs = Tokens(qkv, a, b), Gates(self.A_log, self.dt_bias, self.beta_scale)
        if not self._warmed_up:
            self._warm_up(*inputs, rows, out)
        gdn_verify(*inputs, self.kv_cache[1], rows, self.records, out, norm)

    def _warm_up(self, tokens: Tokens, gates: Gates, rows: Rows, out: torch.Tensor) -> None:
        """Compile what vLLM's warm-up misses. With no rows, a kernel compiles and does not run."""
        self._warmed_up = True
        states, none = self.kv_cache[1], rows.blocks[:0]
        # Beside a prefill, we verify without the norm.
        gdn_verify(tokens, gates, states, Rows(rows.query_start_loc, none), self.records, out)
        # A prefill saves its state at a block boundary for the prefix cache.
        if self.gdn_prefill_backend == "triton" and self.get_cache_checkpoint_alignment():
            self._checkpoint_exporter.export(
                MambaPrefillCheckpointMetadata(none, none),
                raw_qkv=tokens.qkv,
                conv_state=conv_windows(self),
                cu_seqlens=none,
                recurrent_checkpoint=states,
                recurrent_state=states,
            )
