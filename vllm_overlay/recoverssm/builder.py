"""What every kind of layer's metadata builder shares: one upload a step, and one launch a group."""

from dataclasses import dataclass, replace
from math import gcd
from typing import TypeVar

import numpy as np
import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.recoverssm_metadata import (
    RecoverSSMMetadata,
    RecoverSSMPostprocessMetadata,
)
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.commit import Committer, PendingCommit
from vllm_overlay.recoverssm.ops import layout
from vllm_overlay.recoverssm.ops.layout import BatchLayout, fill_layout
from vllm_overlay.recoverssm.ops.moves import Paging, StateMoves
from vllm_overlay.recoverssm.ops.rings import FOLD_INTERVAL
from vllm_overlay.recoverssm.ops.tensors import CHUNK
from vllm_overlay.recoverssm.protocol import RecurrentLayer


@dataclass(frozen=True)
class StepRequests:
    """A step's rows. Cache groups share them, unless the step has prefill checkpoints."""

    batch: CommonAttentionMetadata
    drafts: np.ndarray  # For each row, or -1 if it does not verify.
    table: torch.Tensor  # For `fill_layout`.
    num_spec_decodes: int
    num_prefills: int


@dataclass
class RecurrentMetadata(RecoverSSMMetadata):
    """The part of a backend's metadata that our kernels read, and vLLM calls after sampling."""

    commit: PendingCommit | None = None  # None if no row verifies.
    follows: bool = False  # Another group's commit includes this one.
    layout: BatchLayout | None = None
    requests: StepRequests | None = None
    own_prefills: bool = False  # The batch has prefills, and our kernels run them.
    stock_prefills: bool = False

    def commit_recoverssm_state(
        self, num_accepted_tokens: torch.Tensor
    ) -> RecoverSSMPostprocessMetadata | None:
        if (pending := self.commit) is None or self.follows:
            return None
        pending.committer.commit(pending, num_accepted_tokens)
        if pending.paging is None or not pending.reports_column:
            return None
        return RecoverSSMPostprocessMetadata(
            num_spec_decodes=len(num_accepted_tokens),
            request_indices=None,
            block_table=pending.paging.block_table,
            num_computed_tokens=pending.committer.moves.num_computed_tokens,
            block_size=pending.paging.block_size,
        )


_Metadata = TypeVar("_Metadata", bound=RecurrentMetadata)


class RecurrentMetadataBuilder(AttentionMetadataBuilder):
    """A mixin that goes before upstream's builder for the layer."""

    _checkpoint_alignment = CHUNK  # Of the offsets at which the layer's prefill can save a state.

    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [*get_layers_from_vllm_config(vllm_config, RecurrentLayer, layer_names).values()]
        scheduler, self._slots = vllm_config.scheduler_config, layers[0].slots
        # The spec's size, not the cache config's: another group may have shrunk that.
        caching = vllm_config.cache_config.enable_prefix_caching
        self._block_size = kv_cache_spec.block_size if caching else None
        if caching and kv_cache_spec.block_size < (needed := self._slots.max_query_len):
            raise ValueError(
                f"RecoverSSM with prefix caching needs blocks of at least {needed} tokens, "
                f"so that a step crosses one boundary at most, not {self._block_size}. "
                "Raise --block-size, or lower num_speculative_tokens."
            )
        # A fold ends on every block boundary, so the prefix cache holds whole states.
        self._interval = gcd(FOLD_INTERVAL, self._block_size or 0)
        self._committer = Committer(layers, StateMoves.allocate(scheduler.max_num_seqs, device))
        self._layout = BatchLayout.allocate(
            scheduler.max_num_seqs, scheduler.max_num_batched_tokens, device
        )

    def _describe(
        self, batch: CommonAttentionMetadata, num_draft_tokens: torch.Tensor | None
    ) -> StepRequests:
        """Decide which rows verify, and upload the table of them."""
        lengths = np.diff(batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1])
        # There are no counts without drafts, or with prefill_skip_draft_verification.
        if num_draft_tokens is None:
            drafts = np.where(batch.is_prefilling.numpy()[: batch.num_reqs], -1, lengths - 1)
        else:
            drafts = num_draft_tokens.numpy()[: batch.num_reqs]
        # A dummy batch can mark a row as speculative that is longer than the records.
        drafts = np.where(lengths > self._slots.max_query_len, -1, drafts)
        verifies = drafts >= 0
        prefills = ~verifies & (lengths > 0)
        table = self._slots.rows(batch.num_reqs)
        table[~verifies, layout.SLOT] = -1
        np.minimum(table[:, layout.INTERVAL], self._interval, out=table[:, layout.INTERVAL])
        for row, (offset, block) in (batch.mamba_prefill_checkpoints or {}).items():
            assert offset % self._checkpoint_alignment == 0 and not verifies[row]
            table[row, [layout.CHECKPOINT, layout.CHECKPOINT_BLOCK]] = offset, block
        on_device = async_tensor_h2d(table, device=batch.seq_lens.device, dtype=torch.int32)
        return StepRequests(batch, drafts, on_device, int(verifies.sum()), int(prefills.sum()))

    def _with_layout(self, metadata: _Metadata, requests: StepRequests) -> _Metadata:
        """Complete newly built metadata. The step's first such commit includes the later ones."""
        table = requests.batch.block_table_tensor
        metadata.requests, metadata.layout = requests, self._layout
        metadata.commit = own = self._fill_layout(requests, table, reports_column=True)
        # In a step with a prefill checkpoint, vLLM builds every group's metadata anew.
        if own and (leader := self._slots.leader_of(own)) is not own:
            leader.followers.append(own)
            metadata.follows = True
        return metadata

    def _following(self, metadata: _Metadata, block_table: torch.Tensor) -> _Metadata:
        """Copy another group's metadata for this group, whose commit joins that one's."""
        assert metadata.requests is not None
        own = self._fill_layout(metadata.requests, block_table, reports_column=False)
        if metadata.commit and own:
            self._slots.leader_of(metadata.commit).followers.append(own)
        return replace(metadata, commit=own, follows=True, layout=self._layout)

    def _fill_layout(
        self, requests: StepRequests, block_table: torch.Tensor, *, reports_column: bool
    ) -> PendingCommit | None:
        """Fill this group's layout. Returns what the commit needs, if any row verifies."""
        batch, block_size = requests.batch, self._block_size
        fill_layout(
            requests.table, batch.query_start_loc, batch.seq_lens, block_table, block_size,
            self._slots.folded, self._layout,
        )  # fmt: skip
        if not requests.num_spec_decodes:
            return None
        paging = None
        if block_size and self._slots.max_query_len > 1:  # Only drafts move a state.
            paging = Paging(block_table, batch.seq_lens, block_size)
        rows = self._layout.first_rows(batch.num_reqs)
        return PendingCommit(self._committer, rows, paging, reports_column)
