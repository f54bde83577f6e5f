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
# Below this, the merge costs more than reading the prefix again from L2.
_LEAST_SAVED_BYTES = 2560 * _KIB


def choose(
    geometry: Geometry, element_size: int, rows: int, gpu: GpuLimits, *, block_size: int = 0
) -> Tuning:
    """With the cache's block size, rows may share their prefixes."""
    tuning = _for_rows_alone(geometry, element_size, rows, gpu)
    team_rows = 64 if geometry.head_size <= 256 else 16
    team = team_rows // (geometry.group * geometry.queries)
    # A window moves past what is shared.
    if not block_size or geometry.window or team < 2:
        return tuning
    token_bytes = 2 * geometry.head_size * element_size
    least_saving = _LEAST_SAVED_BYTES * min(max(rows, 8), 64) // (token_bytes * geometry.kv_heads)
    rule = replace(tuning.rule, sharing=SharingRule(block_size, team, 256, least_saving))
    # A team takes little more shared memory than a row, and no more registers than four programs
    # on an SM have. Batches without teams then run as many programs at once as they would anyway.
    tile = rule.tile if geometry.head_size == 64 else max(rule.tile // 2, 16)
    four = _resident(geometry, rule.tile * token_bytes, tuning.stages, gpu) == 4
    return replace(
        tuning,
        rule=rule,
        team=TeamTuning(team_rows, tile, tuning.stages),
        registers=128 if four else None,
    )


def _resident(geometry: Geometry, tile_bytes: int, stages: int, gpu: GpuLimits) -> int:
    """About how many programs run on an SM at once."""
    by_registers = 2 if geometry.head_size > 128 else 3 if geometry.unit_rows > 8 else 4
    buffers = stages - (geometry.unit_rows <= 8)
    return max(1, min(by_registers, gpu.shared_bytes // (buffers * tile_bytes + 4 * _KIB)))


def _for_rows_alone(geometry: Geometry, element_size: int, rows: int, gpu: GpuLimits) -> Tuning:
    sms, shared_bytes = gpu.sms, gpu.shared_bytes
    token_bytes = 2 * geometry.head_size * element_size
    # With more than 8 query rows, Hopper's matrix unit holds one more tile in shared memory.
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
    wave = most_items(geometry, gpu, min(2, _resident(geometry, tile_bytes, stages, gpu)))
    rule = SplitRule(items, tile, shortest=256, round_to_nearest=True, wave=wave)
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
