import heapq
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.plans import always_stream_k, schedule_batch
from vllm_overlay.common.attention.ops.split_kv import SplitRule, StreamKRule

ROW = st.tuples(st.one_of(st.integers(0, 300), st.integers(0, 40_000)), st.integers(0, 8))
RULES = {
    "floor": lambda items: SplitRule(items, 64, 128),
    "nearest": lambda items: SplitRule(items, 64, 128, round_to_nearest=True),
    "stream-K": lambda items: SplitRule(1, 32, 128, stream_k=always_stream_k(items)),
}


@pytest.mark.parametrize("kind", RULES)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(rows=st.lists(ROW, min_size=1, max_size=20), items=st.integers(1, 40))
def test_items_cover_each_sequence_once_within_their_bounds(device, kind, rows, items):
    rule = RULES[kind](items)
    lengths, queries = torch.tensor(rows, dtype=torch.int32, device=device).T.contiguous()
    offsets = torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int()
    schedule, counts = schedule_batch(offsets, lengths, None, 7, rule)

    made = schedule.items[: rule.max_items(len(rows))].tolist()
    partials, taken = schedule.partial_idx[:, 0].tolist(), []
    for row, (length, count) in enumerate(rows):
        count %= 8  # Rows of 8 are too wide.
        span = _, _, first, splits = schedule.requests[row].tolist()
        assert span[:2] == [offsets[row], count]
        assert (splits > 0) == (count > 0)
        own = {partials[i]: item for i, item in enumerate(made) if item[7] and item[0] == row}
        assert sorted(own) == [*range(first, first + splits)]
        taken += own if splits > 1 else ()
        position = 0
        for _, item in sorted(own.items()):
            assert item[:2] + item[3:] == [row, position, length, *span]
            assert position % rule.tile == 0 and (item[2] > position or length == 0)
            position = item[2]
        assert position == (length if count else 0)
    assert sorted(taken) == [*range(len(taken))] and len(taken) <= rule.max_partials(len(rows))
    assert sum(item[7] != 0 for item in made) == schedule.requests[: len(rows), 3].sum()
    most = max(item[7] for item in made)
    kinds = counts.idle_batches, counts.unsplit_batches, counts.split_batches
    assert torch.cat(kinds).tolist() == [most == 0, most == 1, most > 1]


WAVE, COST = 33, 256
EQUAL = SplitRule(WAVE, 64, 128)
BALANCED = SplitRule(WAVE, 64, 128, stream_k=StreamKRule(WAVE, COST))


def split_lengths(lengths, rule, device):
    """In the grid's order."""
    offsets = torch.arange(len(lengths) + 1, dtype=torch.int32, device=device)
    schedule, _ = schedule_batch(offsets, offsets.new_tensor(lengths), None, 1, rule)
    return [item[2] - item[1] for item in schedule.items.tolist() if item[7]]


def makespan(splits):
    """In tokens, if each split starts as soon as one of a wave has ended."""
    ends = [0] * WAVE
    for length in splits:
        heapq.heapreplace(ends, ends[0] + COST + length)
    return max(ends)


@pytest.mark.parametrize("requests", [16, 24, 32, 48])
def test_sequences_of_unequal_lengths_end_together(device, requests):
    draw = random.Random(requests)
    lengths = [draw.randint(4000, 12000) for _ in range(requests)]
    ideal = (sum(lengths) + requests * COST) / WAVE + COST
    assert makespan(split_lengths(lengths, BALANCED, device)) < 1.13 * ideal
    assert makespan(split_lengths(lengths, EQUAL, device)) > 1.2 * ideal


@pytest.mark.parametrize("lengths", [[8192] * 32, [8192] * 20, [5000] * 3, [400, 1200] * 16])
def test_equal_or_short_sequences_keep_equal_splits(device, lengths):
    assert split_lengths(lengths, BALANCED, device) == split_lengths(lengths, EQUAL, device)
