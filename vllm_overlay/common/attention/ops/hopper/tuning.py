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


def consumers(geometry: Geometry) -> int:
    return -(-geometry.block_q // 64)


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
    programs = num_reqs * geometry.q_tiles
    # Few sequences would lose in their merge what a second program on each SM gains.
    at_once = limits.sms * (roles.programs_per_sm if 8 * programs > limits.sms else 1)
    wave, splits = max(at_once // geometry.q_tiles, 1), _splits(programs, at_once)
    items = min(splits * num_reqs, _MAX_WAVES * wave)
    rows, sharing, prefix = 64, None, None
    # Requests with more rows each read a prefix, from L2. Two consumers that shared one were no
    # faster. A window moves past a prefix.
    if block_size and 2 * geometry.query_rows <= rows and not geometry.sliding_window:
        saved = _MIN_SAVED_TOKENS * min(max(num_reqs, 8), 64) // geometry.kv_heads
        sharing = SharingRule(block_size, rows // geometry.query_rows, wave, 256, saved)
        prefix = PrefixTuning(rows, tile, stages)
    if items <= wave:
        rule = SplitRule(wave, tile, min_split_len=128, sharing=sharing)
    else:
        rule = SplitRule(items, tile, min_split_len=512, round_to_nearest=True, sharing=sharing)
    return Tuning(rule, stages, True, prefix=prefix, roles=roles, many_splits=splits > 4)
