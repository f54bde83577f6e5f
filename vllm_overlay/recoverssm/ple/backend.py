"""The backend of Qwen4Exp's PLE short conv. It verifies and commits the same rows as GDN's."""

from dataclasses import dataclass

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.short_conv_attn import (
    PleShortConvAttentionBackend,
    PleShortConvAttentionMetadata,
    PleShortConvAttentionMetadataBuilder,
)

from vllm_overlay.recoverssm.builder import RecurrentMetadata, RecurrentMetadataBuilder


@dataclass
class PleRecoverSSMMetadata(RecurrentMetadata, PleShortConvAttentionMetadata):
    pass


class PleRecoverSSMMetadataBuilder(RecurrentMetadataBuilder, PleShortConvAttentionMetadataBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        *,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        **kwargs: object,
    ) -> PleRecoverSSMMetadata:
        batch = common_attn_metadata
        requests = self._planner.describe(batch, num_decode_draft_tokens_cpu)
        metadata = PleRecoverSSMMetadata(
            requests=requests,
            num_reqs=batch.num_reqs,
            num_prefills=requests.num_prefills,
            num_spec_decodes=requests.num_spec_decodes,
            num_actual_tokens=batch.num_actual_tokens,
            seq_lens=batch.seq_lens,
            # Only stock's conv reads the rest.
            num_prefill_tokens=0,
            num_decodes=0,
            num_decode_tokens=0,
            has_initial_states_p=None,
            query_start_loc_p=None,
            state_indices_tensor_p=None,
            state_indices_tensor_d=None,
            query_start_loc_d=None,
            num_accepted_tokens=None,
        )
        return self._planned(metadata, batch.block_table_tensor, batch.mamba_prefill_checkpoints)


class PleRecoverSSMBackend(PleShortConvAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "PLE_SHORT_CONV_RECOVERSSM"

    @staticmethod
    def get_builder_cls() -> type[PleRecoverSSMMetadataBuilder]:
        return PleRecoverSSMMetadataBuilder
