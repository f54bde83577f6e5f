"""What RecoverSSM asks of CUDA graphs: piecewise ones for ordinary mixed steps."""

from typing import TYPE_CHECKING

from vllm_overlay.common.cudagraphs import GraphPolicy
from vllm_overlay.recoverssm.config import will_be_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def policy(vllm_config: "VllmConfig") -> GraphPolicy | None:
    return GraphPolicy(full_mixed_steps=False) if will_be_on(vllm_config) else None
