"""What every kind of layer's metadata builder shares: it hands its group to the planner."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_overlay.recoverssm.commit import CacheGroup
from vllm_overlay.recoverssm.ops.layout import BatchLayout
from vllm_overlay.recoverssm.planner import Checkpoints, StepRequests
from vllm_overlay.recoverssm.protocol import RecurrentLayer


@dataclass
class RecurrentMetadata:
    """The part of a backend's metadata that our kernels read."""

    layout: BatchLayout | None = None
    requests: StepRequests | None = None
    stock_prefills: bool = False  # The batch has prefills, and upstream's kernels run them.


_Metadata = TypeVar("_Metadata", bound=RecurrentMetadata)


class RecurrentMetadataBuilder(AttentionMetadataBuilder):
    """A mixin that goes before upstream's builder for the layer."""

    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [*get_layers_from_vllm_config(vllm_config, RecurrentLayer, layer_names).values()]
        scheduler, self._planner = vllm_config.scheduler_config, layers[0].planner
        # The spec's size, not the cache config's: another group may have shrunk that.
        caching = vllm_config.cache_config.enable_prefix_caching
        block_size = kv_cache_spec.block_size if caching else None
        if block_size and block_size < (needed := layers[0].slots.max_query_len):
            raise ValueError(
                f"RecoverSSM with prefix caching needs blocks of at least {needed} tokens, "
                f"so that a step crosses one boundary at most, not {block_size}. "
                "Raise --block-size, or lower num_speculative_tokens."
            )
        sizes = scheduler.max_num_seqs, scheduler.max_num_batched_tokens
        self._group = CacheGroup(layers, BatchLayout.allocate(*sizes, device), block_size)

    def _planned(
        self, metadata: _Metadata, block_table: torch.Tensor, checkpoints: Checkpoints | None = None
    ) -> _Metadata:
        """Give this group's metadata its layout, which the planner fills before the forward."""
        self._planner.add(self._group, block_table, checkpoints)
        metadata.layout = self._group.layout
        return metadata
