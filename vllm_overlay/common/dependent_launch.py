"""Programmatic dependent launch: a kernel starts while the one before it drains.

A kernel launched with `launch_pdl=True` must call `wait` before it touches anything that the one
before it reads or writes, on every path.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

from vllm_overlay.common import gpu


def is_available() -> bool:
    return gpu.capability() >= 90


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    if PDL:
        cuda.gdc_wait()


@triton.jit
def wait_with(loaded: tl.tensor, PDL: tl.constexpr) -> None:
    """`wait`, with the loads behind this integer kept in front of it, where they cost nothing."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ griddepcontrol.wait; mov.b32 $0, $1; }", "=r,r", [loaded.to(tl.int32)], tl.int32,
            is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def release(PDL: tl.constexpr) -> None:
    """Let the next kernel start. Its own wait still holds it until this one has finished."""
    if PDL:
        cuda.gdc_launch_dependents()
