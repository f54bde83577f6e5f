"""A model state that gives each request a slot of records, as the runner adds and removes them."""

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.mamba_utils import get_mamba_groups

from vllm_overlay.recoverssm.protocol import bind_layers


class _WithSlots(MambaHybridModelState):
    def __init__(
        self,
        vllm_config: VllmConfig,
        model: torch.nn.Module,
        encoder_cache: EncoderCache | None,
        device: torch.device,
    ) -> None:
        super().__init__(vllm_config, model, encoder_cache, device)
        self.slots, self.recoverssm = bind_layers(vllm_config, device)
        self.recoverssm.samples_come_late = not get_pp_group().is_last_rank
        self._tokens_in_flight = (1 + vllm_config.max_concurrent_batches) * self.slots.max_query_len
        self._ones = self.num_accepted_tokens_gpu.clone()

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, block_tables: BlockTables
    ) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        self._block_tables = block_tables
        # A request holds a block in each Mamba group, and in at least one attention group.
        groups = len(set().union(*get_mamba_groups(kv_cache_config).values()))
        groups += groups < len(kv_cache_config.kv_cache_groups)
        self.slots.reserve(kv_cache_config.num_blocks // groups)

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self.slots.add(
            new_req_data.req_id,
            req_index,
            # Streaming input adds the request anew, and goes on from its page.
            may_defer=not new_req_data.resumable,
            ending=new_req_data.ending,
            read_only=self._block_tables.redirect_writes_to_null_block,
        )

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self.slots.remove(req_id)

    def preprocess_state(self, input_batch: InputBatch, *args: object, **kwargs: object) -> None:
        """Begin a step. The runner skips this for dummy batches."""
        if self.prefix_caching and self._may_change_blocks(input_batch):
            super().preprocess_state(input_batch, *args, **kwargs)
        self.slots.begin_step(input_batch.idx_mapping_np, input_batch.is_prefilling_np)

    def _may_change_blocks(self, input_batch: InputBatch) -> bool:
        """Whether vLLM's two launches, which copy states to their next blocks, may have work."""
        if input_batch.is_prefilling_np.any():
            return True
        # The host's lengths count the drafts of all steps in flight as accepted.
        longest = input_batch.seq_lens_cpu_upper_bound.numpy()[: input_batch.num_reqs]
        return (longest % self._mamba_ctx.block_size <= self._tokens_in_flight).any()

    def postprocess_state(
        self, idx_mapping: torch.Tensor, num_sampled: torch.Tensor | int, *_: object
    ) -> None:
        """Without the lengths, vLLM leaves the states at block boundaries to the commit."""
        super().postprocess_state(idx_mapping, num_sampled)

    def prepare_attn(self, *args: object, **kwargs: object) -> dict[str, object]:
        try:
            return super().prepare_attn(*args, **kwargs)
        finally:
            self.slots.end_step()

    def commit_unsampled(self, input_batch: InputBatch) -> None:
        """Commit the rows without drafts, on a pipeline rank that gets its samples steps later."""
        self.recoverssm.commit_step(
            self._ones[: input_batch.num_reqs], input_batch.idx_mapping,
            state_indices=self._mamba_state_idx_gpu if self.prefix_caching else None,
            num_accepted_tokens=self.num_accepted_tokens_gpu, known=True,
        )  # fmt: skip

    def note_sampled_tokens(self, tokens: torch.Tensor) -> None:
        self.recoverssm.sampled_tokens = tokens


def with_slots(stock: type[MambaHybridModelState]) -> type[MambaHybridModelState]:
    """Add the slots to a model's state class, which may be its own."""
    return type(stock.__name__, (_WithSlots, stock), {})
