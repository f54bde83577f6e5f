"""Kernel settings as a rule, measured on Hopper. It sees the batch's size, never its lengths."""

from dataclasses import replace

from vllm_overlay.common.attention.ops.geometry import Geometry, padded
from vllm_overlay.common.attention.ops.hopper import tuning as hopper
from vllm_overlay.common.attention.ops.plan import (
    PrefixTuning,
    Tuning,
    items_to_fill,
    sharing_rule,
    stream_k_rule,
)
from vllm_overlay.common.attention.ops.split_kv import SplitRule
from vllm_overlay.common.gpu import GpuLimits
from vllm_overlay.fish_kvcache.ops.hopper.roles import Roles

MAX_QUERY_LEN = 16
HEAD_SIZES = (64, 96, 128, 192, 256, 512)

_KIB = 1024
# What sharing must save for each request of a batch. Less is read from L2 sooner than it is merged.
_MIN_SAVED_ELEMENTS = 768 * _KIB


def for_pages(geometry: Geometry) -> Geometry:
    """Choose a layer's kernel."""
    # The warp-specialised one always pays for a second launch, and for 64 rows.
    is_light = geometry.sliding_window > 0 or geometry.head_size < 128 or geometry.element_size == 1
    return hopper.specialize(geometry, few_rows=32 if is_light else 16, max_block_q=128)


def flash_is_faster(geometry: Geometry, version: int | None) -> bool:
    """Whether that version of FlashAttention beats both kernels on a layer, on Hopper."""
    if geometry.sliding_window or geometry.head_size > 256 or version not in (3, 4):
        return False
    if geometry.element_size == 1:  # Version 4 takes both products in FP8, and we only the first.
        return version == 4 and geometry.query_rows > (32 if geometry.head_size == 256 else 16)
    # Other sizes are padded, or leave room for only two stages.
    return geometry.query_rows > 64 and geometry.head_size not in (64, 128)


def choose(geometry: Geometry, num_reqs: int, gpu: GpuLimits, block_size: int) -> Tuning:
    """The kernel's settings, for a geometry from `for_pages`."""
    sizes = padded(geometry.head_size), padded(geometry.value_size)
    geometry = replace(geometry, head_size=sizes[0], head_size_v=sizes[1])
    if geometry.gluon:
        return _warp_specialized(geometry, num_reqs, gpu, block_size)
    tuning = _with_prefixes(geometry, num_reqs, gpu, block_size)
    # Hopper's matrix unit takes a 16-bit tile of 64 tokens, and holds one more in shared memory.
    # Where a wave then does not fit, three stages of half the size take the place of two.
    shallow = (tuning.rule.tile, tuning.stages, geometry.element_size) == (64, 2, 2)
    crowded = geometry.head_size > 128 or num_reqs * geometry.q_tiles > 3 * gpu.sms
    if gpu.hopper and shallow and crowded and geometry.block_q <= 8:
        tuning = replace(tuning, rule=replace(tuning.rule, tile=32), stages=3)
    rule, resident = tuning.rule, _resident(geometry, tuning, gpu)
    wave = rule.items if tuning.separate_merge else items_to_fill(geometry, gpu, resident)
    stream_k = stream_k_rule(geometry, wave, split_cost=192)
    return replace(tuning, rule=replace(rule, stream_k=stream_k))


def _warp_specialized(geometry: Geometry, num_reqs: int, gpu: GpuLimits, block_size: int) -> Tuning:
    """Shared memory bounds the tile and the stages."""
    fp8, wide = geometry.element_size == 1, max(geometry.head_size, geometry.value_size) > 128
    consumers = 2 if geometry.block_q > 64 else 1
    programs = 2 if consumers == 1 and not wide else 1
    tile, stages = (64, 3 if fp8 or consumers == 1 else 2) if wide else (64 * consumers, 3)
    # Two consumers that shared a prefix gained only on very long ones, and lost on all else.
    program = hopper.Program(tile, programs, group_rows=64, split_cost=0.06, split_tokens=256)
    tuning = hopper.split(geometry, num_reqs, gpu, block_size, program)
    roles = Roles.divide(consumers, programs)
    return replace(tuning, stages=stages, registers=roles.registers, roles=roles)


