"""From vLLM's batch to a cache group's plan: one upload, and one launch a group."""

from dataclasses import dataclass
from math import gcd

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.ops import batch as columns
from vllm_overlay.recoverssm.ops import rings
from vllm_overlay.recoverssm.ops.batch import BatchPlan, plan_batch
from vllm_overlay.recoverssm.ops.tensors import CHUNK
from vllm_overlay.recoverssm.slots import Slots
from vllm_overlay.recoverssm.step import Committer, Step


@dataclass(frozen=True)
class Requests:
    """A step's rows. Cache groups share them, unless the step has prefill checkpoints."""

    batch: CommonAttentionMetadata
    table: torch.Tensor  # For `plan_batch`.
    verifying: int  # Rows.
    prefilling: int


class Planner:
    def __init__(
        self,
        spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        scheduler = vllm_config.scheduler_config
        self.committer = Committer(spec, layer_names, vllm_config, device)
        self.plan = BatchPlan.allocate(
            scheduler.max_num_seqs, scheduler.max_num_batched_tokens, device
        )
        self.slots = Slots.of(vllm_config, device)
        self._block_size = (
            spec.block_size if vllm_config.cache_config.enable_prefix_caching else None
        )
        # A fold ends on every block boundary, so the prefix cache holds whole states.
        self._interval = gcd(rings.INTERVAL, self._block_size or 0)

    def describe(self, batch: CommonAttentionMetadata, drafts: torch.Tensor) -> Requests:
        """`drafts` comes from `verified_drafts`."""
        lengths = np.diff(batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1])
        verifies = drafts.numpy() >= 0
        prefills = ~verifies & (lengths > 0)
        table = self.slots.rows(batch.num_reqs)
        table[~verifies, columns.SLOT] = -1
        np.minimum(table[:, columns.INTERVAL], self._interval, out=table[:, columns.INTERVAL])
        for row, (offset, block) in (batch.mamba_prefill_checkpoints or {}).items():
            assert offset % CHUNK == 0 and not verifies[row]
            table[row, [columns.CHECKPOINT, columns.CHECKPOINT_BLOCK]] = offset, block
        on_device = async_tensor_h2d(table, device=batch.seq_lens.device, dtype=torch.int32)
        return Requests(batch, on_device, int(verifies.sum()), int(prefills.sum()))

    def step(
        self, requests: Requests, block_table: torch.Tensor, *, reports_column: bool
    ) -> Step | None:
        """Fill this group's plan. Returns what the commit needs, if any row verifies."""
        batch, folded = requests.batch, self.slots.folded
        plan_batch(
            requests.table, batch.query_start_loc, batch.seq_lens, block_table, self._block_size,
            folded, self.plan,
        )  # fmt: skip
        if not requests.verifying:
            return None
        paging = self.committer.paging(block_table, batch.seq_lens)
        rows = self.plan.first_rows(batch.num_reqs)
        return Step(self.committer, rows, paging, reports_column, folded)
