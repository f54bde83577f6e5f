"""vLLM's real layer, builders and commit coordinator, through whole steps."""

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba import mamba_utils

from support.configs import batch_of, one_rank
from support.recurrent_layers import BLOCK_SIZE, MAX_QUERY_LEN, assert_near

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")


@pytest.fixture(params=["SD", "DS"])
def layout(request, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", request.param)
    mamba_utils.get_conv_state_layout.cache_clear()
    yield
    mamba_utils.get_conv_state_layout.cache_clear()


def decode(model, steps, table, history=None, may_defer=True):
    """One request through (tokens, sampled) steps, beside a padding row. Returns its history."""
    history = history or model.inputs(0)
    caching = model.config.cache_config.enable_prefix_caching
    column = max(len(history[0]) - 1, 0) // BLOCK_SIZE
    model.slots.remove("request")
    model.slots.add("request", 5, may_defer=may_defer)
    for length, sampled in steps:
        model.begin_step([5], [sampled == 0])
        computed, inputs = len(history[0]), model.inputs(length)
        if caching:  # vLLM's copy before the forward pass.
            for cache in model.caches():
                cache[table[(computed + length - 1) // BLOCK_SIZE]] = cache[table[column]].clone()
        tables = [table, [0] * len(table)]
        metadata = model.build([length, 0], [computed + length, 0], tables, [length - 1, -1])
        outputs = model.forward(metadata, inputs)
        history = [torch.cat(pair) for pair in zip(history, inputs, strict=True)]
        for actual, expected in zip(outputs, model.expected(history), strict=False):
            assert_near(actual, expected[computed:])
        history = [tensor[: computed + max(sampled, 1)] for tensor in history]
        (column,) = model.commit([sampled])
        assert column == ((len(history[0]) - 1) // BLOCK_SIZE if caching else -1)
    assert not any(cache[0].any() for cache in model.caches()), "block 0 was written"
    return history


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_outputs_follow_the_accepted_tokens(make_model, layout, prefix_caching):
    steps = [
        (1, 0),  # A one-token prompt chunk, which samples nothing.
        (4, 3),
        (1, 1),  # No drafts, straight after accepted ones.
        (4, 1),  # Reaches into the next block and falls back.
        (4, 2),  # Ends on the boundary.
        (1, 1),  # Opens a block.
        (4, 3),
        (3, 3),
        (4, 3),  # Crosses the boundary.
        (2, 1),
    ]
    decode(make_model(prefix_caching), steps, [3, 1, 6] if prefix_caching else [3])


def test_a_prefix_hit_resumes_from_a_boundary_crossed_by_drafts(make_model, layout):
    model = make_model()
    history = decode(model, [(4, 4), (2, 2), (4, 4), (4, 2)], [3, 1])
    shared = [tensor[:BLOCK_SIZE] for tensor in history]
    assert_near(model.gdn.kv_cache[1][3], model.expected(shared)[2][-1])
    decode(model, [(4, 2), (4, 4)], [3, 5], shared)


def test_the_commit_follows_a_new_cache(make_model):
    model = make_model(prefix_caching=False)
    decode(model, [(4, 2)], [3])
    profiling_cache = model.gdn.kv_cache[1]
    before = profiling_cache.clone()
    model.bind()
    decode(model, [(4, 3), (4, 1)], [2])
    assert torch.equal(profiling_cache, before)


def test_a_tensor_parallel_rank_keeps_its_own_heads(make_model, monkeypatch):
    make_model()
    monkeypatch.setattr(get_tp_group(), "world_size", 2)
    model = make_model(prefix_caching=False)
    assert model.gdn.records.updates.shape[1:] == (2, MAX_QUERY_LEN, 16)
    assert model.gdn.records.keys.shape[1:] == (1, MAX_QUERY_LEN, 16)
    decode(model, [(4, 3), (4, 2)], [3])


@pytest.mark.parametrize("may_defer", [True, False])
def test_only_a_page_that_nothing_reads_may_lag(make_model, may_defer):
    model = make_model(prefix_caching=False)
    history = decode(model, [(1, 0), (4, 4), (4, 2)], [3], may_defer=may_defer)
    assert_near(model.gdn.kv_cache[1][3], model.expected(history)[2][0 if may_defer else -1])
    if not may_defer:  # As streaming input does: added anew, it goes on from its page.
        decode(model, [(4, 3)], [3], history, may_defer=False)


def test_one_graph_serves_any_mixed_batch(make_model):
    # A graph replays the launches of the dummy batch that it captured, on padded inputs.
    model, lengths = make_model(prefix_caching=False), [4, 70, 1, 3]
    captured = model.build([40, 40], [40, 40], [[0], [0]], [-1, -1])
    histories = [model.inputs(length) for length in (9, 0, 5, 2)]
    steps = [([9, 5, 2], [0, 2, 3], [-1] * 3), (lengths, range(4), [3, -1, 0, -1])]
    for first, (counts, requests, drafts) in zip((True, False), steps, strict=True):
        new = [
            histories[i] if first else model.inputs(n)
            for i, n in zip(requests, counts, strict=True)
        ]
        for i, inputs in zip(requests, new, strict=True) if not first else ():
            histories[i] = [torch.cat(pair) for pair in zip(histories[i], inputs, strict=True)]
        seq_lens = [len(histories[i][0]) for i in requests]
        model.build(counts, seq_lens, [[1 + i] for i in requests], drafts)
        padding = [tensor * torch.nan for tensor in model.inputs(80 - sum(counts))]
        inputs = [torch.cat(parts) for parts in zip(*new, padding, strict=True)]
        outputs = model.forward(captured, inputs, CUDAGraphMode.PIECEWISE)
        for kind, output in enumerate(outputs):
            for i, part in zip(requests, output[: sum(counts)].split(counts), strict=True):
                assert_near(part, model.expected(histories[i])[kind][-len(part) :])


def test_beyond_the_graphs_stock_gets_the_prefills(make_model):
    model = make_model(max_capture_tokens=16)
    # A prefill, drafts, a plain decode, no drafts, and a dummy's row that is too long to verify.
    table = [[1, 2], [3, 4], [5, 0], [6, 0], [7, 0]]
    for index in range(5):
        model.slots.add(str(index), index, may_defer=True)
    model.begin_step([0, 1, 2, 3, 4], [True, False, True, False, False])
    metadata = model.build([9, 4, 1, 1, 5], [9, 10, 3, 2, 5], table, [-1, 3, -1, 0, 4])
    for group in metadata:
        assert group.layout.rows.blocks[:5].tolist() == [0, 4, 0, 6, 0]
    assert metadata[0].prefill_state_indices.tolist() == [2, 5, 7]
    assert metadata[0].non_spec_token_indx.tolist() == [*range(9), 13, *range(15, 20)]
    assert model.commit([0, 2, 1, 1, 1]) == [-1, 0, -1, 0, -1]


@pytest.mark.parametrize("lengths", [[4, 2], [4, 9], [9, 9]], ids=["verify", "mixed", "prefill"])
@pytest.mark.parametrize("max_capture_tokens", [8, 256])
def test_a_second_group_has_its_own_blocks(make_model, lengths, max_capture_tokens):
    model = make_model(prefix_caching=False, max_capture_tokens=max_capture_tokens)
    drafts = [length - 1 if length <= MAX_QUERY_LEN else -1 for length in lengths]
    first, _ = model.build(lengths, [20, 20], [[1], [2]], drafts, plans=False)
    with one_rank(model.config):
        builder = type(model.builders[0])(
            model.spec, [model.gdn.prefix], model.config, torch.device("cpu")
        )
    second = builder.update_block_table(first, torch.tensor([[5], [6]], dtype=torch.int32), None)
    model.planner.record_step()
    for metadata, blocks in ((first, [1, 2]), (second, [5, 6])):
        verifying = metadata.layout.rows.blocks[:2].tolist()
        prefilling = metadata.layout.prefills.rows[: metadata.num_prefills, -1].tolist()
        if metadata.stock_prefills:
            prefilling = metadata.prefill_state_indices.tolist()
        assert [*filter(None, verifying), *prefilling] == blocks


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_one_commit_serves_the_groups_that_reuse_metadata(make_model, prefix_caching):
    # Two layers with the same weights and inputs, in two groups with different blocks.
    model = make_model(prefix_caching)
    twin, builder = model.twin()
    table = torch.tensor([[5, 2]], dtype=torch.int32)
    model.slots.add("request", 0, may_defer=False)
    model.begin_step([0], [False])
    metadata = model.build([4], [10], [[3, 1]], [3], plans=False)
    second = builder.update_block_table(metadata[0], table, None)
    model.planner.record_step()
    inputs = model.inputs(4)
    model.forward(metadata, inputs)
    with set_forward_context({twin.prefix: second}, model.config):
        twin._forward_core_fused_norm(*inputs[:4], torch.empty_like(inputs[3]))
    model.commit([3])
    for ours, theirs in zip(model.gdn.kv_cache, twin.kv_cache, strict=True):
        assert ours[3].any() and torch.equal(ours[[3, 1]], theirs[[5, 2]])
        assert not theirs[[3, 1]].any()


def test_capture_and_replay_read_the_same_addresses(make_model):
    model = make_model(prefix_caching=False)
    dummy = batch_of([4, 4], [4, 4], torch.zeros(2, 1, dtype=torch.int32))
    captured = model.builders[0].build_for_cudagraph_capture(dummy)
    model.build([4, 0], [9, 0], [[5], [0]], [3, -1])
    assert captured.layout.rows.blocks[:2].tolist() == [5, 0]


def test_blocks_smaller_than_a_verifying_row_are_refused(make_model):
    with pytest.raises(ValueError, match="at least 4 tokens"):
        make_model(block_size=2)


@pytest.mark.parametrize("max_capture_tokens", [4, 256])
def test_decodes_verify_where_vllm_gives_no_draft_counts(make_model, max_capture_tokens):
    """As with prefill_skip_draft_verification, whose decode graphs hold the verify kernels."""
    model = make_model(
        prefix_caching=False, max_capture_tokens=max_capture_tokens, verifies_drafts=False
    )
    batch = batch_of([1, 9, 0], [7, 9, 0], torch.tensor([[1], [2], [0]], dtype=torch.int32))
    batch.is_prefilling = torch.tensor([False, True, False])
    built = [builder.build(0, batch) for builder in model.builders]
    model.planner.record_step()
    for metadata in built:
        assert (metadata.layout.rows.blocks[:3].tolist(), metadata.num_prefills) == ([1, 0, 0], 1)
