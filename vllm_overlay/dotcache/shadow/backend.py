"""Shadow mode: FlashAttention on a dense cache answers, and DotCache runs beside it.

A head's page holds the compressed tokens, then the same tokens dense. Decode steps are measured.
"""

import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer, CommonAttentionMetadata
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

from vllm_overlay.common.attention.ops.geometry import padded
from vllm_overlay.common.metrics import Sample
from vllm_overlay.dotcache.backend import (
    DotCacheBackend,
    DotCacheImpl,
    DotCacheMetadata,
    DotCacheMetadataBuilder,
)
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.format import FORMATS, PageFormat
from vllm_overlay.dotcache.shadow.figures import FIGURES, PREFIX


class Measurements:
    """One layer's running figures. They reach the host without a wait."""

    def __init__(self, device: torch.device) -> None:
        # Largest absolute and relative error, then the squares of all errors and of all outputs.
        self._errors = torch.zeros(4, dtype=torch.float64, device=device)
        self._on_host = torch.zeros(4, dtype=torch.float64, pin_memory=device.type == "cuda")
        self._pending: deque[list[torch.cuda.Event]] = deque()
        self._steps = 0
        # Medians of the latest steps: a kernel's first launch includes its compilation.
        self._encode_ms: deque[float] = deque(maxlen=128)
        self._decode_ms: deque[float] = deque(maxlen=128)

    def add(self, exact: torch.Tensor, ours: torch.Tensor, events: list[torch.cuda.Event]) -> None:
        """Add outputs [tokens, heads, D], with events before encode, before decode and after."""
        exact = exact.flatten(1).float()
        error = ours.flatten(1).float() - exact
        relative = error.norm(dim=1) / exact.norm(dim=1).clamp_min(1e-20)
        largest, sums = self._errors[:2], self._errors[2:]
        torch.maximum(largest, torch.stack([error.abs().max(), relative.max()]), out=largest)
        sums += torch.stack([error.square().sum(), exact.square().sum()])
        self._on_host.copy_(self._errors, non_blocking=True)
        self._pending.append(events)

    def figures(self) -> dict[str, float]:
        while self._pending and self._pending[0][-1].query():
            start, encoded, decoded = self._pending.popleft()
            self._encode_ms.append(start.elapsed_time(encoded))
            self._decode_ms.append(encoded.elapsed_time(decoded))
            self._steps += 1
        absolute, relative, error_squares, squares = self._on_host.tolist()
        return {
            "steps": self._steps,
            "max_absolute_error": absolute,
            "max_relative_error": relative,
            "rms_relative_error": (error_squares / (squares or 1)) ** 0.5,
            "encode_seconds": statistics.median(self._encode_ms or [0]) / 1e3,
            "decode_seconds": statistics.median(self._decode_ms or [0]) / 1e3,
        }


@dataclass
class ShadowMetadata(DotCacheMetadata):
    dense: FlashAttentionMetadata


