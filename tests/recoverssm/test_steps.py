"""vLLM's real layer, builders and commit coordinator, through whole steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from vllm.config import CUDAGraphMode
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba import checkpoint, mamba_utils
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.worker.gpu.model_states.recoverssm import RecoverSSMState
from vllm.v1.worker.utils import AttentionGroup

from harness import model_folder
from harness.weights import seed_weights
from support.configs import batch_of, one_rank, vllm_config
from vllm_overlay.recoverssm.hooks import gdn_layer_class, ple_backend_class
from vllm_overlay.recoverssm.ops import reference
from vllm_overlay.recoverssm.ops.tensors import GatedNorm, Gates, ShortConv, Tokens
from vllm_overlay.recoverssm.ple_backend import short_conv
from vllm_overlay.recoverssm.step import Launches, conv_windows

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")

BLOCK_SIZE, WINDOW, DILATION = 8, 4, 3
SMALL = {"hidden_size": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SMALL |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


class PleCache:
    """All that the builder reads of a PLE layer. The layer itself needs CUDA."""

    def __init__(self):
        shape = (8, 32, 9 + 3) if mamba_utils.is_conv_state_dim_first() else (8, 9 + 3, 32)
        self.kv_cache = (torch.zeros(shape, dtype=torch.float16),)
        self.weights = torch.randn(32, 4).half()


class Model:
    """A GDN layer and a PLE conv, each in its cache group."""

    def __init__(self, config, block_size=BLOCK_SIZE):
        self.config = config
        with one_rank(config):
            text = config.model_config.hf_text_config
            self.gdn = gdn_layer_class(config)(text, config, "layers.0.gdn")
            seed_weights(self.gdn)
            self.spec = replace(self.gdn.get_kv_cache_config(config).spec, block_size=block_size)
            self.bind()
            self.ple = config.compilation_config.static_forward_context["ple"] = PleCache()
            ple_spec = replace(self.spec, mamba_type=MambaAttentionBackendEnum.SHORT_CONV)
            self.groups = [
                AttentionGroup(self.gdn.get_attn_backend(), [self.gdn.prefix], self.spec, 0),
                AttentionGroup(ple_backend_class(config.cache_config), ["ple"], ple_spec, 1),
            ]
            for group in self.groups:
                group.create_metadata_builders(config, torch.device("cpu"))
        self.builders = [group.get_metadata_builder() for group in self.groups]
        self.slots, self.ple_launches = self.gdn.slots, Launches(config)

    def bind(self):
        self.gdn.bind_kv_cache(torch.zeros(8, 1, 1, self.spec.page_size_bytes, dtype=torch.int8))

    def build(self, lengths, seq_lens, table, drafts):
        batch = batch_of(lengths, seq_lens, torch.tensor(table, dtype=torch.int32))
        batch.is_prefilling = torch.tensor(drafts) < 0
        # What vLLM passes without prefix caching, and what must not become an offset.
        stale = torch.full((len(lengths),), 3, dtype=torch.int32)
        extra = {"num_accepted_tokens": stale, "num_decode_draft_tokens_cpu": torch.tensor(drafts)}
        return [builder.build(0, batch, **extra) for builder in self.builders]

    def forward(self, metadata, inputs, mode=CUDAGraphMode.NONE):
        qkv, b, a, gate, ple_input = inputs
        gdn_out, ple_out = torch.full_like(gate, torch.nan), torch.empty_like(ple_input)
        conv = ShortConv(self.ple.weights, conv_windows(self.ple), DILATION)
        by_layer = {self.gdn.prefix: metadata[0]}
        with set_forward_context(by_layer, self.config, cudagraph_runtime_mode=mode):
            self.gdn._forward_core_fused_norm(qkv, b, a, gate, gdn_out)
            short_conv(self.ple_launches, metadata[1], conv, ple_input, ple_out, None)
        return gdn_out, ple_out

    def commit(self, metadata, sampled):
        """Returns each row's running column, as vLLM then holds it."""
        state, rows = RecoverSSMState(), len(sampled)
        by_layer = {self.gdn.prefix: metadata[0], "ple": metadata[1]}
        state.record_step(by_layer, [[group] for group in self.groups], for_capture=False)
        columns, accepted = torch.full((2, rows), -1, dtype=torch.int32)
        sampled = torch.tensor(sampled, dtype=torch.int32)
        state.commit_step(
            sampled, torch.arange(rows), state_indices=columns, num_accepted_tokens=accepted
        )
        return columns.tolist()

    def inputs(self, count):
        heads, channels = len(self.gdn.A_log), len(self.gdn.conv1d.weight)
        shapes = [(channels,), (heads,), (heads,), (heads, 16), (32,)]
        return [torch.randn(count, *shape).half() for shape in shapes]

    def expected(self, inputs):
        """The outputs and GDN states for a request's whole history."""

        def conv(x, weights, dilation):
            padded = F.pad(x.double().T, (3 * dilation, 0))
            weights = weights.double().view(-1, 1, 4)
            return F.silu(F.conv1d(padded, weights, dilation=dilation, groups=len(weights))).T

        qkv, b, a, gate, ple_input = inputs
        tokens = Tokens(conv(qkv, self.gdn.conv1d.weight, 1), a, b)
        empty = torch.zeros(self.gdn.get_state_shape()[1], dtype=torch.float64)
        outputs, states = reference.decode(empty, tokens, Gates(self.gdn.A_log, self.gdn.dt_bias))
        outputs = reference.gated_norm(outputs, GatedNorm(gate, self.gdn.norm.weight, 1e-6, False))
        return outputs, conv(ple_input, self.ple.weights, DILATION), states

    def caches(self):
        return (*self.gdn.kv_cache, *self.ple.kv_cache)


