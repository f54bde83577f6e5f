"""The GDN backend and its metadata builder.

Verifying rows stay where they are in the batch, with block 0 for all other rows. Stock's fields
describe the rest as a batch with no speculation, which stock's code then runs.
"""

from dataclasses import dataclass, replace

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import (
    GDNAttentionBackend,
    GDNAttentionMetadata,
    GDNAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.ops.tensors import Rows
from vllm_overlay.recoverssm.step import Committer, Step, StepMetadata, verified_drafts


@dataclass
class GDNRecoverSSMMetadata(StepMetadata, GDNAttentionMetadata):
    batch: CommonAttentionMetadata | None = None
    verifies: torch.Tensor | None = None  # [rows], or None if every row with a token does.


class GDNRecoverSSMMetadataBuilder(GDNAttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._committer = Committer(kv_cache_spec, layer_names, vllm_config, device)
        # Fixed addresses, for CUDA graphs.
        self._blocks = torch.empty(
            vllm_config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device
        )
        self._ones = torch.empty_like(self._blocks)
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
        drafts = verified_drafts(batch, num_decode_draft_tokens_cpu, self._committer.window)
        verifies = drafts.numpy() >= 0
        if not verifies.any():
            stock = super().build(common_prefix_len, batch, fast_build=fast_build)
            return GDNRecoverSSMMetadata(**vars(stock))

        # The commit has moved each window to the front, so the conv reads as after one token.
        # Filled at each step, because sleep mode discards buffers.
        ones = self._ones[: batch.num_reqs].fill_(1)
        offsets = batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1]
        if (offsets[1:] - offsets[:-1])[~verifies].any():
            stock = super().build(common_prefix_len, batch, ones, drafts, fast_build)
            metadata = GDNRecoverSSMMetadata(**vars(stock), verifies=stock.spec_sequence_masks)
            metadata.spec_sequence_masks = None
        else:
            metadata = GDNRecoverSSMMetadata(
                num_prefills=0,
                num_prefill_tokens=0,
                num_decodes=0,
                num_decode_tokens=0,
                num_spec_decodes=int(verifies.sum()),
                num_spec_decode_tokens=int(offsets[-1]),
                num_actual_tokens=batch.num_actual_tokens,
            )
        metadata.batch, metadata.num_accepted_tokens = batch, ones
        metadata.step = self._step(metadata, batch.block_table_tensor, reports_column=True)
        return metadata

    def update_block_table(
        self, metadata: GDNRecoverSSMMetadata, blk_table: torch.Tensor, slot_mapping: torch.Tensor
    ) -> GDNRecoverSSMMetadata:
        if metadata.step is None or metadata.num_prefills:
            metadata = super().update_block_table(metadata, blk_table, slot_mapping)
        if metadata.step is None:
            return metadata
        return replace(metadata, step=self._step(metadata, blk_table, reports_column=False))

    def _step(
        self, metadata: GDNRecoverSSMMetadata, block_table: torch.Tensor, *, reports_column: bool
    ) -> Step:
        batch = metadata.batch
        assert batch is not None
        paging = self._committer.paging(block_table, batch.seq_lens)
        running = getattr(self, "mamba_aligned_state_indices", None)
        if running is None:
            running = mamba_get_block_table_tensor(
                block_table, batch.seq_lens, self.kv_cache_spec, paging is not None, 0
            )
        blocks = self._blocks[: batch.num_reqs].copy_(running[: batch.num_reqs, 0])
        if metadata.verifies is not None:
            blocks.mul_(metadata.verifies)
        return Step(self._committer, Rows(batch.query_start_loc, blocks), paging, reports_column)


class GDNRecoverSSMBackend(GDNAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "GDN_RECOVERSSM"

    @staticmethod
    def get_builder_cls() -> type[GDNRecoverSSMMetadataBuilder]:
        return GDNRecoverSSMMetadataBuilder