class ShadowMetadataBuilder(DotCacheMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.NEVER
    supports_draft_decode_metadata_update = captures_any_batch = False

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        dense = {"kv_quant_mode": KVQuantMode.NONE, "state_content_bytes": None}
        spec = replace(kv_cache_spec, dtype=vllm_config.model_config.dtype, **dense)
        self._dense = FlashAttentionMetadataBuilder(spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> ShadowMetadata:
        ours = super().build(common_prefix_len, common_attn_metadata)
        # The dense attention is not timed, so it needs no schedule made ahead.
        dense = self._dense.build(common_prefix_len, common_attn_metadata, fast_build=True)
        return ShadowMetadata(**vars(ours), dense=dense)


class ShadowImpl(DotCacheImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.head_size > 256 and self._flash.version != 4:
            raise ValueError(
                f"At head size {self.head_size}, DotCache's shadow mode needs FlashAttention 4, "
                "which does not run here. Turn it off, and use vllm-graft compare."
            )
        self._dense = FlashAttentionImpl(
            self.num_heads,
            self.head_size,
            self.scale,
            self.num_kv_heads,
            None,
            self.window or None,
            "auto",
            self.soft_cap,
            sinks=self.sinks,
        )
        self.measurements: Measurements | None = None  # Until start-up is over.

    def attend(
        self, layer: AttentionLayer, qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        kv_cache: torch.Tensor, attn_metadata: DotCacheMetadata | None, output: torch.Tensor,
    ) -> torch.Tensor:  # fmt: skip
        query, key, value = qkv
        ours = torch.empty_like(output)
        if not isinstance(attn_metadata, ShadowMetadata):
            return super().attend(layer, qkv, kv_cache, None, output)
        compressed, (_, dense) = self.coded(kv_cache), self.split(kv_cache, key.dtype)
        decodes_only = not attn_metadata.plan.get().prefills
        self._dense.do_kv_cache_update(layer, key, value, dense, attn_metadata.slot_mapping)
        self._dense.forward(layer, query, key, value, dense, attn_metadata.dense, output)

        # Keeps the GPU busy while the launches are queued, so that the events time the kernels.
        torch.cuda._sleep(1_000_000)
        events = [_now()]
        self.write(key, value, compressed, attn_metadata)
        events.append(_now())
        if decodes_only or self.observer is not None:
            self.read(qkv, compressed, attn_metadata, ours)
        if decodes_only and self.measurements is not None:
            events.append(_now())
            tokens = attn_metadata.num_actual_tokens
            # Dummy batches write nowhere, and are not traffic. One NaN would spoil every figure.
            is_real = (attn_metadata.slot_mapping[:tokens] >= 0)[:, None, None]
            is_real = is_real & output[:tokens].isfinite().all(-1, keepdim=True)
            exact, ours = (tensor[:tokens].where(is_real, 0) for tensor in (output, ours))
            self.measurements.add(exact, ours, events)
        return output

    def coded(self, kv_cache: torch.Tensor) -> CodedCache:
        return super().coded(self.split(kv_cache, self.dtype)[0])

    def split(
        self, kv_cache: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        block_size = kv_cache.shape[2]
        compressed, dense = kv_cache.flatten(2).tensor_split(
            [block_size * self.form.token_bytes], 2
        )
        return compressed.unflatten(2, (block_size, -1)), dense.view(dtype).unflatten(
            2, (block_size, -1)
        )

    def samples(self, name: str, kv_cache: torch.Tensor) -> Iterator[Sample]:
        assert self.measurements is not None
        figures = self.measurements.figures()
        figures["resident_bytes"] = kv_cache.shape[:3].numel() * self.form.token_bytes
        for figure, value in figures.items():
            kind = "cache_share" if figure == "resident_bytes" else "gauge"
            yield Sample(PREFIX + figure, FIGURES[figure], kind, {"layer": name}, value)
        peak = "peak_resident_bytes"
        yield Sample(
            PREFIX + peak, FIGURES[peak], "cache_peak", {"layer": name}, figures["resident_bytes"]
        )


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class ShadowBackend(DotCacheBackend):
    @staticmethod
    def get_name() -> str:
        return "DOTCACHE_SHADOW"

    @staticmethod
    def get_impl_cls() -> type[ShadowImpl]:
        return ShadowImpl

    @staticmethod
    def get_builder_cls() -> type[ShadowMetadataBuilder]:
        return ShadowMetadataBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """The spec with our bytes a token, also for exact layers: vLLM fails on smaller ones.

        Told that they are equal, it leaves the block size be, and later pads the smaller pages.
        """
        if spec.kv_quant_mode == KVQuantMode.CUSTOM:
            return super().customize_spec(spec)
        key_bits = FORMATS[get_current_vllm_config().cache_config.cache_dtype].key_bits
        size = cls.token_bytes(PageFormat(padded(spec.head_size), key_bits))
        return replace(spec, state_content_bytes=size)

    @staticmethod
    def token_bytes(form: PageFormat) -> int:
        return form.token_bytes + 4 * form.head_size
