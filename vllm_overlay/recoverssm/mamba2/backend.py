"""The backend of the Mamba2 mixer."""

from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionBackend

from vllm_overlay.recoverssm.layout_builder import LayoutMetadataBuilder


class Mamba2RecoverSSMBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "MAMBA2_RECOVERSSM"

    @staticmethod
    def get_builder_cls() -> type[LayoutMetadataBuilder]:
        return LayoutMetadataBuilder
