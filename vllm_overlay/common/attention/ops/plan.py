"""A decode batch's kernel settings and buffers, which all the layers of its group share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from vllm_overlay.common import dependent_launch, gpu, warm_up
from vllm_overlay.common.attention.ops.geometry import Geometry, padded
from vllm_overlay.common.attention.ops.hopper.merge import merge_rows
from vllm_overlay.common.attention.ops.merge import Scratch, merge_splits
from vllm_overlay.common.attention.ops.split_kv import (
    Schedule,
    ScheduleCounts,
    SharingRule,
    SplitRule,
    StreamKRule,
    make_schedule,
)

# No rule may aim at more programs than these on each SM. That bounds the scratch.
PROGRAMS_PER_SM, SMALL_PROGRAMS_PER_SM = 4, 6


@dataclass(frozen=True)
class PrefixTuning:
    """The settings of the loop that reads a shared prefix."""

    block_q: int
    tile: int  # It divides the rule's tile.
    stages: int


@dataclass(frozen=True)
class Tuning:
    rule: SplitRule
    stages: int
    # Few sequences nearly always split, and a second launch merges them 1 to 7 µs sooner. Many
    # sequences seldom do, and save that launch's 2 µs by merging in the last program to finish.
    separate_merge: bool
    warps: int = 4
    prefix: PrefixTuning | None = None  # Goes with a rule that shares.
    registers: int | None = None  # A thread's limit, which keeps more programs on an SM.
    roles: tuple[int, ...] | None = None  # Of a warp-specialised kernel's warp groups.
    many_splits: bool = False  # A request is expected to have more than four. For a Gluon kernel.

    @property
    def compile_key(self) -> "Tuning":
        return replace(self, rule=SplitRule(0, self.rule.tile, 0))


# A feature's rule, from the count of requests and the cache's block size (0 if nothing is shared).
Choose = Callable[[Geometry, int, gpu.GpuLimits, int], Tuning]


class Planner:
    """Plans batches of up to `max_num_seqs` requests, in buffers that are made once."""

    def __init__(
        self, geometry: Geometry, choose: Choose, max_num_seqs: int, device: torch.device,
        block_size: int, counts: ScheduleCounts,
    ) -> None:  # fmt: skip
        self.geometry, self._counts = geometry, counts
        self.tunings = _tunings(geometry, choose, max_num_seqs, gpu.gpu_limits(device), block_size)
        items = max(tuning.rule.max_items(count) for count, tuning in self.tunings.items())
        self.schedule = Schedule.allocate(max_num_seqs, items, device)
        self.scratch = reserve_scratch(geometry, choose, max_num_seqs, device, block_size)

    def plan(
        self, query_start_loc: torch.Tensor, seq_lens: torch.Tensor, block_table: torch.Tensor
    ) -> "DecodePlan":
        """Schedule a batch on the device, which a graph may capture. Valid until the next call."""
        tuning = self.tunings[len(seq_lens)]
        make_schedule(
            query_start_loc, seq_lens, block_table, self.geometry, tuning.rule, self.schedule,
            self.scratch.arrivals, self._counts,
        )  # fmt: skip
        return DecodePlan(self, tuning, len(seq_lens))

    @warm_up.once
    def warm_up(self, *launch: object) -> None:
        """Compile the kernel for every batch size. vLLM's warm-up meets only a few."""
        for tuning in {tuning.compile_key: tuning for tuning in self.tunings.values()}.values():
            DecodePlan(self, tuning, 0).run(*launch)  # type: ignore[arg-type]


