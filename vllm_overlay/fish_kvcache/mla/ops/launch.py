"""Launches that skip Triton's look at every argument: outside a graph, the host sets the pace."""

from collections.abc import Hashable
from typing import Any

_compiled: dict[Hashable, Any] = {}


def launch(
    kernel: Any, grid: tuple[int, int, int], arguments: tuple[object, ...], variant: Hashable,
    **options: object,
) -> None:  # fmt: skip
    """`variant` must differ wherever Triton would compile again, and between devices.

    That is for other constants, options or types, and where a pointer or an integer on which the
    kernel specializes differs in whether 16 divides it.
    """
    if (compiled := _compiled.get((id(kernel), variant))) is not None:
        compiled[grid](*arguments)
    else:  # The interpreter returns nothing, and so always comes here.
        _compiled[id(kernel), variant] = kernel[grid](*arguments, **options)
