"""Split-KV decode attention: a batch's settings and buffers, which all its layers share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch

from vllm_overlay.common import aliases, dependent_launch, gpu
from vllm_overlay.common.split_kv.merge import Scratch, merge_apart
from vllm_overlay.common.split_kv.schedule import Geometry, Schedule, SplitRule, make_schedule

__getattr__ = aliases.moved_names(__name__)

# No rule may aim at more programs than these on each SM. That bounds the scratch.
PROGRAMS_PER_SM, SMALL_PROGRAMS_PER_SM = 4, 6


@dataclass(frozen=True)
class Tuning:
    rule: SplitRule
    stages: int
    # Few sequences nearly always split, and a second launch merges them 1 to 7 µs sooner. Many
    # sequences seldom do, and save that launch's 2 µs by merging in the last program to finish.
    merge_apart: bool
    warps: int = 4

    @property
    def variant(self) -> tuple[int, ...]:
        """What the compiled kernel depends on."""
        return self.rule.tile, self.stages, self.merge_apart, self.warps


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
    ) -> None:
        """Follow the lengths, on the device. A graph may capture this."""
        rule = self.tuning.rule
        assert len(seq_lens) == self.rows and rule.most_split_items <= len(self.scratch.partials)
        make_schedule(
            query_start_loc, seq_lens, self.geometry.queries, rule, self.schedule,
            arrivals=self.scratch.arrivals, tally=tally,
        )  # fmt: skip

    def launch(
        self, kernel: Callable[..., object], out: torch.Tensor, *args: object, **constants: object
    ) -> None:
        """Run an attention kernel, whose first arguments and constants are those given here."""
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
        kernel[geometry.units, tuning.rule.most_items(rows) if rows else 0](  # type: ignore[index]
            out, out.stride(0), self.schedule.items, scratch.partials, scratch.log_sums,
            scratch.arrivals, *args, TILE=tuning.rule.tile, STAGES=tuning.stages,
            MERGE_APART=tuning.merge_apart, ON_GPU=gpu.capability() > 0, PDL=pdl, launch_pdl=pdl,
            num_warps=tuning.warps, **geometry.constants, **constants,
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
        items = max(tuning.rule.most_items(rows) for rows, tuning in tunings.items())
        buffers = Schedule.allocate(most_rows, items, device), shared_scratch(geometry, device)
        self.most_rows = most_rows
        variants = list({tuning.variant: tuning for tuning in tunings.values()}.values())
        self._plans = {
            rows: Plan(geometry, tuning, rows, *buffers, variants)
            for rows, tuning in tunings.items()
        }

    def plan(
        self,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        tally: torch.Tensor | None = None,
    ) -> Plan:
        """Valid until the next call."""
        plan = self._plans[len(seq_lens)]
        plan.refresh(query_start_loc, seq_lens, tally)
        return plan


@aliases.renamed_arguments(a_core="per_sm")
def most_items(geometry: Geometry, limits: gpu.GpuLimits, per_sm: int | None = None) -> int:
    """Items that put so many programs on each SM; by default, as many as a rule may."""
    small = geometry.unit_rows <= 8 and geometry.head_size <= 128
    per_sm = per_sm or (SMALL_PROGRAMS_PER_SM if small else PROGRAMS_PER_SM)
    return max(1, per_sm * limits.sms // geometry.units)


def shared_scratch(geometry: Geometry, device: torch.device) -> Scratch:
    """One for all layers of a shape, enough for any batch."""
    return _scratch_on(geometry, torch.empty(0, device=device).device)  # "cuda" gains its index.


@cache
def _scratch_on(geometry: Geometry, device: torch.device) -> Scratch:
    largest = SplitRule(most_items(geometry, gpu.gpu_limits(device)), tile=1, shortest=1)
    return Scratch.allocate(geometry, largest.most_split_items, device)
