"""The backend DOTCACHE, which the cache type selects."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, KVCacheSpec, KVQuantMode

from vllm_overlay.common.split_kv.plan import Plan
from vllm_overlay.common.split_kv.schedule import Geometry
from vllm_overlay.dotcache import flash
from vllm_overlay.dotcache.config import (
    decode_width,
    images_are_two_way,
    refuse_layer,
    refuse_model,
    refuse_regrouping,
)
from vllm_overlay.dotcache.counters import shared_tokens
from vllm_overlay.dotcache.dtypes import STORAGE
from vllm_overlay.dotcache.ops import decode
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.encode import encode, find_positions
from vllm_overlay.dotcache.ops.format import GROUP_TOKENS, KEY_BITS, PageFormat
from vllm_overlay.dotcache.ops.turn_plan import TurnPlan
from vllm_overlay.dotcache.prefill import Prefill, allocate_at_most, compile_turns, compile_widening


@dataclass
class DotCacheMetadata:
    """Positions, plan and prefill are there after `prepare`.

    Where full graphs are captured the first layer calls that, and not the builder. A graph then
    holds the planning too, and a replay costs the host no launch.
    """

    num_actual_tokens: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    positions: torch.Tensor
    plan: Plan | None  # For rows as narrow as a decode, wherever they stand.
    prefill: Prefill | None
    turn_plan: TurnPlan | None = field(default=None, kw_only=True)
    planning: Callable[["DotCacheMetadata"], None] | None = field(default=None, kw_only=True)
    planned_in_capture: bool | None = field(default=None, kw_only=True)

    def prepare(self) -> None:
        # A warm-up may have used the same metadata, and a graph records none of that.
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self.planning is not None and self.planned_in_capture is not capturing:
            self.planned_in_capture = capturing
            self.planning(self)


class DotCacheMetadataBuilder(AttentionMetadataBuilder[DotCacheMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True
    captures_any_batch = True
    captures_beside = (FlashAttentionMetadataBuilder, TritonAttentionMetadataBuilder)

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        """The host lays images out, so their prefills cannot be captured."""
        support = cls._cudagraph_support
        fits = flash.fits_graphs(kv_cache_spec.head_size) and not images_are_two_way(vllm_config)
        downgrade = support == AttentionCGSupport.ALWAYS and not fits
        return AttentionCGSupport.UNIFORM_BATCH if downgrade else support

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        scheduler = vllm_config.scheduler_config
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        if not type(self).build.__module__.startswith(__package__):
            refuse_regrouping(layer, vllm_config)
        geometry = layer.impl.geometry
        self._width = geometry.queries
        self._two_way = images_are_two_way(vllm_config)
        rows = scheduler.max_num_seqs
        shared = kv_cache_spec.block_size if vllm_config.cache_config.enable_prefix_caching else 0
        self._planner = decode.make_planner(geometry, rows, device, block_size=shared)
        # Drafters add a few slots a request to the batch.
        tokens = scheduler.max_num_batched_tokens + rows * self._width
        self._turn_plan = TurnPlan(geometry, rows, tokens, device, block_size=shared)
        self._positions = torch.zeros(tokens, dtype=torch.int32, device=device)
        self._saved, self._compiled = shared_tokens().count, False

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> DotCacheMetadata:
        batch = common_attn_metadata
        metadata = DotCacheMetadata(
            batch.num_actual_tokens, batch.query_start_loc, batch.seq_lens[: batch.num_reqs],
            batch.block_table_tensor, batch.slot_mapping, self._positions, None, None,
            turn_plan=self._turn_plan, planning=partial(self._plan, batch, False),
        )  # fmt: skip
        if not self.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            metadata.prepare()
        return metadata

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> DotCacheMetadata:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)
        support = self.get_cudagraph_support(self.vllm_config, self.kv_cache_spec)
        if support == AttentionCGSupport.ALWAYS:
            metadata.planning = partial(self._plan, common_attn_metadata, True)
            metadata.planned_in_capture = None
        return metadata

    def update_draft_decode_metadata(self, metadata: DotCacheMetadata) -> None:
        metadata.planned_in_capture = None  # The lengths have changed in place.
        metadata.prepare()

    def _plan(
        self, batch: CommonAttentionMetadata, for_graph: bool, metadata: DotCacheMetadata
    ) -> None:
        offsets, lengths, table = metadata.query_start_loc, metadata.seq_lens, metadata.block_table
        if not self._compiled:  # vLLM's warm-up has no prefill over cached context.
            self._turn_plan.compile(table)
            self._compiled = True
        find_positions(offsets, lengths, self._positions)
        narrow = True
        if batch.max_query_len > self._width and for_graph:
            metadata.prefill = Prefill.of_any(batch, self._width, self._turn_plan)
        elif batch.max_query_len > self._width:
            widths = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff()
            narrow = bool((widths <= self._width).any())
            if batch.mm_req_doc_ranges and not self._two_way:
                batch = batch.replace(mm_req_doc_ranges=None)
            if widths.max() > self._width:
                metadata.prefill = Prefill.of(batch, self._width, self._turn_plan)
        if narrow:
            metadata.plan = self._planner.plan(
                offsets, lengths, block_table=table, saved=self._saved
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
        self.longest = vllm_config.model_config.max_model_len
        refuse_model({"ALiBi": alibi_slopes is not None})
        refuse_layer(
            {
                "a sliding window": sliding_window and sliding_window < self.longest,
                "layers that share another's cache": kv_sharing_target_layer_name,
                **{f"the option {name}": value is not None for name, value in other.items()},
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.form = PageFormat(head_size, KEY_BITS[kv_cache_dtype])
        self.soft_cap, self.sinks = logits_soft_cap or 0.0, sinks
        self.geometry = Geometry(num_heads, num_kv_heads, head_size, decode_width(vllm_config))
        self._fa_version = flash.version_for(head_size, vllm_config)
        self._most_rows = vllm_config.scheduler_config.max_num_seqs
        self._most_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._sharing = vllm_config.cache_config.enable_prefix_caching
        self._basis: Basis | None = None
        self.rope_name: str | None = None  # Of the candidate that the basis was made with.
        self._warmed_up = False
        # Calibration's view of each prefill: queries, keys and positions.
        self.observer: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None] | None = None

    def basis(self, device: torch.device) -> Basis:
        """Made in the profiling run: counted there, and outside what sleep mode discards."""
        if self._basis is None:
            self._basis = Basis.plain(self.num_kv_heads, self.head_size, self.longest, device)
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
            decode.reserve_scratch(self.geometry, self._most_rows, query.device, self._sharing)
            allocate_at_most(key, output)
            return output.fill_(0)
        self.write(key, value, kv_cache, attn_metadata)
        self.read((query, key, value), kv_cache, attn_metadata, output)
        return output

    def write(
        self, key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor, batch: DotCacheMetadata
    ) -> None:
        batch.prepare()
        slots = batch.slot_mapping[: batch.num_actual_tokens]
        encode(key, value, cache, slots, batch.positions, self.basis(key.device), self.form)

    def read(
        self,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        cache: torch.Tensor,
        batch: DotCacheMetadata,
        out: torch.Tensor,
    ) -> None:
        batch.prepare()
        basis = self.basis(out.device)
        if not self._warmed_up:
            self._warm_up(qkv, cache, batch)
        if batch.prefill is not None:
            if self.observer is not None:
                self.observer(
                    *(
                        tensor[batch.prefill.queries.tokens]
                        for tensor in (*qkv[:2], batch.positions)
                    )
                )
            batch.prefill.attend(
                qkv,
                cache,
                basis,
                self.form,
                out,
                sinks=self.sinks,
                softmax_scale=self.scale,
                softcap=self.soft_cap,
                fa_version=self._fa_version,
            )
        if batch.plan is not None:
            decode.attend(
                qkv[0],
                cache,
                batch.block_table,
                batch.plan,
                basis,
                self.form,
                self.scale,
                out,
                soft_cap=self.soft_cap,
                sinks=self.sinks,
            )

    def _warm_up(
        self,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        cache: torch.Tensor,
        batch: DotCacheMetadata,
    ) -> None:
        """Compile what vLLM's warm-up does not reach."""
        self._warmed_up, (query, key, _), table = True, qkv, batch.block_table
        basis = self.basis(query.device)
        compile_widening(key, cache, table, basis, self.form)
        if batch.turn_plan is not None:
            compile_turns(query, cache, table, batch.turn_plan, basis, self.form, self.soft_cap)
        if self._fa_version == 4:
            limits = self._most_rows, self._most_tokens
            flash.compile_variants(self.geometry, *limits, self.soft_cap, query.dtype, query.device)


class DotCacheBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(KEY_BITS)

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
        refuse_layer({"values and keys of different sizes": spec.head_size_v != spec.head_size})
        (key_bits,) = (bits for bits, dtype in STORAGE.items() if dtype == spec.dtype)
        return replace(
            spec, state_content_bytes=cls.token_bytes(PageFormat(spec.head_size, key_bits))
        )

    @staticmethod
    def token_bytes(form: PageFormat) -> int:
        return form.token_bytes
