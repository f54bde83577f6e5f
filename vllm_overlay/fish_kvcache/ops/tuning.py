"""Kernel settings as a rule, measured on Hopper. It sees the batch's size, never its lengths."""

from dataclasses import replace
from functools import cache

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

_KIB = 1024
# What sharing must save for each row of a batch. Less is read from L2 sooner than it is merged.
_LEAST_SAVED_ELEMENTS = 768 * _KIB


def choose(
    geometry: Geometry, element_size: int, rows: int, gpu: GpuLimits, *, block_size: int = 0
) -> Tuning:
    """With the cache's block size, rows may share their prefixes."""
    tuning = _with_teams(geometry, element_size, rows, gpu, block_size)
    # Hopper's matrix unit takes a 16-bit tile of 64 tokens, and holds one more in shared memory.
    # Where a wave then does not fit, three stages of half the size take the place of two.
    if _needs_half_tiles(geometry, element_size, rows, tuning, gpu):
        return replace(tuning, rule=replace(tuning.rule, tile=32), stages=3)
    return tuning


def _needs_half_tiles(
    geometry: Geometry, element_size: int, rows: int, tuning: Tuning, gpu: GpuLimits
) -> bool:
    shallow = (tuning.rule.tile, tuning.stages, element_size) == (64, 2, 2)
    crowded = geometry.head_size > 128 or rows * geometry.units > 3 * gpu.sms
    return gpu.hopper and shallow and crowded and geometry.unit_rows <= 8


def _with_teams(
    geometry: Geometry, element_size: int, rows: int, gpu: GpuLimits, block_size: int
) -> Tuning:
    tuning = _for_rows_alone(geometry, element_size, rows, gpu)
    # Teams are part of the same kernel. They get little more shared memory than a row has, and few
    # enough registers that a batch without teams keeps as many programs on each SM.
    tile, token = tuning.rule.tile, 2 * geometry.head_size
    resident = _resident(geometry, tile * token * element_size, tuning.stages, gpu)
    small = geometry.head_size <= 128 and geometry.unit_rows <= 8
    team_rows = 64 if geometry.head_size <= 256 else 32
    registers = 128 if small and (resident == 4 or tuning.merge_apart) else None
    team_tile = tile if geometry.head_size == 64 else max(tile // 2, 16)
    five_on_an_sm = 4 * gpu.sms < rows * geometry.units <= 5 * gpu.sms
    if gpu.hopper and resident == 4 and element_size == 1 and five_on_an_sm:
        team_rows, team_tile, registers = 32, 16, 96  # That saves a second wave.

    team = team_rows // (geometry.group * geometry.queries)
    if not block_size or team < 2 or geometry.window:  # A window moves past what is shared.
        return tuning
    four = resident == 4 and (tuning.stages == 3 or rows * geometry.units > 3 * gpu.sms)
    per_sm = 3 if four and rows > 32 else min(resident, 2)
    items = 1 if tuning.merge_apart else most_items(geometry, gpu, per_sm)
    saving = _LEAST_SAVED_ELEMENTS * min(max(rows, 8), 64) // (token * geometry.kv_heads)
    sharing = SharingRule(block_size, team, items, shortest=256, least_saving=saving)
    return replace(
        tuning,
        rule=replace(tuning.rule, sharing=sharing),
        team=TeamTuning(team_rows, team_tile, tuning.stages),
        registers=registers,
    )


def _resident(geometry: Geometry, tile_bytes: int, stages: int, gpu: GpuLimits) -> int:
    """About how many programs run on an SM at once."""
    by_registers = 2 if geometry.head_size > 128 else 3 if geometry.unit_rows > 8 else 4
    buffers = stages - (geometry.unit_rows <= 8)
    return max(1, min(by_registers, gpu.shared_bytes // (buffers * tile_bytes + 4 * _KIB)))


def _for_rows_alone(geometry: Geometry, element_size: int, rows: int, gpu: GpuLimits) -> Tuning:
    sms, shared_bytes = gpu.sms, gpu.shared_bytes
    token_bytes = 2 * geometry.head_size * element_size
    # Hopper's matrix unit holds a tile of every stage in shared memory.
    tile = next((n for n in (64, 32) if 3 * n * token_bytes + 24 * _KIB <= shared_bytes), 16)
    tile_bytes, programs = tile * token_bytes, rows * geometry.units
    fills_sm = tile_bytes * (2 if geometry.unit_rows <= 8 else 3) > shared_bytes // 2
    warps = 8 if geometry.head_size > 256 and geometry.unit_rows > 8 else 4

    # A window of a few tiles is read sooner than its parts would be merged.
    if 0 < geometry.window <= 2 * tile:
        return Tuning(SplitRule(1, tile, shortest=4 * tile), 3, merge_apart=False, warps=warps)
    if programs < sms * 15 // 16:
        items = max(1, sms * (1 if fills_sm else 2) // geometry.units)
        return Tuning(SplitRule(items, tile, shortest=tile), 3, merge_apart=True, warps=warps)
    # With a stage less, more programs fit on an SM. Where they then run in one wave, their number
    # hides the latency; the few of a last wave need the depth.
    one_wave = sms * 3 // 2 < programs <= 4 * sms and tile_bytes > 16 * _KIB
    shallow = programs > sms if fills_sm else one_wave and geometry.unit_rows <= 8
    stages = 2 if shallow else 3
    # Only sequences well above the mean length split.
    items = min(rows, most_items(geometry, gpu))
    rule = SplitRule(items, tile, shortest=256, round_to_nearest=True)
    return Tuning(rule, stages, merge_apart=False, warps=warps)


def make_planner(
    geometry: Geometry,
    element_size: int,
    most_rows: int,
    device: torch.device,
    *,
    block_size: int = 0,
) -> Planner:
    gpu = gpu_limits(device)
    return Planner(
        geometry,
        lambda rows: choose(geometry, element_size, rows, gpu, block_size=block_size),
        most_rows,
        device,
    )


def reserve_scratch(
    geometry: Geometry, element_size: int, most_rows: int, device: torch.device, sharing: bool
) -> None:
    """Make now what the planners will find later, when the block size is known."""
    slots = _most_slots(geometry, element_size, most_rows, gpu_limits(device), sharing)
    shared_scratch(geometry, device, slots=slots)


@cache
def _most_slots(
    geometry: Geometry, element_size: int, most_rows: int, gpu: GpuLimits, sharing: bool
) -> int:
    return max(
        choose(geometry, element_size, rows, gpu, block_size=16 * sharing).rule.most_slots(rows)
        for rows in range(1, most_rows + 1)
    )
