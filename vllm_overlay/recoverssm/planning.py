"""From vLLM's batch to a cache group's plan: one upload, and one launch a group."""

from dataclasses import dataclass
from math import gcd

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.checkpoint import (
    MambaPrefillCheckpointBuilder,
    compute_mamba_prefill_checkpoints,
)
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_overlay.recoverssm.ops import batch as columns
from vllm_overlay.recoverssm.ops import rings
from vllm_overlay.recoverssm.ops.batch import BatchPlan, plan_batch
from vllm_overlay.recoverssm.ops.tensors import CHUNK
from vllm_overlay.recoverssm.slots import Slots
from vllm_overlay.recoverssm.step import Committer, Step


@dataclass(frozen=True)
class Requests:
    """What all cache groups share of a step."""

    batch: CommonAttentionMetadata
    table: torch.Tensor  # For `plan_batch`.
    verifying: int  # Rows.
    prefilling: int


class Planner:
    def __init__(
        self,
        checkpoints: MambaPrefillCheckpointBuilder,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        spec, scheduler = checkpoints.kv_cache_spec, vllm_config.scheduler_config
        self.committer = Committer(spec, layer_names, vllm_config, device)
        self.plan = BatchPlan.allocate(
            scheduler.max_num_seqs, scheduler.max_num_batched_tokens, device
        )
        self._config, self._checkpoints = vllm_config, checkpoints
        self._slots = Slots.of(vllm_config, device)
        self._block_size = (
            spec.block_size if vllm_config.cache_config.enable_prefix_caching else None
        )
        assert (checkpoints.checkpoint_alignment or 0) % CHUNK == 0
        # A fold ends on every block boundary, so the prefix cache holds whole states.
        self._interval = gcd(rings.INTERVAL, self._block_size or 0)

    def describe(self, batch: CommonAttentionMetadata, drafts: torch.Tensor) -> Requests:
        """`drafts` comes from `verified_drafts`."""
        lengths = np.diff(batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1])
        verifies = drafts.numpy() >= 0
        prefills = np.flatnonzero(~verifies & (lengths > 0))
        table = self._slots.rows(batch.num_reqs)
        table[~verifies, columns.SLOT] = -1
        np.minimum(table[:, columns.INTERVAL], self._interval, out=table[:, columns.INTERVAL])
        if len(prefills):
            seq_lens = batch.seq_lens_cpu_upper_bound.numpy()[prefills]
            table[prefills, columns.CHECKPOINT] = self._checkpoint_offsets(
                seq_lens, lengths[prefills]
            )
        on_device = async_tensor_h2d(table, device=batch.seq_lens.device, dtype=torch.int32)
        return Requests(batch, on_device, int(verifies.sum()), len(prefills))

    def step(
        self, requests: Requests, block_table: torch.Tensor, *, reports_column: bool
    ) -> Step | None:
        """Fill this group's plan. Returns what the commit needs, if any row verifies."""
        batch, folded = requests.batch, self._slots.folded
        plan_batch(
            requests.table, batch.query_start_loc, batch.seq_lens, block_table, self._block_size,
            folded, self.plan,
        )  # fmt: skip
        if not requests.verifying:
            return None
        paging = self.committer.paging(block_table, batch.seq_lens)
        rows = self.plan.first_rows(batch.num_reqs)
        return Step(self.committer, rows, paging, reports_column, folded)

    def _checkpoint_offsets(self, seq_lens: np.ndarray, lengths: np.ndarray) -> list[int] | int:
        """By the rule with which the scheduler has set blocks aside for them."""
        cache, alignment = self._config.cache_config, self._checkpoints.checkpoint_alignment
        # The sizes are not resolved yet while vLLM profiles its graphs.
        needed = (
            self._block_size,
            alignment,
            cache.hash_block_size,
            cache.cache_hit_alignment_tokens,
        )
        if None in needed:
            return 0
        return compute_mamba_prefill_checkpoints(
            seq_lens.tolist(),
            lengths.tolist(),
            hash_block_size=cache.hash_block_size,
            mamba_block_size=self._block_size,
            checkpoint_alignment=alignment,
            cache_hit_alignment_tokens=cache.cache_hit_alignment_tokens,
            num_hash_lookahead_tokens=self._config.num_hash_lookahead_tokens,
        )[0]
