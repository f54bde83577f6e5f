"""The backend of Qwen4Exp's PLE short conv. Stock's kernels run; only the rollback is ours."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.short_conv_attn import (
    PleShortConvAttentionBackend,
    PleShortConvAttentionMetadata,
    PleShortConvAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.ops.tensors import Rows
from vllm_overlay.recoverssm.step import Committer, Step, StepMetadata, verified_drafts


@dataclass
class PleRecoverSSMMetadata(StepMetadata, PleShortConvAttentionMetadata):
    pass


class PleRecoverSSMMetadataBuilder(PleShortConvAttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._committer = Committer(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        *,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> PleRecoverSSMMetadata:
        batch = common_attn_metadata
        stock = super().build(
            common_prefix_len,
            batch,
            fast_build,
            # The commit has moved each window to the front, so the conv reads at offset 0.
            num_accepted_tokens=torch.ones_like(batch.seq_lens),
            num_decode_draft_tokens_cpu=verified_drafts(
                batch, num_decode_draft_tokens_cpu, self._committer.window
            ),
            **kwargs,
        )
        if not stock.num_spec_decodes:
            return PleRecoverSSMMetadata(**vars(stock))
        blocks = stock.spec_state_indices_tensor.contiguous()
        if stock.spec_token_indx is not None:
            # Stock has gathered the verifying rows of a mixed batch; the commit takes every row.
            blocks = blocks.new_zeros(batch.num_reqs).masked_scatter_(
                stock.spec_sequence_masks, blocks
            )
        paging = self._committer.paging(batch.block_table_tensor, batch.seq_lens)
        step = Step(self._committer, Rows(batch.query_start_loc, blocks), paging)
        return PleRecoverSSMMetadata(**vars(stock), step=step)


class PleRecoverSSMBackend(PleShortConvAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "PLE_SHORT_CONV_RECOVERSSM"

    @staticmethod
    def get_builder_cls() -> type[PleRecoverSSMMetadataBuilder]:
        return PleRecoverSSMMetadataBuilder
