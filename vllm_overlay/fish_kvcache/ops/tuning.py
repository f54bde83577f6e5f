"""Kernel settings as a rule, measured on Hopper. It sees the batch's size, never its lengths."""

import torch

from vllm_overlay.common.gpu import GpuLimits, gpu_limits
from vllm_overlay.common.split_kv.plan import Planner, Tuning, most_items
from vllm_overlay.common.split_kv.schedule import Geometry, SplitRule

_KIB = 1024


def choose(geometry: Geometry, element_size: int, rows: int, gpu: GpuLimits) -> Tuning:
    sms, shared_bytes = gpu.sms, gpu.shared_bytes
    token_bytes = 2 * geometry.head_size * element_size
    # With more than 8 query rows, Hopper's matrix unit holds one more tile in shared memory.
    tile = 64 if 3 * 64 * token_bytes + 24 * _KIB <= shared_bytes else 32
    tile_bytes, programs = tile * token_bytes, rows * geometry.units
    fills_sm = tile_bytes * (2 if geometry.unit_rows <= 8 else 3) > shared_bytes // 2

    if programs < sms * 15 // 16:
        items = max(1, sms * (1 if fills_sm else 2) // geometry.units)
        return Tuning(SplitRule(items, tile, shortest=tile), stages=3, merge_apart=True)
    # Only sequences well above the mean length split.
    items = min(rows, most_items(geometry, gpu))
    rule = SplitRule(items, tile, shortest=256, round_to_nearest=True)
    # With a stage less, more programs fit on an SM. Where they then run in one wave, their number
    # hides the latency; the few of a last wave need the depth.
    one_wave = sms * 3 // 2 < programs <= 4 * sms and tile_bytes > 16 * _KIB
    shallow = programs > sms if fills_sm else one_wave and geometry.unit_rows <= 8
    return Tuning(rule, stages=2 if shallow else 3, merge_apart=False)


def make_planner(
    geometry: Geometry, element_size: int, most_rows: int, device: torch.device
) -> Planner:
    gpu = gpu_limits(device)
    return Planner(
        geometry, lambda rows: choose(geometry, element_size, rows, gpu), most_rows, device
    )
