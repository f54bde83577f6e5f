"""For layers whose prefills FlashAttention cannot run: the same fast path beside TRITON_ATTN.

Each backend keeps the name of the one of upstream's that it stands for, and so its NIXL peers.
"""

from dataclasses import dataclass, replace

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer, CommonAttentionMetadata
from vllm.v1.attention.backends.composite import (
    create_composite_attention_backend,
)
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

from vllm_overlay.fish_kvcache.backend import FishKVCacheBackend
from vllm_overlay.fish_kvcache.images import ImageRouting, graph_support
from vllm_overlay.fish_kvcache.layer import FastPath, attend_decodes
from vllm_overlay.fish_kvcache.routing import Router, Step


@dataclass
class FishTritonMetadata(TritonAttentionMetadata):
    step: Step | None = None
    prefills: TritonAttentionMetadata | None = None


class FishTritonMetadataBuilder(TritonAttentionMetadataBuilder):
    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        stock = super().get_cudagraph_support(vllm_config, kv_cache_spec)
        return graph_support(stock, vllm_config, kv_cache_spec)

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.router = Router(kv_cache_spec, self.num_heads_q, layer_names, vllm_config, device)

    @property
    def captures_any_batch(self) -> bool:
        return self.router.reason is None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FishTritonMetadata:
        batch = common_attn_metadata
        stock = super().build(common_prefix_len, batch, fast_build)
        step, prefills = self.router.route(batch), None
        if step.plans and step.has_prefill:
            prefills = replace(stock, seq_lens=self.router.prefill_rows.seq_lens[: batch.num_reqs])
        return FishTritonMetadata(**vars(stock), step=step, prefills=prefills)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> TritonAttentionMetadata:
        with self.router.capturing():
            return super().build_for_cudagraph_capture(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: FishTritonMetadata) -> None:
        assert metadata.step is not None
        metadata.step.repeat()


class FishTritonImpl(TritonAttentionImpl):
    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        self.fast_path = FastPath(self)

    def fused_output_quant_supported(self, quant_key: QuantKey) -> bool:
        return False

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: FishTritonMetadata,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        plan = self.fast_path.plan_in(attn_metadata)
        rest = attn_metadata if plan is None else attn_metadata.prefills
        if plan is None or rest is not None:
            super().forward(layer, query, key, value, kv_cache, rest, output)
        if plan is not None:
            attend_decodes(self, layer, query, kv_cache, attn_metadata.block_table, plan, output)
        return output


class FishTritonBackend(TritonAttentionBackend):
    supported_dtypes = FishKVCacheBackend.supported_dtypes
    supported_kv_cache_dtypes = FishKVCacheBackend.supported_kv_cache_dtypes

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return FishKVCacheBackend.supports_compute_capability(capability)

    @staticmethod
    def get_impl_cls() -> type[FishTritonImpl]:
        return FishTritonImpl

    @staticmethod
    def get_builder_cls() -> type[FishTritonMetadataBuilder]:
        return FishTritonMetadataBuilder


# TRITON_ATTN runs the prefills of a batch that holds an image, and FlashAttention the others.
FishImageBackend = create_composite_attention_backend(
    FishTritonBackend,
    FishKVCacheBackend,
    name="FishImageBackend",
    backend_name="TRITON_FLASH_ATTN",
    module=__name__,
    routing_policy=ImageRouting,
)
