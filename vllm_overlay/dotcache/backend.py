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
from vllm_overlay.common.attention.ops.geometry import Geometry, padded
from vllm_overlay.common.attention.ops.plan import DecodePlan, reserve_scratch
from vllm_overlay.common.attention.ops.split_kv import ScheduleCounts
from vllm_overlay.common.attention.ops.stream_k import StreamKSchedule
from vllm_overlay.common.metrics import Sample
from vllm_overlay.dotcache import config, flash, metrics
from vllm_overlay.dotcache.ops import decode, extend, tuning
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.format import FORMATS, GROUP_TOKENS, PageFormat
from vllm_overlay.dotcache.ops.padding import pad_heads
from vllm_overlay.dotcache.ops.positions import find_positions, find_shifts
from vllm_overlay.dotcache.ops.tail import TailIndex, TailPool, Tails
from vllm_overlay.dotcache.prefill import Prefill, allocate_at_most, compile_context_kernels


class StepPlan(NamedTuple):
    positions: torch.Tensor
    shifts: torch.Tensor | None
    tails: Tails | None
    # By sliding window, and empty if the step has none. Without the hybrid cache manager, layers
    # with and without a window are in one group.
    decodes: dict[int, DecodePlan]  # For the requests as short as a decode, wherever they stand.
    prefills: dict[int, Prefill]


