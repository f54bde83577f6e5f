import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.plans import schedule_batch
from vllm_overlay.common.attention.ops.split_kv import SplitRule

ROW = st.tuples(st.one_of(st.integers(0, 300), st.integers(0, 40_000)), st.integers(0, 8))


@pytest.mark.parametrize("nearest", [False, True])
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(rows=st.lists(ROW, min_size=1, max_size=20), items=st.integers(1, 40))
def test_items_cover_each_sequence_once_within_their_bounds(device, nearest, rows, items):
    rule = SplitRule(items, 64, 128, nearest)
    lengths, queries = torch.tensor(rows, dtype=torch.int32, device=device).T.contiguous()
    offsets = torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int()
    schedule, counts = schedule_batch(offsets, lengths, None, 7, rule)

    made = schedule.items[: rule.max_items(len(rows))].tolist()
    for row, (length, count) in enumerate(rows):
        count %= 8  # Rows of 8 are too wide.
        span = _, _, first, splits = schedule.requests[row].tolist()
        assert span[:2] == [offsets[row], count]
        assert (splits > 0) == (count > 0)
        assert first + splits <= (rule.max_partials(len(rows)) if splits > 1 else len(made))
        position = 0
        for item in made[first : first + splits]:
            assert item[:2] + item[3:] == [row, position, length, *span]
            assert position % rule.tile == 0 and (item[2] > position or length == 0)
            position = item[2]
        assert position == (length if count else 0)
    assert sum(item[7] != 0 for item in made) == schedule.requests[: len(rows), 3].sum()
    most = max(item[7] for item in made)
    kinds = counts.idle_batches, counts.unsplit_batches, counts.split_batches
    assert torch.cat(kinds).tolist() == [most == 0, most == 1, most > 1]
