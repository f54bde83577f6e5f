"""Finds what the installed features ask of a shared hook, so that `common` names none of them."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@cache
def _functions(module: str) -> list[Callable[["VllmConfig"], Any]]:
    files = sorted(Path(__file__).parents[1].glob(f"*/{module}.py"))
    return [import_module(f"vllm_overlay.{file.parent.name}.{module}").policy for file in files]


def ask(module: str, vllm_config: "VllmConfig") -> list[Any]:
    """The answers of `policy` in each feature's module of this name, from those that are on."""
    from vllm.config import VllmConfig

    if type(vllm_config) is not VllmConfig:  # Upstream's tests pass stand-ins.
        return []
    return [answer for policy in _functions(module) if (answer := policy(vllm_config))]
