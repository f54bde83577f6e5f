"""A worker that builds all that vLLM's GPU worker would, on the meta device, and counts it."""

from copy import deepcopy
from math import ceil

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.parallel_state import single_pp_stage
from vllm.multimodal.gpu_ipc_memory import reserve_mm_ipc_gpu_memory
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes
from vllm.v1.worker.gpu.attn_utils import init_attn_backend
from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states import init_model_state
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_overlay.cli.features import features
from vllm_overlay.cli.plan.dry_run import estimates, layers
from vllm_overlay.cli.plan.dry_run.meta import DEVICE, ShapesOnlyLoader
from vllm_overlay.cli.plan.dry_run.platform import CONTEXT_BYTES, TOTAL_BYTES, DescribedCard
from vllm_overlay.cli.plan.results import LayerReport, Memory


class _MetaRunner(GPUModelRunner):
    """The large parts of vLLM's runner, whose own constructor and loading make CUDA streams."""

    def __init__(self, config: VllmConfig) -> None:
        self.vllm_config, stage, model_config = config, get_pp_group(), config.model_config
        self.dcp_size = config.parallel_config.decode_context_parallel_size
        self.samples = stage.is_last_rank and model_config.runner_type != "pooling"
        init_workspace_manager(DEVICE)
        self.model = ShapesOnlyLoader(config.load_config).load_model(config, model_config)
        saved = estimates.weights_saved(config, self.model)
        if config.lora_config:
            self.model = self.load_lora_model(self.model, config, DEVICE)
        requests, self.speculator = _request_state(config), None
        if config.speculative_config is not None and stage.is_last_rank:
            self.speculator = init_speculator(config, DEVICE, requests)
        if isinstance(self.speculator, DraftModelSpeculator):
            with single_pp_stage():
                self.speculator.load_model(self.model)
            self.speculator.free_unused_weights(self.model)
        models = (model for model in (self.model, self.get_draft_model()) if model is not None)
        weights = {tensor.untyped_storage() for model in models for tensor in model.parameters()}
        DescribedCard.weights_bytes = sum(storage.nbytes() for storage in weights) - saved

        encodes = model_config.supports_multimodal_inputs and stage.is_first_rank
        encoder_cache = EncoderCache() if encodes else None
        self.model_state = init_model_state(config, self.model, encoder_cache, DEVICE)
        if self.samples:
            sizes = requests.max_num_reqs, requests.vocab_size
            self.sampler = Sampler(config, *sizes, DEVICE, requests)


def _request_state(config: VllmConfig) -> RequestState:
    """The runner's request state. Its tokens stay on the host, unless a drafter searches them."""
    scheduler, model, drafts = (
        config.scheduler_config,
        config.model_config,
        config.speculative_config,
    )
    searched = drafts and drafts.speculator_config.prefer_dense_token_history
    return RequestState(
        scheduler.max_num_seqs, model.max_model_len if searched else 1,
        scheduler.max_num_batched_tokens, config.num_speculative_tokens, model.get_vocab_size(),
        DEVICE, use_dense_all_token_ids=True,
    )  # fmt: skip


class MetaWorker(WorkerBase):
    def __init__(self, vllm_config: VllmConfig, rank: int) -> None:
        super().__init__(vllm_config, 0, rank, "")
        self._groups: list[AttentionGroup] = []
        self._blocks = self._block_bytes = 0

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self.model_runner = _MetaRunner(self.vllm_config)
        DescribedCard.update_block_size_for_backend(self.vllm_config)
        for feature in features().values():
            feature.dry_start(self, DEVICE)

    def get_model(self) -> torch.nn.Module:
        return self.model_runner.get_model()

    def get_draft_model(self) -> torch.nn.Module | None:
        return self.model_runner.get_draft_model()

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return self.model_runner.get_kv_cache_layer_configs()

    def extensible_kv_cache_unsupported_reason(self) -> None:
        """Every described card has virtual memory management."""

    def disable_extensible_kv_cache(self) -> None:
        self.cache_config.enable_extensible_kv_cache = False

    def determine_available_memory(self) -> int:
        """The cache's room. An extensible one is sized once more after warm-up."""
        return self.memory().cache

    def initialize_from_config(self, configs: list[KVCacheConfig]) -> None:
        config, cache = self.vllm_config, deepcopy(configs[self.rank])
        self._blocks = self.cache_config.num_gpu_blocks = cache.num_blocks
        self._block_bytes = max((t.size for t in cache.kv_cache_tensors), default=0) // self._blocks
        self.cache_config.hash_block_size = cache.hash_block_size
        self.cache_config.cache_hit_alignment_tokens = cache.cache_hit_alignment_tokens
        groups, support, _ = init_attn_backend(cache, config, DEVICE)
        self._groups = [group for each in groups for group in each]
        self.compilation_config.resolve_cudagraph_mode_and_sizes(
            support.min_cg_support, support.min_cg_attn_backend, 1 + config.num_speculative_tokens,
            kv_cache_config=cache, max_num_reqs=self.scheduler_config.max_num_seqs,
        )  # fmt: skip

    def compile_or_warm_up_model(self) -> CompilationTimes:
        blocks = self.memory().cache // self._block_bytes if self._block_bytes else None
        return CompilationTimes(0.0, 0.0, blocks)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def extend_kv_cache(self, num_blocks: int) -> None:
        """There is nothing to allocate."""

    def layers(self) -> list[LayerReport]:
        return [*layers.describe(self.vllm_config, self._groups)]

    def memory(self) -> Memory:
        config, cache = self.vllm_config, self.cache_config
        weights, counted = DescribedCard.weights_bytes, DescribedCard.memory_allocated()
        peak = estimates.activations(config, self.get_model(), self.model_runner.samples)
        graphs = estimates.graphs(config, self.get_model())
        workspace = estimates.workspace(config, self.get_model())
        held = counted + workspace + graphs
        runtime = CONTEXT_BYTES + estimates.driver_growth(config) + estimates.communicators(config)
        requested = ceil(TOTAL_BYTES * cache.resolved_gpu_memory_utilization)
        if cache.num_gpu_blocks_override:
            room = self._blocks * self._block_bytes
        elif cache.enable_extensible_kv_cache:
            free = TOTAL_BYTES - runtime
            room = measure_kv_cache_bytes(
                init_free_memory=free, free_memory=free - held, committed_bytes=0,
                requested_memory=requested, transient_peak_bytes=peak,
            )  # fmt: skip
        else:
            room = cache.kv_cache_memory_bytes or max(0, requested - held - peak)
        beside = sum(feature.beside_cache(self, room) for feature in features().values())
        counted, held = counted + beside, held + beside
        if not (cache.num_gpu_blocks_override or cache.kv_cache_memory_bytes):
            room -= beside
        if room:
            room = reserve_mm_ipc_gpu_memory(room, self.model_config.multimodal_config)
        spare = TOTAL_BYTES - held - peak - runtime - room
        return Memory(weights, counted - weights, peak + workspace, graphs, runtime, room, spare)
