"""What upstream calls. No kernel of ours is imported here."""

from vllm_overlay.fish_kvcache.selection import choose_backend

__all__ = ["choose_backend"]
