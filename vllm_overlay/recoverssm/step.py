"""What GDN and PLE share in a step: which rows verify, and the commit after sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.recoverssm_metadata import (
    RecoverSSMMetadata,
    RecoverSSMPostprocessMetadata,
)
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.common import metrics
from vllm_overlay.recoverssm.ops.commit import commit_states, commit_windows
from vllm_overlay.recoverssm.ops.plan import Paging, Plan
from vllm_overlay.recoverssm.ops.tensors import LayerStack, Rows

_COMMITS = metrics.Counter(
    "vllm:recoverssm_commits", "Commits of accepted tokens: one a step and cache group."
)


def conv_windows(layer: Any) -> torch.Tensor:
    """The layer's conv cache as [blocks, channels, columns], in either layout."""
    return layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].transpose(1, 2)


def verified_drafts(
    batch: CommonAttentionMetadata, drafts: torch.Tensor | None, window: int
) -> torch.Tensor:
    """vLLM's draft counts on the CPU, with -1 for each row that does not verify.

    Dummy batches can mark a row wider than the records as speculative: it goes to prefill.
    """
    if drafts is None:
        return torch.full((batch.num_reqs,), -1, dtype=torch.int32, device="cpu")
    offsets = batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1]
    counts = drafts.numpy()[: batch.num_reqs].copy()
    counts[offsets[1:] - offsets[:-1] > window] = -1
    return torch.from_numpy(counts)


class Committer:
    """Commits for the layers of one cache group, with one launch for each kind of state."""

    def __init__(
        self,
        spec: MambaSpec,
        layer_names: Sequence[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        self.window = vllm_config.num_speculative_tokens + 1
        # The spec's size, not the cache config's: another group may have shrunk that.
        self._block_size = spec.block_size
        self._prefix_caching = vllm_config.cache_config.enable_prefix_caching
        if self._prefix_caching and self._block_size < self.window:
            raise ValueError(
                f"RecoverSSM with prefix caching needs blocks of at least {self.window} tokens, "
                f"so that a step crosses one boundary at most, not {self._block_size}. "
                "Raise --block-size, or lower num_speculative_tokens."
            )
        layers = vllm_config.compilation_config.static_forward_context
        self._layers = [layers[name] for name in layer_names]
        self._plan = Plan.allocate(vllm_config.scheduler_config.max_num_seqs, device)
        self._addresses: list[int] = []

    def paging(self, block_table: torch.Tensor, seq_lens: torch.Tensor) -> Paging | None:
        return Paging(block_table, seq_lens, self._block_size) if self._prefix_caching else None

    def commit(self, num_sampled: torch.Tensor, rows: Rows, paging: Paging | None) -> Plan:
        self._follow_cache()
        first, count = self._layers[0], len(num_sampled)
        windows = conv_windows(first)
        history = windows.shape[2] - (self.window - 1)
        commit_windows(windows, history, self._windows, num_sampled, rows, paging, self._plan)
        if self._states:
            commit_states(first.kv_cache[1], first.records, self._states, self._plan, count)
        _COMMITS.add(1)
        return self._plan

    def _follow_cache(self) -> None:
        """vLLM binds a new cache after profiling, so we keep offsets and never the tensors."""
        addresses = [layer.kv_cache[0].data_ptr() for layer in self._layers]
        if addresses == self._addresses:
            return
        self._windows = LayerStack([layer.kv_cache[:1] for layer in self._layers])
        recurrent = [
            (layer.kv_cache[1], layer.records.updates, layer.records.keys, layer.records.decays)
            for layer in self._layers
            if len(layer.kv_cache) > 1  # PLE has a window only.
        ]
        self._states = LayerStack(recurrent) if recurrent else None
        self._addresses = addresses


@dataclass(frozen=True)
class Step:
    """One group's verifying rows, from the forward pass until the commit."""

    committer: Committer
    rows: Rows
    paging: Paging | None
    # A request has one running column for all groups, so not every group need report it.
    reports_column: bool = True


@dataclass
class StepMetadata(RecoverSSMMetadata):
    """The part of a backend's metadata that vLLM calls after sampling."""

    step: Step | None = None  # None if no row verifies.

    def commit_recoverssm_state(
        self, num_accepted_tokens: torch.Tensor
    ) -> RecoverSSMPostprocessMetadata | None:
        if (step := self.step) is None:
            return None
        plan = step.committer.commit(num_accepted_tokens, step.rows, step.paging)
        if step.paging is None or not step.reports_column:
            return None
        return RecoverSSMPostprocessMetadata(
            num_spec_decodes=len(num_accepted_tokens),
            request_indices=None,
            block_table=step.paging.block_table,
            num_computed_tokens=plan.origins,
            block_size=step.paging.block_size,
        )
