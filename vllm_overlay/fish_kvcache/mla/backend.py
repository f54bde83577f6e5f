"""vLLM's common MLA backend, which runs the prefills, with our kernels for its decode rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.config.cache import CacheDType
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionLayer,
    CommonAttentionMetadata,
    MultipleOf,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.builder import DeferredPlan
from vllm_overlay.fish_kvcache.counters import counters
from vllm_overlay.fish_kvcache.mla.ops import decode
from vllm_overlay.fish_kvcache.mla.ops.schedule import Plan, Planner

logger = init_logger(f"vllm.{__name__}")


@dataclass
class FishMLADecodeMetadata(MLACommonDecodeMetadata):
    plan: DeferredPlan[Plan]


class FishMLAMetadataBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar[QueryLenSupport] = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int:
        return max_decode_query_len(vllm_config)

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:  # fmt: skip
        # vLLM counts prefills up to this length as decodes: the limits of FLASHMLA, which is its
        # choice for FP8, and of FLASH_ATTN_MLA.
        self.reorder_batch_threshold = 128 if kv_cache_spec.dtype.itemsize == 1 else 512
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        scheduler, query_len = vllm_config.scheduler_config, max_decode_query_len(vllm_config)
        padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        tokens = max(scheduler.max_num_batched_tokens, padded) + scheduler.max_num_seqs * query_len
        self._counters = counters()
        self._planner = Planner(
            self.num_heads, gpu.gpu_limits(device).sms, scheduler.max_num_seqs, tokens,
            query_len if vllm_config.cache_config.enable_prefix_caching else 0,
            kv_cache_spec.block_size, self._counters.for_scheduler, device,
        )  # fmt: skip

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLACommonMetadata:  # fmt: skip
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if metadata.decode is None:
            self._counters.fallbacks.increment("prefill")
        return metadata

    def _build_decode(
        self, block_table_tensor: torch.Tensor, seq_lens_device: torch.Tensor, max_seq_len: int,
        query_start_loc_cpu: torch.Tensor, query_start_loc_device: torch.Tensor,
        num_decode_tokens: int, max_query_len: int, dcp_tot_seq_lens_device: torch.Tensor | None,
    ) -> FishMLADecodeMetadata:  # fmt: skip
        logger.info_once("FISH_KVCACHE: the first batch takes the fast path.")
        batch = query_start_loc_device, seq_lens_device, block_table_tensor, num_decode_tokens
        plan = DeferredPlan(partial(self._planner.plan, *batch))
        return FishMLADecodeMetadata(block_table_tensor, seq_lens_device, None, plan)

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        metadata.decode.plan.invalidate()  # A drafter has changed the lengths in place.


class FishMLAImpl(MLACommonImpl[MLACommonMetadata]):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._out_dtype, self._is_warm = torch.get_default_dtype(), False
        if (
            self.kv_lora_rank not in decode.LATENT_SIZES
            or self.qk_rope_head_dim != decode.ROPE_SIZE
        ):
            raise ValueError(
                f"FISH_KVCACHE takes MLA with a kv_lora_rank in {decode.LATENT_SIZES} and a "
                f"qk_rope_head_dim of {decode.ROPE_SIZE}, and this model has {self.kv_lora_rank} "
                f"and {self.qk_rope_head_dim}. Remove --attention-backend."
            )

    def forward_mqa(
        self, q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: MLACommonMetadata, layer: AttentionLayer,
    ) -> tuple[torch.Tensor, None]:  # fmt: skip
        cache, batch = kv_c_and_k_pe_cache, attn_metadata.decode
        q_latent, q_rope = q if isinstance(q, tuple) else q.split(self.kv_lora_rank, dim=-1)
        scales = (layer._q_scale, layer._k_scale) if cache.itemsize == 1 else None
        out = decode.attend(
            q_latent, q_rope, cache, batch.block_table, batch.plan.get(), self.scale,
            self._out_dtype, scales, warm_up=not self._is_warm,
        )  # fmt: skip
        self._is_warm = True
        return out, None


class FishMLABackend(MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[CacheDType]] = [
        "auto", "float16", "bfloat16", "fp8", "fp8_e4m3",
    ]  # fmt: skip

    @staticmethod
    def get_name() -> str:
        return "FISH_KVCACHE_MLA"

    @staticmethod
    def get_impl_cls() -> type[FishMLAImpl]:
        return FishMLAImpl

    @staticmethod
    def get_builder_cls() -> type[FishMLAMetadataBuilder]:
        return FishMLAMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int | MultipleOf]:
        return [MultipleOf(decode.BLOCK_SIZE_MULTIPLE)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [latent + decode.ROPE_SIZE for latent in decode.LATENT_SIZES]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: CacheDType | None,
        block_size: int | None, use_mla: bool, has_sink: bool, use_sparse: bool,
        use_mm_prefix: bool, device_capability: DeviceCapability,
    ) -> str | None:  # fmt: skip
        if (kv_cache_dtype or "").startswith("fp8") and device_capability.to_int() < 89:
            return "an FP8 cache needs compute capability 8.9"
        return None
