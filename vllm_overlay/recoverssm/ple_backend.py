"""The backend of Qwen4Exp's PLE short conv. It plans and commits the same rows as GDN's."""

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.short_conv_attn import (
    PleShortConvAttentionBackend,
    PleShortConvAttentionMetadata,
    PleShortConvAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.ops.conv import conv_prefills, conv_rows
from vllm_overlay.recoverssm.ops.tensors import ShortConv
from vllm_overlay.recoverssm.planning import Planner
from vllm_overlay.recoverssm.step import Launches, StepMetadata, verified_drafts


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
        self._planner = Planner(kv_cache_spec, layer_names, vllm_config, device)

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
        drafts = verified_drafts(batch, num_decode_draft_tokens_cpu, self._planner.committer.window)
        requests = self._planner.describe(batch, drafts)
        return PleRecoverSSMMetadata(
            step=self._planner.step(requests, batch.block_table_tensor, reports_column=False),
            plan=self._planner.plan,
            own_prefills=requests.prefilling > 0,
            num_reqs=batch.num_reqs,
            num_prefills=requests.prefilling,
            num_spec_decodes=requests.verifying,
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


class PleRecoverSSMBackend(PleShortConvAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "PLE_SHORT_CONV_RECOVERSSM"

    @staticmethod
    def get_builder_cls() -> type[PleRecoverSSMMetadataBuilder]:
        return PleRecoverSSMMetadataBuilder


def short_conv(
    launches: Launches,
    metadata: PleRecoverSSMMetadata,
    conv: ShortConv,
    inputs: torch.Tensor,
    out: torch.Tensor,
    residual: torch.Tensor | None,
) -> None:
    all_rows, prefills = launches.choose(metadata, len(inputs))
    for rows in all_rows:
        conv_rows(inputs, conv, rows, out, residual)
    if prefills is not None:
        conv_prefills(inputs, conv, prefills, out, residual)