def _with_prefixes(geometry: Geometry, num_reqs: int, gpu: GpuLimits, block_size: int) -> Tuning:
    tuning, programs = _without_prefixes(geometry, num_reqs, gpu), num_reqs * geometry.q_tiles
    # The loop for prefixes is part of the same kernel. It gets little more shared memory than the
    # other, and few enough registers that a batch without prefixes keeps as many programs on an SM.
    tile, token = tuning.rule.tile, geometry.head_size + geometry.value_size
    resident = _resident(geometry, tuning, gpu)
    small = geometry.head_size <= 128 and geometry.block_q <= 8
    block_q = 64 if geometry.head_size <= 256 else 32
    registers = 128 if small and (resident == 4 or tuning.separate_merge) else None
    prefix_tile = tile if geometry.head_size == 64 else max(tile // 2, 16)
    five_on_an_sm = 4 * gpu.sms < programs <= 5 * gpu.sms
    if gpu.hopper and resident == 4 and geometry.element_size == 1 and five_on_an_sm:
        block_q, prefix_tile, registers = 32, 16, 96  # That saves a second wave.

    four = resident == 4 and (tuning.stages == 3 or programs > 3 * gpu.sms)
    per_sm = 3 if four and num_reqs > 32 else min(resident, 2)
    items = 1 if tuning.separate_merge else items_to_fill(geometry, gpu, per_sm)
    saved = _MIN_SAVED_ELEMENTS // token
    if not (sharing := sharing_rule(geometry, num_reqs, block_size, block_q, items, saved)):
        return tuning
    prefix = PrefixTuning(block_q, prefix_tile, tuning.stages)
    rule = replace(tuning.rule, sharing=sharing)
    return replace(tuning, rule=rule, prefix=prefix, registers=registers)


def _token_bytes(geometry: Geometry) -> int:
    return (geometry.head_size + geometry.value_size) * geometry.element_size


def _resident(geometry: Geometry, tuning: Tuning, gpu: GpuLimits) -> int:
    """About how many programs run on an SM at once."""
    by_registers = 2 if geometry.head_size > 128 else 3 if geometry.block_q > 8 else 4
    tile_bytes = tuning.rule.tile * _token_bytes(geometry)
    buffers = tuning.stages - (geometry.block_q <= 8)
    return max(1, min(by_registers, gpu.shared_bytes // (buffers * tile_bytes + 4 * _KIB)))


def _without_prefixes(geometry: Geometry, num_reqs: int, gpu: GpuLimits) -> Tuning:
    sms, shared_bytes = gpu.sms, gpu.shared_bytes
    token_bytes = _token_bytes(geometry)
    # Hopper's matrix unit holds a tile of every stage in shared memory.
    tile = next((n for n in (64, 32) if 3 * n * token_bytes + 24 * _KIB <= shared_bytes), 16)
    tile_bytes, programs = tile * token_bytes, num_reqs * geometry.q_tiles
    fills_sm = tile_bytes * (2 if geometry.block_q <= 8 else 3) > shared_bytes // 2
    warps = 8 if geometry.head_size > 256 and geometry.block_q > 8 else 4

    # A window of a few tiles is read sooner than its splits would be merged.
    if 0 < geometry.sliding_window <= 2 * tile:
        return Tuning(SplitRule(1, tile, 4 * tile), 3, separate_merge=False, warps=warps)
    if programs < sms * 15 // 16:
        items = max(1, sms * (1 if fills_sm else 2) // geometry.q_tiles)
        return Tuning(SplitRule(items, tile, tile), 3, separate_merge=True, warps=warps)
    # Two programs on an SM are too few to hide the latency of a tile of 16 KiB.
    light = (geometry.element_size, tile_bytes) == (1, 16 * _KIB) and geometry.block_q <= 16
    if gpu.hopper and light and programs <= 2 * sms and not geometry.sliding_window:
        rule = SplitRule(num_reqs, 2 * tile, min_split_len=256, round_to_nearest=True)
        return Tuning(rule, 3, separate_merge=False)
    # With a stage less, more programs fit on an SM. Where they then run in one wave, their number
    # hides the latency; the few of a last wave need the depth.
    one_wave = sms * 3 // 2 < programs <= 4 * sms and tile_bytes > 16 * _KIB
    shallow = programs > sms if fills_sm else one_wave and geometry.block_q <= 8
    # Only sequences well above the mean length split.
    items = min(num_reqs, items_to_fill(geometry, gpu))
    rule = SplitRule(items, tile, min_split_len=256, round_to_nearest=True)
    return Tuning(rule, 2 if shallow else 3, separate_merge=False, warps=warps)
