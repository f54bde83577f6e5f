"""RecoverSSM asks for prefix hits at every fold. Its prefills save a state at any token."""

from typing import TYPE_CHECKING

from vllm_overlay.recoverssm.config import is_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def policy(vllm_config: "VllmConfig") -> int | None:
    if not is_on(vllm_config):
        return None
    from vllm_overlay.recoverssm.ops.rings import FOLD_INTERVAL

    return FOLD_INTERVAL