@pytest.fixture
def make_model(as_on_nvidia, tmp_path):
    def make(prefix_caching=True, widest_graph=256, **options):
        torch.manual_seed(0)
        config = vllm_config(
            model_folder(tmp_path, "qwen3_5", **SMALL),
            dtype="float16",
            use_replayssm=True,
            speculative_config={"method": "ngram", "num_speculative_tokens": WINDOW - 1},
            enable_prefix_caching=prefix_caching,
        )
        config.cache_config.mamba_ssm_cache_dtype = "float32"
        # Unlike the spec's, as when another group shrinks it.
        config.cache_config.block_size = 4
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.compilation_config.prefill_cudagraph_capture_token_sizes = [widest_graph]
        config.compilation_config.max_cudagraph_capture_size = 256
        return Model(config, **options)

    with torch.no_grad():
        yield make


@pytest.fixture(params=["SD", "DS"])
def layout(request, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", request.param)
    mamba_utils.get_conv_state_layout.cache_clear()
    yield
    mamba_utils.get_conv_state_layout.cache_clear()


def assert_near(actual, expected):
    assert (actual.double() - expected).norm() < 5e-3 * expected.norm()


def decode(model, steps, table, history=None, may_wait=True):
    """One request through (tokens, sampled) steps, beside a padding row. Returns its history."""
    history = history or model.inputs(0)
    caching = model.config.cache_config.enable_prefix_caching
    column = max(len(history[0]) - 1, 0) // BLOCK_SIZE
    model.slots.remove("request")
    model.slots.add("request", 5, may_wait=may_wait)
    for length, sampled in steps:
        model.slots.begin_step(np.array([5]), in_prompt=np.array([sampled == 0]))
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
        (column,) = model.commit(metadata, [sampled])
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
    assert model.gdn.records.updates.shape[1:] == (2, WINDOW, 16)
    assert model.gdn.records.keys.shape[1:] == (1, WINDOW, 16)
    decode(model, [(4, 3), (4, 2)], [3])


@pytest.mark.parametrize("may_wait", [True, False])
def test_only_a_page_that_nothing_reads_may_lag(make_model, may_wait):
    model = make_model(prefix_caching=False)
    history = decode(model, [(1, 0), (4, 4), (4, 2)], [3], may_wait=may_wait)
    assert_near(model.gdn.kv_cache[1][3], model.expected(history)[2][0 if may_wait else -1])
    if not may_wait:  # As streaming input does: added anew, it goes on from its page.
        decode(model, [(4, 3)], [3], history, may_wait=False)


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
    model = make_model(widest_graph=16)
    # A prefill, drafts, a plain decode, no drafts, and a dummy's row that is too wide to verify.
    table = [[1, 2], [3, 4], [5, 0], [6, 0], [7, 0]]
    metadata = model.build([9, 4, 1, 1, 5], [9, 10, 3, 2, 5], table, [-1, 3, -1, 0, 4])
    for group in metadata:
        assert group.step.rows.blocks.tolist() == [0, 4, 0, 6, 0]
    assert metadata[0].prefill_state_indices.tolist() == [2, 5, 7]
    assert metadata[0].non_spec_token_indx.tolist() == [*range(9), 13, *range(15, 20)]
    assert model.commit(metadata, [0, 2, 1, 1, 1]) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("lengths", [[4, 2], [4, 9], [9, 9]], ids=["verify", "mixed", "prefill"])
@pytest.mark.parametrize("widest_graph", [8, 256])
def test_a_second_group_has_its_own_blocks(make_model, lengths, widest_graph):
    model = make_model(prefix_caching=False, widest_graph=widest_graph)
    drafts = [length - 1 if length <= WINDOW else -1 for length in lengths]
    first, _ = model.build(lengths, [20, 20], [[1], [2]], drafts)
    with one_rank(model.config):
        builder = type(model.builders[0])(
            model.spec, [model.gdn.prefix], model.config, torch.device("cpu")
        )
    second = builder.update_block_table(first, torch.tensor([[5], [6]], dtype=torch.int32), None)
    for metadata, blocks in ((first, [1, 2]), (second, [5, 6])):
        verifying = metadata.step.rows.blocks.tolist() if metadata.step else []
        prefilling = metadata.plan.prefills.rows[: metadata.num_prefills, 2].tolist()
        if metadata.stock_prefills:
            prefilling = metadata.prefill_state_indices.tolist()
        assert [*filter(None, verifying), *prefilling] == blocks


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_the_first_group_commits_for_those_that_reuse_its_metadata(make_model, prefix_caching):
    # Two layers with the same weights and inputs, in two groups with different blocks.
    model = make_model(prefix_caching)
    with one_rank(model.config):
        text = model.config.model_config.hf_text_config
        twin = type(model.gdn)(text, model.config, "layers.1.gdn")
        twin.load_state_dict(model.gdn.state_dict())
        twin.bind_kv_cache(torch.zeros(8, 1, 1, model.spec.page_size_bytes, dtype=torch.int8))
        twin.allocate_records(len(model.gdn.records.keys))
        builder = type(model.builders[0])(
            model.spec, [twin.prefix], model.config, torch.device("cpu")
        )
    table = torch.tensor([[5, 2]], dtype=torch.int32)
    metadata = model.build([4], [10], [[3, 1]], [3])
    second = builder.update_block_table(metadata[0], table, None)
    inputs = model.inputs(4)
    model.forward(metadata, inputs)
    with set_forward_context({twin.prefix: second}, model.config):
        twin._forward_core_fused_norm(*inputs[:4], torch.empty_like(inputs[3]))
    model.commit(metadata, [3])
    assert second.commit_recoverssm_state(torch.tensor([3], dtype=torch.int32)) is None
    for ours, theirs in zip(model.gdn.kv_cache, twin.kv_cache, strict=True):
        assert ours[3].any() and torch.equal(ours[[3, 1]], theirs[[5, 2]])
        assert not theirs[[3, 1]].any()


def test_capture_and_replay_read_the_same_addresses(make_model):
    model = make_model(prefix_caching=False)
    dummy = batch_of([4, 4], [4, 4], torch.zeros(2, 1, dtype=torch.int32))
    captured = model.builders[0].build_for_cudagraph_capture(dummy)
    model.build([4, 0], [9, 0], [[5], [0]], [3, -1])
    assert captured.step.rows.blocks.tolist() == [5, 0]


def test_blocks_smaller_than_the_window_are_refused(make_model):
    with pytest.raises(ValueError, match="at least 4 tokens"):
        make_model(block_size=2)


def test_the_first_step_launches_the_checkpoint_export_on_no_rows(make_model, monkeypatch):
    model, grids = make_model(), []
    # As stock's layer is on a GPU, with Triton's prefill.
    model.gdn.gdn_prefill_backend, model.gdn._checkpoint_alignment = "triton", 64
    model.gdn._checkpoint_exporter = checkpoint.MambaPrefillCheckpointExporter(state_len=3)
    kernel = checkpoint.store_cache_checkpoints_kernel
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda *a, **k: grids.append(k["grid"]) or run(*a, **k))
    decode(model, [(4, 2), (4, 4)], [3, 1])
    assert [grid[0] for grid in grids] == [0]
