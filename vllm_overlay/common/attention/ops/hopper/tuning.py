"""What the features' rules for the Gluon kernels have in common."""

from dataclasses import replace
from functools import cache

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import PrefixTuning, Tuning, sharing_rule
from vllm_overlay.common.attention.ops.split_kv import SplitRule

MAX_HEAD_SIZE = 256  # A consumer's accumulator bounds it.
# A rule knows no lengths. It takes a split's start and end to cost this share of a sequence.
_SPLIT_COST = 0.06
_MAX_WAVES = 4


def runs_gluon(head_size: int) -> bool:
    return head_size <= MAX_HEAD_SIZE and gpu.runs_on_hopper()


def specialize(geometry: Geometry, few_rows: int, max_block_q: int) -> Geometry:
    """Give the Gluon kernel a layer with more query rows than these, if it runs here."""
    if geometry.query_rows > few_rows and runs_gluon(max(geometry.head_size, geometry.value_size)):
        return replace(geometry, gluon=True, max_block_q=max_block_q)
    return geometry


@cache
def _splits(programs: int, at_once: int) -> int:
    """How many splits of equal sequences end soonest."""

    def time(splits: int) -> float:
        return -(-splits * programs // at_once) * (1 / splits + _SPLIT_COST)

    return min(range(1, max(_MAX_WAVES * at_once // programs, 1) + 1), key=time)


def split(
    geometry: Geometry, num_reqs: int, limits: gpu.GpuLimits, tile: int, programs_per_sm: int,
    block_size: int, group_rows: int,
) -> Tuning:  # fmt: skip
    """Split a batch so that its programs fill whole waves. A prefix group may have so many rows."""
    programs = num_reqs * geometry.q_tiles
    # Few sequences would lose in their merge what a second program on each SM gains.
    at_once = limits.sms * (programs_per_sm if 8 * programs > limits.sms else 1)
    wave, splits = max(at_once // geometry.q_tiles, 1), _splits(programs, at_once)
    items = min(splits * num_reqs, _MAX_WAVES * wave)
    sharing = sharing_rule(geometry, num_reqs, block_size, group_rows, wave)
    prefix = PrefixTuning(group_rows, tile, stages=2) if sharing else None
    if items <= wave:
        rule = SplitRule(wave, tile, min_split_len=128, sharing=sharing)
    else:
        rule = SplitRule(items, tile, min_split_len=512, round_to_nearest=True, sharing=sharing)
    return Tuning(rule, stages=2, separate_merge=True, prefix=prefix, many_splits=splits > 4)
