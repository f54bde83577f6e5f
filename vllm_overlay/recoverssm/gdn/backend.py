"""The GDN backend and its metadata builder.

Every row stays where it is in the batch, and the layout says which verify. Beyond the captured
sizes, stock's fields describe the prefills as a batch of their own, which stock's code then runs.
That saves no state inside a chunk, so a step with a checkpoint stays ours.
"""

from copy import copy
from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import (
    GDNAttentionBackend,
    GDNAttentionMetadata,
    GDNAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.builder import RecurrentMetadata, RecurrentMetadataBuilder
from vllm_overlay.recoverssm.config import max_capture_tokens


@dataclass
class GDNRecoverSSMMetadata(RecurrentMetadata, GDNAttentionMetadata):
    pass


class GDNRecoverSSMMetadataBuilder(RecurrentMetadataBuilder, GDNAttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Stock's build must keep the decode rows from its prefills, also where none has drafts.
        self.use_spec_decode = True
        self._max_capture_tokens = max_capture_tokens(vllm_config)
        # Stock grants these two only to its own class: later groups reuse the first one's
        # metadata, and the runner finds every group's running blocks in one launch.
        self.supports_update_block_table = device.type == "cuda"
        if self.supports_update_block_table:
            self.mamba_aligned_state_indices: torch.Tensor | None = None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        fast_build: bool = False,
    ) -> GDNRecoverSSMMetadata:
        batch = common_attn_metadata
        requests = self._planner.describe(batch, num_decode_draft_tokens_cpu)
        is_wide = batch.num_actual_tokens > self._max_capture_tokens
        if requests.num_prefills and is_wide and not batch.mamba_prefill_checkpoints:
            if num_accepted_tokens is None:
                num_accepted_tokens = batch.seq_lens.new_ones(batch.num_reqs)
            drafts = torch.from_numpy(requests.drafts)
            stock = super().build(common_prefix_len, batch, num_accepted_tokens, drafts, fast_build)
            metadata = GDNRecoverSSMMetadata(**vars(stock), requests=requests, stock_prefills=True)
            metadata.spec_sequence_masks = None
        else:
            verified = int(requests.lengths[requests.drafts >= 0].sum())
            metadata = GDNRecoverSSMMetadata(
                requests=requests,
                num_prefills=requests.num_prefills,
                num_prefill_tokens=int(requests.lengths.sum()) - verified,
                num_decodes=0,
                num_decode_tokens=0,
                num_spec_decodes=requests.num_spec_decodes,
                num_spec_decode_tokens=verified,
                num_actual_tokens=batch.num_actual_tokens,
            )
        return self._planned(metadata, batch.block_table_tensor, batch.mamba_prefill_checkpoints)

    def update_block_table(
        self, metadata: GDNRecoverSSMMetadata, blk_table: torch.Tensor, slot_mapping: torch.Tensor
    ) -> GDNRecoverSSMMetadata:
        if metadata.stock_prefills:
            metadata = super().update_block_table(metadata, blk_table, slot_mapping)
        return self._planned(copy(metadata), blk_table)


class GDNRecoverSSMBackend(GDNAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "GDN_RECOVERSSM"

    @staticmethod
    def get_builder_cls() -> type[GDNRecoverSSMMetadataBuilder]:
        return GDNRecoverSSMMetadataBuilder
