"""The commit of a step's accepted tokens, for all cache groups."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import TYPE_CHECKING

import torch

from vllm_overlay.common import metrics
from vllm_overlay.recoverssm.ops import commit as ops
from vllm_overlay.recoverssm.ops.layout import BatchLayout
from vllm_overlay.recoverssm.ops.moves import Progress, Samples, find_moves
from vllm_overlay.recoverssm.ops.rings import FOLD_INTERVAL
from vllm_overlay.recoverssm.ops.stack import Stack
from vllm_overlay.recoverssm.slots import Slots

if TYPE_CHECKING:
    from vllm_overlay.recoverssm.protocol import RecurrentLayer

_COMMITS = metrics.Counter(
    "vllm:recoverssm_commits", "Commits of accepted tokens: one a step and cache group."
)


@dataclass(frozen=True, eq=False)
class CacheGroup:
    """The like layers of a cache group."""

    layers: Sequence["RecurrentLayer"]
    layout: BatchLayout
    block_size: int | None  # None without prefix caching.

    @property
    def interval(self) -> int:
        """A fold ends on every block boundary, so the prefix cache holds whole states."""
        return gcd(FOLD_INTERVAL, self.block_size or 0)


class _LikeLayers:
    """Layers whose states have the same sizes, and so share a launch for each kind of state."""

    def __init__(self, members: Sequence[tuple["RecurrentLayer", torch.Tensor]]) -> None:
        (first, self._moves), slots = members[0], members[0][0].slots
        self._conv_state, self._saved = first.conv_state, first.saved_conv_states
        self._state_len = self._conv_state.shape[2] - (slots.max_query_len - 1)
        self._conv = Stack(
            [ops.conv_tensors(each.conv_state, each.saved_conv_states, m) for each, m in members]
        )
        self._ssm = None
        if first.get_record_spec():
            ssm = [ops.ssm_tensors(each.ssm_state, each.records, m) for each, m in members]
            self._ssm = first.ssm_state, first.records, Stack(ssm)

    def commit(self, rows: int, convs_move: bool) -> None:
        moves = self._moves[:rows]
        if convs_move:
            ops.commit_conv_states(
                self._conv_state, self._state_len, self._saved, moves, self._conv
            )
        if self._ssm:
            states, records, stack = self._ssm
            ops.commit_ssm_states(states, records, moves, stack)


class Committer:
    def __init__(self, groups: list[CacheGroup], stack: Stack, slots: Slots) -> None:
        self.groups, self._stack, self._slots = groups, stack, slots
        self._kinds: list[_LikeLayers] = []
        self._bound: tuple[int, int] | None = None

    def commit(
        self, samples: Samples, num_accepted: torch.Tensor, columns: torch.Tensor | None
    ) -> None:
        first, slots = self.groups[0], self._slots
        _COMMITS.add(len(self.groups) * (samples.known is not False))
        endings = slots.endings()
        # Without drafts the conv has left its state in place.
        convs_move = slots.max_query_len > 1 or endings is not None
        if not (convs_move or slots.records):
            return
        progress = Progress(slots.folded, num_accepted, columns, endings)
        find_moves(first.layout, self._stack, samples, progress, first.block_size)
        # vLLM binds a new cache after profiling, and the records may grow with it.
        if (bound := (first.layers[0].kv_cache[0].data_ptr(), slots.allocations)) != self._bound:
            self._kinds, self._bound = self._by_kind(), bound
        for layers in self._kinds:
            layers.commit(samples.indices.shape[0], convs_move)

    def _by_kind(self) -> list[_LikeLayers]:
        members = defaultdict(list)
        for group in self.groups:
            for layer in group.layers:
                sizes = tuple((cache.shape[1:], cache.stride()) for cache in layer.kv_cache)
                members[type(layer), sizes].append((layer, group.layout.moves))
        return [*map(_LikeLayers, members.values())]
