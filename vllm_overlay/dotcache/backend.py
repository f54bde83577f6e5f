"""The backend DOTCACHE, which the cache type selects."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, KVCacheSpec, KVQuantMode

from vllm_overlay.common import warm_up
from vllm_overlay.common.attention.builder import DeferredPlan, SplitKVBuilder
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import DecodePlan, reserve_scratch
from vllm_overlay.common.attention.ops.split_kv import ScheduleCounts
from vllm_overlay.common.attention.ops.stream_k import StreamKSchedule
from vllm_overlay.common.metrics import Sample
from vllm_overlay.dotcache import config, flash, metrics
from vllm_overlay.dotcache.ops import decode, extend, tuning
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.encode import encode, find_positions
from vllm_overlay.dotcache.ops.format import FORMATS, GROUP_TOKENS, PageFormat
from vllm_overlay.dotcache.prefill import Prefill, allocate_at_most, compile_context_kernels


class StepPlan(NamedTuple):
    positions: torch.Tensor
    decode: DecodePlan | None  # For the requests as short as a decode, wherever they stand.
    prefill: Prefill | None


@dataclass
class DotCacheMetadata:
    num_actual_tokens: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    extend_schedule: StreamKSchedule
    plan: DeferredPlan[StepPlan]


class DotCacheMetadataBuilder(SplitKVBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True
    captures_beside = (FlashAttentionMetadataBuilder, TritonAttentionMetadataBuilder)

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        # The host lays images out, so their prefills cannot be captured.
        support, images = cls._cudagraph_support, config.images_are_two_way(vllm_config)
        fits = flash.fits_graphs(kv_cache_spec.head_size) and not images
        downgrade = support == AttentionCGSupport.ALWAYS and not fits
        return AttentionCGSupport.UNIFORM_BATCH if downgrade else support

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:  # fmt: skip
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        if not type(self).build.__module__.startswith(__package__):
            config.refuse_regrouping(layer, vllm_config)
        geometry, saved = layer.impl.geometry, metrics.shared_tokens().cells[""]
        counts = replace(ScheduleCounts.allocate(device), shared_tokens=saved)
        self.make_planners(geometry, tuning.choose, [0], counts)
        self._two_way = config.images_are_two_way(vllm_config)
        # Drafters add a few slots a request to the batch.
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        tokens += self.max_num_seqs * geometry.max_query_len
        self._extends = extend.make_schedule(
            geometry, self.max_num_seqs, tokens, device, self.shared_block_size
        )
        self._positions = torch.zeros(tokens, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> DotCacheMetadata:  # fmt: skip
        batch, always = common_attn_metadata, AttentionCGSupport.ALWAYS
        for_graph = self.capturing and (
            self.get_cudagraph_support(self.vllm_config, self.kv_cache_spec) == always
        )
        return DotCacheMetadata(
            batch.num_actual_tokens, batch.query_start_loc, batch.seq_lens[: batch.num_reqs],
            batch.block_table_tensor, batch.slot_mapping, self._extends,
            DeferredPlan(partial(self._plan, batch, for_graph)),
        )  # fmt: skip

    def _plan(self, batch: CommonAttentionMetadata, for_graph: bool) -> StepPlan:
        self._extends.warm_up(batch.block_table_tensor)
        find_positions(batch.query_start_loc, batch.seq_lens[: batch.num_reqs], self._positions)
        max_decode_len, prefill, has_decodes = self.geometry.max_query_len, None, True
        if batch.max_query_len > max_decode_len and for_graph:
            prefill = Prefill.for_graph(batch, self.prefill_view, self._extends)
        elif batch.max_query_len > max_decode_len:
            query_lens = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff()
            has_decodes = bool((query_lens <= max_decode_len).any())
            if batch.mm_req_doc_ranges and not self._two_way:
                batch = batch.replace(mm_req_doc_ranges=None)
            if query_lens.max() > max_decode_len:
                prefill = Prefill.of(batch, max_decode_len, self._extends)
        return StepPlan(
            self._positions, self.plan_decodes(batch)[0] if has_decodes else None, prefill
        )


class DotCacheImpl(AttentionImpl[DotCacheMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: AttentionType = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **other: object,
    ) -> None:
        vllm_config = get_current_vllm_config()
        self.max_model_len = vllm_config.model_config.max_model_len
        config.refuse_model({"ALiBi": alibi_slopes is not None})
        config.refuse_layer(
            {
                "a sliding window": sliding_window and sliding_window < self.max_model_len,
                "layers that share another's cache": kv_sharing_target_layer_name,
                **{f"the option {name}": value is not None for name, value in other.items()},
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.form = PageFormat(head_size, FORMATS[kv_cache_dtype].key_bits)
        self.soft_cap, self.sinks = logits_soft_cap or 0.0, sinks
        sizes = num_heads, num_kv_heads, head_size, config.max_decode_len(vllm_config)
        self.geometry = tuning.for_codes(Geometry(*sizes))
        version = flash.version_for(head_size, vllm_config)
        self._flash = flash.Options(self.scale, self.soft_cap, version)
        self._max_num_seqs = vllm_config.scheduler_config.max_num_seqs
        self._max_num_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._sharing = vllm_config.cache_config.enable_prefix_caching
        self._basis: Basis | None = None
        self.rope_name: str | None = None  # Of the candidate that the basis was made with.
        # Calibration's view of each prefill: queries, keys and positions.
        self.observer: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None] | None = None

    def basis(self, device: torch.device) -> Basis:
        """The layer's basis. The profiling run makes and counts it, outside what sleep discards."""
        if self._basis is None:
            self._basis = Basis.plain(self.num_kv_heads, self.head_size, self.max_model_len, device)
        return self._basis

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: DotCacheMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        assert output_scale is None and output_block_scale is None
        if attn_metadata is None:  # The profiling run.
            self.basis(query.device)
            limits = self._max_num_seqs, query.device, 16 * self._sharing
            reserve_scratch(self.geometry, tuning.choose, *limits)
            allocate_at_most(key, output)
            return output.fill_(0)
        cache = CodedCache(kv_cache, self.basis(query.device), self.form)
        self.write(key, value, cache, attn_metadata)
        self.read((query, key, value), cache, attn_metadata, output)
        return output

    def write(
        self, key: torch.Tensor, value: torch.Tensor, cache: CodedCache, batch: DotCacheMetadata
    ) -> None:
        slots = batch.slot_mapping[: batch.num_actual_tokens]
        encode(key, value, cache, slots, batch.plan.get().positions)

    def read(
        self, qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor], cache: CodedCache,
        batch: DotCacheMetadata, out: torch.Tensor,
    ) -> None:  # fmt: skip
        (query, key, _), plan = qkv, batch.plan.get()
        self.warm_up(query, key, cache, batch)
        if plan.prefill is not None:
            if self.observer is not None:
                tokens = plan.prefill.queries.tokens
                self.observer(query[tokens], key[tokens], plan.positions[tokens])
            plan.prefill.attend(qkv, cache, out, self._flash, self.sinks)
        if plan.decode is not None:
            decode.attend(
                query, cache, batch.block_table, plan.decode, self.scale, out,
                soft_cap=self.soft_cap, sinks=self.sinks,
            )  # fmt: skip

    @warm_up.once
    def warm_up(
        self, query: torch.Tensor, key: torch.Tensor, cache: CodedCache, batch: DotCacheMetadata
    ) -> None:
        table, schedule = batch.block_table, batch.extend_schedule
        compile_context_kernels(query, key, cache, table, schedule, self.soft_cap)
        if self._flash.version == 4:
            limits = self._max_num_seqs, self._max_num_tokens
            flash.compile_variants(self.geometry, *limits, self.soft_cap, query.dtype, query.device)

    def samples(self, name: str, kv_cache: torch.Tensor) -> Iterable[Sample]:
        """The metrics of this one layer."""
        return ()


class DotCacheBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(FORMATS)

    @staticmethod
    def get_name() -> str:
        return "DOTCACHE"

    @staticmethod
    def get_impl_cls() -> type[DotCacheImpl]:
        return DotCacheImpl

    @staticmethod
    def get_builder_cls() -> type[DotCacheMetadataBuilder]:
        return DotCacheMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [MultipleOf(GROUP_TOKENS)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC  # A head's page must be one run of bytes.

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability >= DeviceCapability(8, 0)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True  # One that no sequence can outgrow; the layer refuses others.

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True  # A checkpoint's FP8 scales are simply not used.

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # Prefills are laid out from the host's lengths.

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:
            return spec  # vLLM also asks about the layers that stay exact.
        unequal = spec.head_size_v != spec.head_size
        config.refuse_layer({"values and keys of different sizes": unequal})
        (key_bits,) = (each.key_bits for each in FORMATS.values() if each.storage == spec.dtype)
        return replace(
            spec, state_content_bytes=cls.token_bytes(PageFormat(spec.head_size, key_bits))
        )

    @staticmethod
    def token_bytes(form: PageFormat) -> int:
        return form.token_bytes
