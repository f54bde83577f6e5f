"""The backend DOTCACHE, which the cache type selects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, KVCacheSpec, KVQuantMode

from vllm_overlay.common.split_kv.plan import Plan, shared_scratch
from vllm_overlay.common.split_kv.schedule import Geometry
from vllm_overlay.dotcache.config import decode_width, refuse_layer, refuse_model, refuse_regrouping
from vllm_overlay.dotcache.dtypes import STORAGE
from vllm_overlay.dotcache.ops import decode
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.encode import encode, find_positions
from vllm_overlay.dotcache.ops.format import GROUP_TOKENS, KEY_BITS, PageFormat
from vllm_overlay.dotcache.prefill import Prefill, allocate_buffers, compile_widening


@dataclass
class DotCacheMetadata:
    num_actual_tokens: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    positions: torch.Tensor
    plan: Plan | None  # For rows as narrow as a decode, wherever they stand.
    prefill: Prefill | None


class DotCacheMetadataBuilder(AttentionMetadataBuilder[DotCacheMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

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
        self._planner = decode.make_planner(geometry, scheduler.max_num_seqs, device)
        # Drafters add a few slots a request to the batch.
        tokens = scheduler.max_num_batched_tokens + scheduler.max_num_seqs * self._width
        self._positions = torch.zeros(tokens, dtype=torch.int32, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> DotCacheMetadata:
        batch = common_attn_metadata
        offsets, lengths = batch.query_start_loc, batch.seq_lens[: batch.num_reqs]
        find_positions(offsets, lengths, self._positions)
        plan, prefill, narrow = None, None, True
        if batch.max_query_len > self._width:
            widths = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff()
            narrow = bool((widths <= self._width).any())
            prefill = Prefill.of(batch, self._width) if widths.max() > self._width else None
        if narrow:
            plan = self._planner.plan(offsets, lengths)
        return DotCacheMetadata(
            batch.num_actual_tokens, offsets, lengths, batch.block_table_tensor,
            batch.slot_mapping, self._positions, plan, prefill,
        )  # fmt: skip

    def update_draft_decode_metadata(self, metadata: DotCacheMetadata) -> None:
        assert metadata.plan is not None
        find_positions(metadata.query_start_loc, metadata.seq_lens, metadata.positions)
        metadata.plan.refresh(metadata.query_start_loc, metadata.seq_lens)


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
        self._fa_version = get_flash_attn_version(head_size=head_size)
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
            self.basis(query.device), shared_scratch(self.geometry, query.device)
            allocate_buffers(key, output)
            return output.fill_(0)
        self.write(key, value, kv_cache, attn_metadata)
        self.read((query, key, value), kv_cache, attn_metadata, output)
        return output

    def write(
        self, key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor, batch: DotCacheMetadata
    ) -> None:
        slots = batch.slot_mapping[: batch.num_actual_tokens]
        encode(key, value, cache, slots, batch.positions, self.basis(key.device), self.form)

    def read(
        self,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        cache: torch.Tensor,
        batch: DotCacheMetadata,
        out: torch.Tensor,
    ) -> None:
        basis = self.basis(out.device)
        if batch.prefill is not None:
            if not self._warmed_up:
                compile_widening(qkv[1], cache, batch.block_table, basis, self.form)
                self._warmed_up = True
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
