"""The same fast path beside FLASH_ATTN_DIFFKV, for values of another size than keys, as MiMo's.

It keeps that backend's name, and so its NIXL peers.
"""

from vllm.v1.attention.backends.flash_attn_diffkv import (
    FlashAttentionDiffKVBackend,
    FlashAttentionDiffKVImpl,
)

from vllm_overlay.fish_kvcache.backend import FishKVCacheMetadataBuilder
from vllm_overlay.fish_kvcache.layer import FishImpl


class FishDiffKVImpl(FishImpl, FlashAttentionDiffKVImpl):
    @property
    def value_size(self) -> int:
        return FlashAttentionDiffKVBackend.head_size_v


class FishDiffKVBackend(FlashAttentionDiffKVBackend):
    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        FlashAttentionDiffKVBackend.set_head_size_v(head_size_v)  # Where its layers look for it.

    @staticmethod
    def get_impl_cls() -> type[FishDiffKVImpl]:
        return FishDiffKVImpl

    @staticmethod
    def get_builder_cls() -> type[FishKVCacheMetadataBuilder]:
        return FishKVCacheMetadataBuilder
