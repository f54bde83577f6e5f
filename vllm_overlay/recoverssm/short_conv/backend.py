"""The backend of LFM2's short conv."""

from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionBackend

from vllm_overlay.recoverssm.layout_builder import LayoutMetadataBuilder


class ShortConvRecoverSSMBackend(ShortConvAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "SHORT_CONV_RECOVERSSM"

    @staticmethod
    def get_builder_cls() -> type[LayoutMetadataBuilder]:
        return LayoutMetadataBuilder