@dataclass
class DotCacheMetadata:
    num_actual_tokens: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    extend_schedules: dict[int, StreamKSchedule]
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
        fits = flash.fits_graphs(padded(kv_cache_spec.head_size)) and not images
        downgrade = support == AttentionCGSupport.ALWAYS and not fits
        return AttentionCGSupport.UNIFORM_BATCH if downgrade else support

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:  # fmt: skip
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        context = vllm_config.compilation_config.static_forward_context
        layers = [context[name] for name in layer_names]
        if not type(self).build.__module__.startswith(__package__):
            config.refuse_regrouping(layers[0], vllm_config)
        impl, saved = layers[0].impl, metrics.shared_tokens().cells[""]
        geometry, windows = impl.geometry, {layer.impl.window for layer in layers}
        counts = replace(ScheduleCounts.allocate(device), shared_tokens=saved)
        self.make_planners(geometry, tuning.choose, windows, counts)
        two_way = config.images_are_two_way(vllm_config)
        self._two_way = {layer.impl.window for layer in layers if two_way and layer.use_mm_prefix}
        # Drafters add a few slots a request to the batch.
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        tokens += self.max_num_seqs * geometry.max_query_len
        sizes = self.max_num_seqs, tokens, device, self.shared_block_size
        self._extends = {
            window: extend.make_schedule(replace(geometry, sliding_window=window), *sizes)
            for window in windows
        }
        self._positions = torch.zeros(tokens, dtype=torch.int32, device=device)
        self._shifts = torch.zeros_like(self._positions)
        self._shifted = [layer for layer in layers if layer.impl.shifted]
        self._impl = impl
        self._tails: Tails | None = None
        if impl.tail_len:
            self._tails = Tails.allocate(self.max_num_seqs, impl.tail_len, tokens, device)
            # A pool needs one index, but microbatches and drafters have builders of their own.
            made = next(filter(None, (layer.impl.tail_index for layer in layers)), None)
            index = made or TailIndex(impl.max_tail_entries, device)
            for layer in layers:
                layer.impl.tail_index = index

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
        for schedule in self._extends.values():
            schedule.warm_up(batch.block_table_tensor)
        find_positions(batch.query_start_loc, batch.seq_lens[: batch.num_reqs], self._positions)
        shifts, tails = self._plan_shifts(batch), self._plan_tails(batch)
        max_decode_len, prefills, has_decodes = self.geometry.max_query_len, {}, True
        if batch.max_query_len > max_decode_len and for_graph:
            for window, schedule in self._extends.items():
                prefills[window] = Prefill.for_graph(batch, self.prefill_view, schedule)
        elif batch.max_query_len > max_decode_len:
            query_lens = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff()
            has_decodes = bool((query_lens <= max_decode_len).any())
            if query_lens.max() > max_decode_len:
                for window, schedule in self._extends.items():
                    one_way = batch.mm_req_doc_ranges and window not in self._two_way
                    own = batch.replace(mm_req_doc_ranges=None) if one_way else batch
                    prefills[window] = Prefill.of(own, max_decode_len, schedule)
        decodes = self.plan_decodes(batch) if has_decodes else {}
        return StepPlan(self._positions, shifts, tails, decodes, prefills)

    def _plan_shifts(self, batch: CommonAttentionMetadata) -> torch.Tensor | None:
        if not self._shifted:
            return None
        # The first to run: a connector that works layer by layer has loaded no other yet.
        layer = next((e for e in self._shifted if e.impl.rotary is not None), self._shifted[0])
        find_shifts(
            batch.query_start_loc, batch.seq_lens[: batch.num_reqs], layer.impl.rotary,
            batch.block_table_tensor, layer.impl.coded(layer.kv_cache), self._shifts,
        )  # fmt: skip
        return self._shifts

    def _plan_tails(self, batch: CommonAttentionMetadata) -> Tails | None:
        if self._tails is None:
            return None
        impl = self._impl
        return impl.tail_index.plan(
            (batch.query_start_loc, batch.seq_lens[: batch.num_reqs], batch.slot_mapping),
            batch.block_table_tensor, self._tails, block_size=self.kv_cache_spec.block_size,
            capacity=impl.tail_entries, length=impl.tail_len,
            max_decode_len=self.geometry.max_query_len,
        )  # fmt: skip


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
        head_size = padded(head_size)  # All but `forward` see the format's size.
        self.max_model_len = vllm_config.model_config.max_model_len
        config.refuse_model({"ALiBi": alibi_slopes is not None})
        # One that no sequence can outgrow is none.
        window = sliding_window or 0
        self.window = window if window < self.max_model_len else 0
        config.refuse_layer(
            {
                f"a sliding window at head size {head_size}": (
                    self.window and not flash.takes_windows(head_size)
                ),
                "layers that share another's cache": kv_sharing_target_layer_name,
                **{f"the option {name}": value is not None for name, value in other.items()},
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.form = PageFormat(head_size, FORMATS[kv_cache_dtype].key_bits)
        self.soft_cap, self.sinks = logits_soft_cap or 0.0, sinks
        sizes = num_heads, num_kv_heads, head_size, config.max_decode_len(vllm_config)
        self.geometry = tuning.for_codes(Geometry(*sizes, self.window))
        version = flash.version_for(head_size, vllm_config, self.window)
        self._flash = flash.Options(self.scale, self.soft_cap, version, self.window)
        self._max_num_seqs = vllm_config.scheduler_config.max_num_seqs
        self._max_num_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._sharing = vllm_config.cache_config.enable_prefix_caching
        self._basis: Basis | None = None
        self.dtype = vllm_config.model_config.dtype
        # A tail holds so many tokens for the step's first query, and then the drafts.
        tail = config.Options.of(vllm_config).tail
        self.tail_len = tail and tail + self.geometry.max_query_len - 1
        # Half of the entries are those of requests that have ended, and of prefills' chunks.
        self.max_tail_entries = 2 * self._max_num_seqs * self.tail_len
        self.tail_entries = self.tail_len  # Until the cache's size is known; see `tails.py`.
        self.tail_index: TailIndex | None = None
        self._tail: TailPool | None = None
        self.shifted = config.shifts_means(vllm_config)
        # The runner's buffer of each token's rotary position. Without it, the index stands in.
        self.rotary: torch.Tensor | None = None
        self.rope_name: str | None = None  # Of the candidate that the basis was made with.
        # Calibration's view of each prefill: queries, keys and positions.
        self.observer: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None] | None = None

    def basis(self, device: torch.device) -> Basis:
        """The layer's basis. The profiling run makes and counts it, outside what sleep discards."""
        if self._basis is None:
            self._basis = Basis.plain(self.num_kv_heads, self.head_size, self.max_model_len, device)
        return self._basis

    def tail(self, device: torch.device) -> TailPool | None:
        if self._tail is None and self.tail_len:
            sizes = self.tail_entries, self.num_kv_heads, self.head_size
            self._tail = TailPool.allocate(*sizes, self.dtype, device)
        return self._tail

    def resize_tail(self, entries: int, device: torch.device) -> None:
        """No graph may hold the pool yet. All the layers of a group need the same size."""
        self.tail_entries, self._tail = entries, None
        self.tail(device)

    def coded(self, kv_cache: torch.Tensor) -> CodedCache:
        device = kv_cache.device
        return CodedCache(kv_cache, self.basis(device), self.form, self.tail(device), self.shifted)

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
        if key.shape[2] == value.shape[2] == self.head_size:
            return self.attend(layer, (query, key, value), kv_cache, attn_metadata, output)
        query, key, value = pad_heads(query, key, value, self.head_size)
        wide = self.attend(
            layer, (query, key, value), kv_cache, attn_metadata, torch.empty_like(query)
        )
        return output.copy_(wide[:, :, : output.shape[2]])

    def attend(
        self, layer: AttentionLayer, qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        kv_cache: torch.Tensor, attn_metadata: DotCacheMetadata | None, output: torch.Tensor,
    ) -> torch.Tensor:  # fmt: skip
        query, key, value = qkv
        if attn_metadata is None:  # The profiling run.
            self.basis(query.device)
            limits = self._max_num_seqs, query.device, 16 * self._sharing
            reserve_scratch(self.geometry, tuning.choose, *limits)
            allocate_at_most(key, output, self.window)
            return output.fill_(0)
        cache = self.coded(kv_cache)
        self.write(key, value, cache, attn_metadata)
        self.read(qkv, cache, attn_metadata, output)
        return output

    def write(
        self, key: torch.Tensor, value: torch.Tensor, cache: CodedCache, batch: DotCacheMetadata
    ) -> None:
        slots, plan = batch.slot_mapping[: batch.num_actual_tokens], batch.plan.get()
        shifts = plan.shifts if cache.shifted else None
        encode(key, value, cache, slots, plan.positions, shifts=shifts, tails=plan.tails)

    def read(
        self, qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor], cache: CodedCache,
        batch: DotCacheMetadata, out: torch.Tensor,
    ) -> None:  # fmt: skip
        (query, key, _), plan = qkv, batch.plan.get()
        self.warm_up(qkv, cache, batch)
        if prefill := plan.prefills.get(self.window):
            if self.observer is not None:
                tokens = prefill.queries.tokens
                self.observer(query[tokens], key[tokens], plan.positions[tokens])
            prefill.attend(qkv, cache, out, self._flash, self.sinks, plan.positions)
        if decodes := plan.decodes.get(self.window):
            decode.attend(
                query, cache, batch.block_table, decodes, self.scale, out,
                soft_cap=self.soft_cap, sinks=self.sinks, tails=plan.tails,
            )  # fmt: skip

    @warm_up.once
    def warm_up(
        self, qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor], cache: CodedCache,
        batch: DotCacheMetadata,
    ) -> None:  # fmt: skip
        query, schedule = qkv[0], batch.extend_schedules[self.window]
        compile_context_kernels(qkv, cache, batch.block_table, schedule, self.soft_cap)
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
        return True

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
        size = padded(spec.head_size)
        config.refuse_layer({f"values of more than {size} channels": spec.head_size_v > size})
        (key_bits,) = (each.key_bits for each in FORMATS.values() if each.storage == spec.dtype)
        return replace(spec, state_content_bytes=cls.token_bytes(PageFormat(size, key_bits)))

    @staticmethod
    def token_bytes(form: PageFormat) -> int:
        return form.token_bytes
