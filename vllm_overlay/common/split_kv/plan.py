"""Split-KV decode attention: a batch's settings and buffers, which all its layers share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from vllm_overlay.common import dependent_launch, gpu
from vllm_overlay.common.split_kv.merge import Scratch, merge_apart
from vllm_overlay.common.split_kv.schedule import Geometry, Schedule, SplitRule, make_schedule

# No rule may aim at more programs than these on each SM. That bounds the scratch.
PROGRAMS_PER_SM, SMALL_PROGRAMS_PER_SM = 4, 6


@dataclass(frozen=True)
class TeamTuning:
    """For the part of a kernel that reads a shared prefix."""

    rows: int  # Query rows.
    tile: int  # It divides the rule's tile.
    stages: int


@dataclass(frozen=True)
class Tuning:
    rule: SplitRule
    stages: int
    # Few sequences nearly always split, and a second launch merges them 1 to 7 µs sooner. Many
    # sequences seldom do, and save that launch's 2 µs by merging in the last program to finish.
    merge_apart: bool
    warps: int = 4
    team: TeamTuning | None = None  # Goes with a rule that shares.
    registers: int | None = None  # A thread's limit, which keeps more programs on an SM.

    @property
    def variant(self) -> tuple[object, ...]:
        """What the compiled kernel depends on."""
        return self.rule.tile, self.stages, self.merge_apart, self.warps, self.team, self.registers


@dataclass(frozen=True)
class Plan:
    geometry: Geometry
    tuning: Tuning
    rows: int
    schedule: Schedule
    scratch: Scratch
    # A tuning for each variant that a planner may pick. Its plans share the list.
    uncompiled: list[Tuning] = field(default_factory=list)

    def refresh(
        self,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        tally: torch.Tensor | None = None,
        *,
        block_table: torch.Tensor | None = None,
        saved: torch.Tensor | None = None,
    ) -> None:
        """Follow the lengths, on the device. A graph may capture this."""
        rule = self.tuning.rule
        assert len(seq_lens) == self.rows
        assert rule.most_slots(self.rows) <= len(self.scratch.partials)
        make_schedule(
            query_start_loc, seq_lens, self.geometry.queries, rule, self.schedule,
            arrivals=self.scratch.arrivals, tally=tally, window=self.geometry.window,
            block_table=block_table, saved=saved,
        )  # fmt: skip

    def launch(
        self, kernel: Callable[..., object], out: torch.Tensor, *args: object, **constants: object
    ) -> None:
        """Run an attention kernel, whose first arguments and constants are those given here.

        With teams it also gets `members_ptr`, `slots_ptr`, MEMBER_ROWS and the TEAM_ constants.
        """
        assert out.stride()[1:] == (self.geometry.head_size, 1)
        # vLLM's warm-up meets only a few batch sizes. An empty grid compiles, and runs nothing.
        while self.uncompiled:
            self._launch(self.uncompiled.pop(), 0, kernel, out, args, constants)
        self._launch(self.tuning, self.rows, kernel, out, args, constants)

    def _launch(
        self,
        tuning: Tuning,
        rows: int,
        kernel: Callable[..., object],
        out: torch.Tensor,
        args: tuple[object, ...],
        constants: dict[str, object],
    ) -> None:
        geometry, scratch, pdl = self.geometry, self.scratch, dependent_launch.is_available()
        if (team := tuning.team) and (sharing := self.schedule.sharing):
            constants = constants | {
                "members_ptr": sharing.members, "slots_ptr": sharing.slots,
                "MEMBER_ROWS": geometry.group * geometry.queries, "TEAM_ROWS": team.rows,
                "TEAM_TILE": team.tile, "TEAM_STAGES": team.stages,
            }  # fmt: skip
        kernel[geometry.units, tuning.rule.most_items(rows) if rows else 0](  # type: ignore[index]
            out, out.stride(0), self.schedule.items, scratch.partials, scratch.log_sums,
            scratch.arrivals, *args, TILE=tuning.rule.tile, STAGES=tuning.stages,
            MERGE_APART=tuning.merge_apart, ON_GPU=gpu.capability() > 0, PDL=pdl, launch_pdl=pdl,
            num_warps=tuning.warps, maxnreg=tuning.registers, **geometry.constants, **constants,
        )  # fmt: skip
        if tuning.merge_apart:
            merge_apart(out, self.schedule.spans, rows, scratch, geometry)


class Planner:
    """Plans for batches of up to `most_rows`, in buffers that are made once."""

    def __init__(
        self,
        geometry: Geometry,
        choose: Callable[[int], Tuning],
        most_rows: int,
        device: torch.device,
    ) -> None:
        tunings = {rows: choose(rows) for rows in range(1, most_rows + 1)}
        if not gpu.gpu_limits(device).hopper:
            # A row that merges in the kernel waits for its team, which must have started. Hopper
            # is tested to start programs in the grid's order; CUDA does not promise it.
            tunings = {n: replace(t, merge_apart=True) if t.team else t for n, t in tunings.items()}
        items = max(tuning.rule.most_items(rows) for rows, tuning in tunings.items())
        slots = max(tuning.rule.most_slots(rows) for rows, tuning in tunings.items())
        sharing = any(tuning.team for tuning in tunings.values())
        schedule = Schedule.allocate(most_rows, items, device, sharing=sharing)
        buffers = schedule, shared_scratch(geometry, device, slots=slots)
        self.most_rows = most_rows
        variants = list({tuning.variant: tuning for tuning in tunings.values()}.values())
        self._plans = {
            rows: Plan(geometry, tuning, rows, *buffers, variants)
            for rows, tuning in tunings.items()
        }

    def plan_of(self, rows: int) -> Plan:
        """To be refreshed before its use."""
        return self._plans[rows]

    def plan(
        self,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        tally: torch.Tensor | None = None,
        *,
        block_table: torch.Tensor | None = None,
        saved: torch.Tensor | None = None,
    ) -> Plan:
        """Valid until the next call."""
        plan = self.plan_of(len(seq_lens))
        plan.refresh(query_start_loc, seq_lens, tally, block_table=block_table, saved=saved)
        return plan


def most_items(geometry: Geometry, limits: gpu.GpuLimits, per_sm: int | None = None) -> int:
    """Items that put so many programs on each SM; by default, as many as a rule may."""
    small = geometry.unit_rows <= 8 and geometry.head_size <= 128
    per_sm = per_sm or (SMALL_PROGRAMS_PER_SM if small else PROGRAMS_PER_SM)
    return max(1, per_sm * limits.sms // geometry.units)


def shared_scratch(geometry: Geometry, device: torch.device, *, slots: int = 0) -> Scratch:
    """One for all layers of a shape, enough for any batch. A rule that shares needs `slots`."""
    device = torch.empty(0, device=device).device  # "cuda" gains its index.
    largest = SplitRule(most_items(geometry, gpu.gpu_limits(device)), tile=1, shortest=1)
    return _scratch(replace(geometry, window=0), max(slots, largest.most_split_items), device)


_scratch = cache(Scratch.allocate)
