"""The builder for a kind of layer whose kernels take every row, and read only the layout."""

from copy import copy

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.builder import RecurrentMetadata, RecurrentMetadataBuilder


class LayoutMetadataBuilder(RecurrentMetadataBuilder):
    """Upstream's builder is no base of it: none of its buffers and launches are needed."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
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
    ) -> RecurrentMetadata:
        batch = common_attn_metadata
        metadata = RecurrentMetadata(requests=self._planner.describe(batch, None))
        return self._planned(metadata, batch.block_table_tensor, batch.mamba_prefill_checkpoints)

    def update_block_table(
        self, metadata: RecurrentMetadata, blk_table: torch.Tensor, slot_mapping: torch.Tensor
    ) -> RecurrentMetadata:
        return self._planned(copy(metadata), blk_table)
