"""Compiling, at a kernel's first launch, the variants that vLLM's warm-up does not reach.

That launch is in vLLM's start-up, and has the real tensors, on whose strides and types Triton
specialises. vLLM's JitWarmupRegistry has no tensors, and is off under --enforce-eager.
"""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
Owner = TypeVar("Owner")
T = TypeVar("T")


def once(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T | None]:
    """Make a method do nothing after an object's first call. It launches on empty grids."""

    @wraps(method)
    def first_call(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        vars(self)[method.__name__] = lambda *_, **__: None
        return method(self, *args, **kwargs)

    return first_call
