"""The kernels' settings as rules, measured on Hopper. They see a batch's size, never its lengths.

A warp spends most of its time waiting for its own results, so speed follows the warps on an SM,
and those follow the registers.
"""

from dataclasses import dataclass, replace
from functools import cache

from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.hopper.tuning import runs_gluon, specialize
from vllm_overlay.common.attention.ops.plan import (
    PrefixTuning,
    Tuning,
    items_to_fill,
    sharing_rule,
    stream_k_rule,
)
from vllm_overlay.common.attention.ops.split_kv import SplitRule
from vllm_overlay.common.gpu import H100, GpuLimits
from vllm_overlay.dotcache.ops import tiles
from vllm_overlay.dotcache.ops.hopper import tuning as hopper_tuning

_TILE, _STAGES = tiles.TILE.value, 3


def for_codes(geometry: Geometry) -> Geometry:
    """Bound the q tile. A larger one would spill, or at small heads cost more than it saves."""
    geometry = replace(geometry, max_block_q={64: 16, 512: 8}.get(geometry.head_size, 32))
    max_block_q = hopper_tuning.max_block_q(geometry.head_size)
    return specialize(geometry, hopper_tuning.FEW_ROWS, max_block_q)


def choose(geometry: Geometry, num_reqs: int, gpu: GpuLimits, block_size: int) -> Tuning:
    """The decode kernel's settings, for a geometry from `for_codes`."""
    if geometry.gluon:
        return hopper_tuning.choose(geometry, num_reqs, gpu, block_size)
    block_q, size = geometry.block_q, geometry.head_size
    # With no limit, a thread has 255 registers. They bound the query rows of a prefix group.
    if size <= 128 and block_q <= 16:
        warps, registers, per_sm, prefix_block_q = 2, 168, 6, 16
    elif size == 128 or (size == 256 and block_q <= 8):
        warps, registers, per_sm, prefix_block_q = 2, None, 4, 16
    else:
        warps, registers, per_sm, prefix_block_q = 4, None, 2, 32 if size <= 256 else 8
    items = items_to_fill(geometry, gpu, per_sm)
    if 32 * num_reqs < items:  # So few sequences would lose in their merge what more splits gain.
        items = items_to_fill(geometry, gpu, min(per_sm, 4))
    # The last program to finish merges a request's splits one after another, and tall ones slowly.
    tall = block_q * size > 2048
    separate_merge = 8 * num_reqs < items * (7 if tall else 2)
    crowded = 8 * num_reqs >= items * (7 if tall else 5)
    min_split_len = 512 if tall and crowded else 256 if crowded else 128
    sharing = sharing_rule(geometry, num_reqs, block_size, prefix_block_q, items)
    prefix = PrefixTuning(prefix_block_q, _TILE, _STAGES) if sharing else None
    stream_k = stream_k_rule(geometry, items, split_cost=192)
    rule = SplitRule(items, _TILE, min_split_len, crowded, sharing, stream_k)
    return Tuning(rule, _STAGES, separate_merge, warps, prefix, registers)


@dataclass(frozen=True)
class ExtendTuning:
    block_q: int
    tile: int  # Tokens of context.
    channels: int  # Of a value, in one program. Its accumulator bounds them.
    warps: int
    stages: int = 3
    programs_per_sm: int = 1
    vector_warps: int = 4  # Of a program that rotates queries or merges partials.
    registers: int | None = None  # Only the Gluon kernel has a limit.

    def programs(self, head_size: int, gpu: GpuLimits) -> int:
        """As many as the GPU runs at once, for each slice of the value's channels."""
        return max(1, gpu.sms * self.programs_per_sm * self.channels // head_size)


@cache
def choose_for_extends(head_size: int, window: int, gpu: GpuLimits) -> ExtendTuning:
    # The Gluon kernel is 15% to 40% slower at head size 64, and on a window's few tiles at 256.
    if runs_gluon(head_size) and (head_size == 128 or (head_size == 256 and not window)):
        block_q = hopper_tuning.max_block_q(head_size)
        programs, registers = hopper_tuning.occupancy(head_size)
        return ExtendTuning(
            block_q, _TILE, head_size, warps=4, programs_per_sm=programs, registers=registers
        )
    if head_size >= 128 and gpu.shared_bytes < H100.shared_bytes:
        channels = min(head_size, 256)
        return ExtendTuning(2**14 // head_size, 2**12 // channels, channels, warps=4, stages=2)
    return {
        64: ExtendTuning(128, 64, 64, warps=4, programs_per_sm=2),
        128: ExtendTuning(128, 128, 128, warps=8),
        256: ExtendTuning(128, 64, 256, warps=8),
        512: ExtendTuning(128, 32, 256, warps=8, stages=2, vector_warps=8),
    }[head_size]
