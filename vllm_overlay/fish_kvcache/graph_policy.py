"""What Fish kvcache asks of CUDA graphs."""

from typing import TYPE_CHECKING

from vllm_overlay.common.cudagraphs import GraphPolicy
from vllm_overlay.fish_kvcache.selection import is_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def policy(vllm_config: "VllmConfig") -> GraphPolicy | None:
    return GraphPolicy(full_mixed_steps=True) if is_on(vllm_config) else None
