"""DotCache asks for prefix hits inside a block, since it makes a hybrid's blocks longer."""

from typing import TYPE_CHECKING

from vllm_overlay.common.prefix_matching import UNIT
from vllm_overlay.dotcache.dtypes import is_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def policy(vllm_config: "VllmConfig") -> int | None:
    return UNIT if is_on(vllm_config) else None
