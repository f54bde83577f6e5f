"""Decode plans with a test's own settings, made by the planner that a server has."""

from dataclasses import replace

import torch

from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import Planner
from vllm_overlay.common.attention.ops.split_kv import (
    Schedule,
    ScheduleCounts,
    StreamKRule,
    make_schedule,
)


def always_stream_k(wave):
    return StreamKRule(wave, split_cost=64, min_excess=-(2**30))


def splits_are_apart(plan):
    """Whether some request's work items are not neighbours in the grid, as only stream-K's are."""
    items = plan.planner.schedule.items[: plan.tuning.rule.max_items(plan.num_reqs)]
    requests = items[items[:, 7] > 0, 0]
    return len(requests.unique_consecutive()) > len(requests.unique())


def make_planner(geometry, choose, max_num_seqs, device, block_size=0, **counts):
    counts = replace(ScheduleCounts.allocate(device), **counts)
    return Planner(geometry, choose, max_num_seqs, torch.device(device), block_size, counts)


def schedule_batch(offsets, lengths, table, max_query_len, rule):
    """The scheduler alone, in buffers of just the size that the rule states."""
    rows, device = len(lengths), lengths.device
    schedule = Schedule.allocate(rows, rule.max_items(rows), device)
    schedule.items.fill_(-7)
    geometry, counts = Geometry(1, 1, 64, max_query_len), ScheduleCounts.allocate(device)
    make_schedule(offsets, lengths, table, geometry, rule, schedule, lengths.clone(), counts)
    return schedule, counts


def plan_batch(planner, batch):
    return planner.plan(batch.query_start_loc, batch.seq_lens, batch.table)


def plan_with(geometry, tuning, batch, saved=None):
    """The plan of a `Ragged` batch, over poisoned scratch."""
    counts = {} if saved is None else {"shared_tokens": saved}
    rows, device = len(batch.lengths), batch.table.device
    planner = make_planner(geometry, lambda *_: tuning, rows, device, **counts)
    scratch = planner.scratch
    scratch.partials.fill_(torch.nan), scratch.lse.fill_(torch.nan), scratch.arrivals.fill_(9)
    return plan_batch(planner, batch)
