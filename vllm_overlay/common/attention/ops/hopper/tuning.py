"""What the features' rules for the Gluon kernels have in common."""

from dataclasses import dataclass, replace
from functools import cache

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import PrefixTuning, Tuning, sharing_rule, stream_k_rule
from vllm_overlay.common.attention.ops.split_kv import SplitRule

_MAX_HEAD_SIZE = 256  # A warp group's accumulator bounds it.
_MAX_WAVES = 4


@dataclass(frozen=True)
class Program:
    tile: int  # Tokens.
    per_sm: int
    group_rows: int  # The query rows of a prefix group.
    split_cost: float  # A rule knows no lengths. It takes a split to add this share of a sequence.
    split_tokens: int  # That cost as stream-K counts it, on the device.


def runs_gluon(head_size: int) -> bool:
    return head_size <= _MAX_HEAD_SIZE and gpu.runs_on_hopper()


def specialize(geometry: Geometry, few_rows: int, max_block_q: int) -> Geometry:
    """Give the Gluon kernel a layer with more query rows than these, if it runs here."""
    if geometry.query_rows > few_rows and runs_gluon(max(geometry.head_size, geometry.value_size)):
        return replace(geometry, gluon=True, max_block_q=max_block_q)
    return geometry


@cache
def _splits(programs: int, at_once: int, cost: float) -> int:
    """How many splits of equal sequences end soonest."""

    def time(splits: int) -> float:
        return -(-splits * programs // at_once) * (1 / splits + cost)

    return min(range(1, max(_MAX_WAVES * at_once // programs, 1) + 1), key=time)


def split(
    geometry: Geometry, num_reqs: int, limits: gpu.GpuLimits, block_size: int, program: Program
) -> Tuning:
    """Split a batch so that its programs fill whole waves."""
    programs, tile = num_reqs * geometry.q_tiles, program.tile
    # Few sequences would lose in their merge what a second program on each SM gains.
    at_once = limits.sms * (program.per_sm if 8 * programs > limits.sms else 1)
    wave = max(at_once // geometry.q_tiles, 1)
    splits = _splits(programs, at_once, program.split_cost)
    items = min(splits * num_reqs, _MAX_WAVES * wave)
    sharing = sharing_rule(geometry, num_reqs, block_size, program.group_rows, wave)
    prefix = PrefixTuning(program.group_rows, tile, stages=2) if sharing else None
    if items <= wave:
        rule = SplitRule(wave, tile, min_split_len=128, sharing=sharing)
    else:
        rule = SplitRule(items, tile, min_split_len=512, round_to_nearest=True, sharing=sharing)
    rule = replace(rule, stream_k=stream_k_rule(geometry, wave, program.split_tokens))
    return Tuning(rule, stages=2, separate_merge=True, prefix=prefix, many_splits=splits > 4)