@dataclass(frozen=True)
class DecodePlan:
    planner: Planner
    tuning: Tuning
    num_reqs: int

    def launch(
        self, kernel: object, query: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor,
        out: torch.Tensor, lse: torch.Tensor | None, **arguments: object,
    ) -> None:  # fmt: skip
        """Run a kernel that calls `frame.run`. It gets `arguments`, and those named here."""
        sharing = self.tuning.rule.sharing
        assert out.stride()[1:] == (self.planner.geometry.value_size, 1) and query.stride(2) == 1
        assert not sharing or sharing.block_size == cache.shape[2]
        arguments.update(
            query_ptr=query, query_token_stride=query.stride(0), query_head_stride=query.stride(1),
            cache_ptr=cache, cache_block_stride=cache.stride(0), cache_head_stride=cache.stride(1),
            block_table_ptr=block_table, table_row_stride=block_table.stride(0),
            BLOCK_SIZE=cache.shape[2],
        )  # fmt: skip
        self.planner.warm_up(kernel, out, lse, arguments)
        self.run(kernel, out, lse, arguments)

    def run(
        self, kernel: object, out: torch.Tensor, lse: torch.Tensor | None,
        arguments: dict[str, object],
    ) -> None:  # fmt: skip
        planner, tuning, pdl = self.planner, self.tuning, dependent_launch.is_available()
        geometry, schedule, scratch = planner.geometry, planner.schedule, planner.scratch
        arguments = dict(arguments)
        if prefix := tuning.prefix:
            arguments.update(
                members_ptr=schedule.members, MEMBER_ROWS=geometry.query_rows,
                PREFIX_BLOCK_Q=prefix.block_q,
            )  # fmt: skip
        if tuning.roles:
            arguments.update(ROLES=tuning.roles)
        if not geometry.gluon:
            arguments.update(
                arrivals_ptr=scratch.arrivals, SEPARATE_MERGE=tuning.separate_merge,
                ON_GPU=gpu.capability() > 0,
            )  # fmt: skip
            if prefix:
                arguments.update(PREFIX_TILE=prefix.tile, PREFIX_STAGES=prefix.stages)
        items = tuning.rule.max_items(self.num_reqs) if self.num_reqs else 0
        kernel[geometry.q_tiles, items](  # type: ignore[index]
            out, out.stride(0), lse, schedule.items, schedule.partial_idx, scratch.partials,
            scratch.lse, D=geometry.head_size, TILE=tuning.rule.tile, STAGES=tuning.stages, PDL=pdl,
            launch_pdl=pdl, num_warps=tuning.warps, maxnreg=tuning.registers, **geometry.constants,
            **arguments,
        )  # fmt: skip
        if geometry.gluon:
            requests, many = schedule.requests, tuning.many_splits
            merge_rows(out, lse, requests, self.num_reqs, scratch, geometry, many)
        elif tuning.separate_merge:
            merge_splits(out, lse, schedule.requests, self.num_reqs, scratch, geometry)


def sharing_rule(
    geometry: Geometry, num_reqs: int, block_size: int, group_rows: int, items: int,
    min_saved_tokens: int = 2048,  # For each request of a batch, in tokens of all KV heads.
) -> SharingRule | None:  # fmt: skip
    """For prefix groups of up to so many query rows, if two requests fit one."""
    members = group_rows // geometry.query_rows
    if not block_size or members < 2 or geometry.sliding_window:  # A window moves past a prefix.
        return None
    saved = min_saved_tokens * min(max(num_reqs, 8), 64) // geometry.kv_heads
    return SharingRule(block_size, members, items, min_prefix_len=256, min_saved_tokens=saved)


def stream_k_rule(geometry: Geometry, wave: int, split_cost: int) -> StreamKRule | None:
    """For a layer without a window, which would even the lengths out."""
    return None if geometry.sliding_window else StreamKRule(wave, split_cost)


def items_to_fill(geometry: Geometry, limits: gpu.GpuLimits, per_sm: int | None = None) -> int:
    """The work items that put so many programs on each SM; by default, as many as a rule may."""
    small = geometry.block_q <= 8 and geometry.head_size <= 128
    per_sm = per_sm or (SMALL_PROGRAMS_PER_SM if small else PROGRAMS_PER_SM)
    return max(1, per_sm * limits.sms // geometry.q_tiles)


def reserve_scratch(
    geometry: Geometry, choose: Choose, max_num_seqs: int, device: torch.device, block_size: int
) -> Scratch:
    """The one scratch of all layers of a shape. Any block size but 0 gives the same."""
    device = torch.empty(0, device=device).device  # "cuda" gains its index.
    count = _max_partials(geometry, choose, max_num_seqs, gpu.gpu_limits(device), block_size)
    size = padded(geometry.value_size)
    return _scratch((count, geometry.q_tiles, geometry.block_q, size), device)


def _tunings(
    geometry: Geometry, choose: Choose, max_num_seqs: int, limits: gpu.GpuLimits, block_size: int
) -> dict[int, Tuning]:
    tunings = {n: choose(geometry, n, limits, block_size) for n in range(1, max_num_seqs + 1)}
    if limits.hopper:
        return tunings
    # A request that merges in the kernel waits for its prefix's programs, which must have started.
    # Hopper is tested to start programs in the grid's order; CUDA does not promise it.
    return {n: replace(t, separate_merge=True) if t.prefix else t for n, t in tunings.items()}


@cache
def _max_partials(
    geometry: Geometry, choose: Choose, max_num_seqs: int, limits: gpu.GpuLimits, block_size: int
) -> int:
    tunings = _tunings(geometry, choose, max_num_seqs, limits, block_size).items()
    # With these floors, layers that share no prefix have one scratch whatever their windows.
    floor = SplitRule(items_to_fill(geometry, limits), 1, 1).max_partials(1)
    if geometry.sliding_window:
        floor = _max_partials(replace(geometry, sliding_window=0), choose, max_num_seqs, limits, 0)
    return max(floor, *(tuning.rule.max_partials(count) for count, tuning in tunings))


_scratch = cache(Scratch.allocate)
