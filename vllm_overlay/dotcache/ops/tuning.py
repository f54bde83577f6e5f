"""Decode's settings as a rule, measured on Hopper. It sees the batch's size, never its lengths.

A warp spends most of its time waiting for its own results, so speed follows the warps on an SM,
and those follow the registers.
"""

from dataclasses import asdict, dataclass
from functools import cache, cached_property

import torch

from vllm_overlay.common.gpu import GpuLimits, gpu_limits
from vllm_overlay.common.split_kv.plan import (
    Planner,
    TeamTuning,
    Tuning,
    most_items,
    shared_scratch,
)
from vllm_overlay.common.split_kv.prefixes import SharingRule
from vllm_overlay.common.split_kv.schedule import Geometry, SplitRule
from vllm_overlay.dotcache.ops import tiles

_TILE, _STAGES = tiles.TILE.value, 3
# What sharing must save for each row of a batch, in tokens of all KV heads.
_LEAST_SAVED_TOKENS = 2048


@dataclass(frozen=True)
class _Units(Geometry):
    @cached_property
    def unit_rows(self) -> int:
        """More would spill, or at small heads cost more programs than they save work."""
        return min(super().unit_rows, {64: 16, 512: 8}.get(self.head_size, 32))


@dataclass(frozen=True)
class _Program:
    warps: int
    registers: int | None  # None leaves a thread all 255.
    per_sm: int
    team_rows: int  # The most query rows that fit in those registers.


def _program(geometry: Geometry) -> _Program:
    rows, size = geometry.unit_rows, geometry.head_size
    if size <= 128 and rows <= 16:
        return _Program(2, 168, 6, 16)
    if size == 128 or (size == 256 and rows <= 8):
        return _Program(2, None, 4, 16)
    return _Program(4, None, 2, 32 if size <= 256 else 8)


def merged_at_once(geometry: Geometry) -> int:
    """Numbers of a row's parts that its last program loads together. More would spill."""
    return 2048 if geometry.head_size <= 128 and geometry.unit_rows >= 8 else 4096


def choose(geometry: Geometry, rows: int, gpu: GpuLimits, *, block_size: int = 0) -> Tuning:
    """With the cache's block size, rows may share their prefixes."""
    program = _program(geometry)
    items = most_items(geometry, gpu, program.per_sm)
    if 32 * rows < items:  # So few sequences would lose in their merge what more items gain.
        items = most_items(geometry, gpu, min(program.per_sm, 4))
    # The last program to finish merges a row's parts one after another, and tall parts slowly.
    tall = geometry.unit_rows * geometry.head_size > 2048
    merge_apart = 8 * rows < items * (7 if tall else 2)
    crowded = 8 * rows >= items * (7 if tall else 5)
    shortest = 512 if tall and crowded else 256 if crowded else 128
    sharing = team = None
    members = program.team_rows // (geometry.group * geometry.queries)
    if block_size and members > 1:
        saving = _LEAST_SAVED_TOKENS * min(max(rows, 8), 64) // geometry.kv_heads
        sharing = SharingRule(block_size, members, items, shortest=256, least_saving=saving)
        team = TeamTuning(program.team_rows, _TILE, _STAGES)
    rule = SplitRule(items, _TILE, shortest, round_to_nearest=crowded, sharing=sharing)
    return Tuning(rule, _STAGES, merge_apart, program.warps, team, program.registers)


def make_planner(
    geometry: Geometry, most_rows: int, device: torch.device, *, block_size: int = 0
) -> Planner:
    units, gpu = _Units(**asdict(geometry)), gpu_limits(device)
    return Planner(
        units, lambda rows: choose(units, rows, gpu, block_size=block_size), most_rows, device
    )


def reserve_scratch(
    geometry: Geometry, most_rows: int, device: torch.device, sharing: bool
) -> None:
    """Make now what the planners will find later, when the block size is known."""
    units = _Units(**asdict(geometry))
    slots = _most_slots(units, most_rows, gpu_limits(device), sharing)
    shared_scratch(units, device, slots=slots)


@cache
def _most_slots(geometry: Geometry, most_rows: int, gpu: GpuLimits, sharing: bool) -> int:
    return max(
        choose(geometry, rows, gpu, block_size=16 * sharing).rule.most_slots(rows)
        for rows in range(1, most_rows + 1)
    )
