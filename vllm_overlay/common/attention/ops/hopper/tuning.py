"""What the features' rules for the warp-specialised kernels have in common."""

from dataclasses import replace
from functools import cache

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.hopper.roles import Settings
from vllm_overlay.common.attention.ops.plan import PrefixTuning, Tuning
from vllm_overlay.common.attention.ops.split_kv import SharingRule, SplitRule

MAX_HEAD_SIZE = 256  # A consumer's accumulator bounds it.
# What sharing must save for each request of a batch, in tokens of all KV heads.
_MIN_SAVED_TOKENS = 2048
# A rule knows no lengths. It takes a split's start and end to cost this share of a sequence.
_SPLIT_COST = 0.06
_MAX_WAVES = 4


def specialize(geometry: Geometry, few_rows: int) -> Geometry:
    """Give the warp-specialised kernel a layer with more query rows than these, if it runs here."""
    fits = max(geometry.head_size, geometry.value_size) <= MAX_HEAD_SIZE
    if geometry.query_rows > few_rows and fits and gpu.runs_on_hopper():
        return replace(geometry, warp_specialized=True)
    return geometry


def can_share(geometry: Geometry, block_size: int) -> bool:
    """Whether two consumers hold the rows of several requests. A window moves past a prefix."""
    return block_size > 0 and geometry.block_q == 64 and not geometry.sliding_window


@cache
def _splits(programs: int, at_once: int) -> int:
    """How many splits of equal sequences end soonest."""

    def time(splits: int) -> float:
        return -(-splits * programs // at_once) * (1 / splits + _SPLIT_COST)

    return min(range(1, max(_MAX_WAVES * at_once // programs, 1) + 1), key=time)


def tune(
    geometry: Geometry, num_reqs: int, limits: gpu.GpuLimits, block_size: int, settings: Settings
) -> Tuning:
    """Split a batch so that its programs fill whole waves."""
    roles, tile, stages = settings.roles, settings.tile, settings.stages
    at_once = limits.sms * roles.programs_per_sm
    wave, splits = (
        max(at_once // geometry.q_tiles, 1),
        _splits(num_reqs * geometry.q_tiles, at_once),
    )
    items = min(splits * num_reqs, _MAX_WAVES * wave)
    sharing = prefix = None
    if roles.consumers == 2 and can_share(geometry, block_size):
        saved = _MIN_SAVED_TOKENS * min(max(num_reqs, 8), 64) // geometry.kv_heads
        sharing = SharingRule(block_size, 128 // geometry.query_rows, wave, 256, saved)
        prefix = PrefixTuning(128, tile, stages)
    one_wave = items <= wave
    rule = SplitRule(
        wave if one_wave else items, tile, 128 if one_wave else 512, not one_wave, sharing
    )
    return Tuning(rule, stages, True, prefix=prefix, roles=roles, many_splits=splits > 4)
