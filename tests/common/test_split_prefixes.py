"""Which rows form groups, and that their items read each token of a row once."""

from collections import Counter

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.plans import schedule_batch
from vllm_overlay.common.attention.ops.split_kv import SharingRule, SplitRule

BLOCK = 64


def schedule_of(tables, device, max_members=64, items=4, min_saved=-(10**6), queries=None):
    """Each row's shared blocks, and the blocks saved. A row is one token past its listed blocks."""
    rows, queries = len(tables), queries or [1] * len(tables)
    rule = SplitRule(
        items, BLOCK, BLOCK, True, SharingRule(BLOCK, max_members, items + 1, BLOCK, min_saved)
    )
    table = torch.zeros(rows, max(map(len, tables)) + 1, dtype=torch.int32)
    for row, blocks in enumerate(tables):
        table[row, : len(blocks)] = torch.tensor(blocks)
    lengths = [BLOCK * len(blocks) + 1 for blocks in tables]
    offsets = torch.tensor([0, *queries]).cumsum(0).int()
    tensors = offsets, torch.tensor(lengths).int(), table
    schedule, counts = schedule_batch(*(tensor.to(device) for tensor in tensors), 1, rule)
    saved = counts.shared_tokens

    row_of = {offsets[row].item(): row for row in range(rows) if queries[row] == 1}
    members, slots = schedule.members.tolist(), schedule.partial_idx.tolist()
    spans, parts, shared, read = schedule.requests.tolist(), [{} for _ in tables], [0] * rows, 0
    made = schedule.items.tolist()
    assert sorted(made, key=lambda item: item[7] >= 0) == made  # A row may wait for its prefix.
    for (row, start, end, _, first, count, place, kind), slot in zip(made, slots, strict=True):
        read += end - start
        if kind > 0:
            parts[row][slot[0] - place] = (start, end)
            assert slot[1] == min(
                key for key in parts[row] if parts[row][key][0] >= shared[row] * BLOCK
            )
        assert kind >= 0 or 0 < count <= max_members
        for span in members[first : first + count] if kind < 0 else ():
            member = row_of[span[0]]
            assert (
                span == spans[member]
                and tables[member][: end // BLOCK] == tables[row][: end // BLOCK]
            )
            parts[member][place], shared[member] = (start, end), end // BLOCK
    taken = Counter()
    for row, (_, _, first_slot, count) in enumerate(spans):
        bounds = [0, *(edge for place in range(count) for edge in parts[row][place])]
        assert len(parts[row]) == count and bounds[:-1:2] == bounds[1::2]
        assert bounds[-1] == (lengths[row] if queries[row] == 1 else 0)
        taken.update(range(first_slot, first_slot + count) if count > 1 else ())
    assert all(times == 1 and slot < rule.max_partials(rows) for slot, times in taken.items())
    assert saved == sum(lengths[row] for row in row_of.values()) - read
    return shared, saved.item() // BLOCK


def cached(texts):
    """The tables of a prefix cache, in which a block stands for all the text up to its end."""
    blocks = {}
    return [
        [blocks.setdefault(text[: end + 1], len(blocks) + 1) for end in range(len(text))]
        for text in texts
    ]


def test_groups_are_found_wherever_their_rows_stand(device):
    texts = ["aaax", "bbbbbx", "c", "aaay", "bbbbby", "aaaz", ""]
    assert schedule_of(cached(texts), device) == ([3, 5, 0, 3, 5, 3, 0], 11)


def test_nested_sharing_takes_the_level_that_saves_more(device):
    long_prompt = ["ssssssa", "ssssssb"] * 2
    long_questions = ["Saaaaaa", "Sbbbbbbb"] * 2
    shared, _ = schedule_of(cached(long_prompt + long_questions), device)
    assert shared == [6] * 4 + [7, 8] * 2


def test_rows_that_a_deep_cut_leaves_out_form_a_group_of_their_own(device):
    texts = ["ssaaaaaaaaaaaa", "ssb", "ssc", "ssaaaaaaaaaaaa", "ssd"]
    assert schedule_of(cached(texts), device)[0] == [14, 2, 2, 14, 2]


def test_too_small_a_saving_and_prefills_are_skipped(device):
    tables = cached(["aaa"] * 3)
    assert schedule_of(tables, device, min_saved=9 * BLOCK // 2)[1] == 6
    assert schedule_of(tables, device, min_saved=9 * BLOCK // 2 + 1)[1] == 0
    assert schedule_of(tables, device, queries=[2, 1, 1])[0] == [0, 3, 3]


EXAMPLES = 200 if torch.cuda.is_available() else 8
RANDOM = settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)
TEXT = st.lists(st.sampled_from(["a", "b", "ccc"]), max_size=4).map("".join)


@RANDOM
@given(texts=st.lists(TEXT, min_size=2, max_size=24))
def test_at_least_the_best_level_is_saved(device, texts):
    def saved_at(depth):
        prefixes = [text[:depth] for text in texts if len(text) >= depth]
        return depth * (len(prefixes) - len(set(prefixes)))

    assert schedule_of(cached(texts), device)[1] >= max(map(saved_at, range(13)))


@RANDOM
@given(
    tables=st.lists(st.lists(st.integers(0, 1), max_size=9), min_size=2, max_size=20),
    max_members=st.integers(2, 5),
    items=st.integers(1, 12),
)
@example(tables=cached(["aaaa", "bbbb", "cccc"] * 3), max_members=2, items=1)
@example(tables=[[1, 2, 3, 4], [1, 9, 3, 4]], max_members=2, items=4)
def test_any_table_is_read_right_and_within_bounds(device, tables, max_members, items):
    shared, saved = schedule_of(tables, device, max_members, items)
    assert bool(saved) == any(shared)
