"""The builder for a kind of layer whose kernels take every row, and read only the layout."""

from dataclasses import dataclass, replace

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.builder import (
    RecurrentMetadata,
    RecurrentMetadataBuilder,
    StepRequests,
)


@dataclass
class LayoutMetadata(RecurrentMetadata):
    requests: StepRequests | None = None


class LayoutMetadataBuilder(RecurrentMetadataBuilder):
    """Upstream's builder is no base of it: none of its buffers and launches are needed."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    _checkpoint_alignment = 1
    supports_update_block_table = True

    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, vllm_config.num_spec_tokens_for_verification > 0)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LayoutMetadata:
        batch = common_attn_metadata
        requests = self._describe(batch, None)
        own = self._fill_layout(requests, batch.block_table_tensor, reports_column=True)
        metadata = LayoutMetadata(
            commit=own,
            layout=self._layout,
            own_prefills=requests.num_prefills > 0,
            requests=requests,
        )
        # In a step with a prefill checkpoint, vLLM builds every group's metadata anew.
        if own and (leader := self._slots.leader_of(own)) is not own:
            leader.followers.append(own)
            metadata.follows = True
        return metadata

    def update_block_table(
        self, metadata: LayoutMetadata, blk_table: torch.Tensor, slot_mapping: torch.Tensor
    ) -> LayoutMetadata:
        assert metadata.requests is not None
        own = self._fill_layout(metadata.requests, blk_table, reports_column=False)
        if metadata.commit and own:
            self._slots.leader_of(metadata.commit).followers.append(own)
        return replace(metadata, commit=own, follows=True, layout=self._layout)
