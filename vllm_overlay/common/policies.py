"""Finds what the installed features ask of a shared hook, so that `common` names none of them."""

from typing import TYPE_CHECKING, Any

from vllm_overlay.common.feature import modules_named

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def ask(module: str, vllm_config: "VllmConfig") -> list[Any]:
    """The answers of `policy` in each feature's module of this name, from those that are on."""
    from vllm.config import VllmConfig

    if type(vllm_config) is not VllmConfig:  # Upstream's tests pass stand-ins.
        return []
    answers = (each.policy(vllm_config) for each in modules_named(module).values())
    return [answer for answer in answers if answer]
