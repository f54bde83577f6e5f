"""The Gluon kernels' settings on coded pages, measured on Hopper."""

from dataclasses import replace

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.hopper import tuning
from vllm_overlay.common.attention.ops.plan import Tuning
from vllm_overlay.dotcache.ops.hopper.tiles import STAGES
from vllm_overlay.dotcache.ops.tiles import TILE

FEW_ROWS = 16  # Up to these, the Triton kernel is faster.


def max_block_q(head_size: int) -> int:
    """A thread's registers bound it."""
    return 32 if head_size == 256 else 64


def occupancy(head_size: int) -> tuple[int, int]:
    """The programs on an SM, and the registers that this leaves a thread."""
    return (3, 168) if head_size == 64 else (2, 255)


def choose(geometry: Geometry, num_reqs: int, limits: gpu.GpuLimits, block_size: int) -> Tuning:
    programs, registers = occupancy(geometry.head_size)
    program = tuning.Program(
        TILE.value, programs, geometry.max_block_q, split_cost=0.16, split_tokens=384
    )
    chosen = tuning.split(geometry, num_reqs, limits, block_size, program)
    return replace(chosen, stages=STAGES.value, registers=registers)
