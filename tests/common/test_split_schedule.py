import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_overlay.common.split_kv.schedule import Schedule, SplitRule, make_schedule

ROW = st.tuples(st.one_of(st.integers(0, 300), st.integers(0, 40_000)), st.integers(0, 8))


@pytest.mark.parametrize("nearest", [False, True])
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(rows=st.lists(ROW, min_size=1, max_size=20), items=st.integers(1, 40))
def test_items_cover_each_sequence_once_within_their_bounds(device, nearest, rows, items):
    rule, schedule = SplitRule(items, 64, 128, nearest), Schedule.allocate(20, 60, device)
    schedule.items.fill_(-7)
    lengths, queries = torch.tensor(rows, dtype=torch.int32, device=device).T.contiguous()
    offsets = torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int()
    tally = torch.zeros(2, dtype=torch.int64, device=device)
    make_schedule(offsets, lengths, 7, rule, schedule, tally=tally)

    made = schedule.items[: rule.most_items(len(rows))].tolist()
    for row, (length, count) in enumerate(rows):
        count %= 8  # Rows of 8 are too wide.
        span = _, _, first, splits = schedule.spans[row].tolist()
        assert span[:2] == [offsets[row], count]
        assert (splits > 0) == (count > 0)
        assert first + splits <= (rule.most_split_items if splits > 1 else len(made))
        position = 0
        for item in made[first : first + splits]:
            assert item[:2] + item[3:] == [row, position, length, *span]
            assert position % rule.tile == 0 and (item[2] > position or length == 0)
            position = item[2]
        assert position == (length if count else 0)
    assert sum(item[7] != 0 for item in made) == schedule.spans[: len(rows), 3].sum()
    assert tally.tolist() == ([0, 1] if any(item[7] > 1 for item in made) else [1, 0])
