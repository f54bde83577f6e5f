"""vLLM's real Mamba2 and short conv layers with our builder, through whole steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from harness.weights import seed_weights
from support.configs import batch_of, one_rank, vllm_config
from support.recurrent_layers import assert_near
from vllm_overlay.recoverssm.mamba2.ops import reference
from vllm_overlay.recoverssm.mamba2.ops.tensors import Tokens, Weights
from vllm_overlay.recoverssm.protocol import bind_layers

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
WIDTH, BLOCK, CPU = 32, 8, torch.device("cpu")


def convolve(x, layer):
    weight, bias = layer.weight.double(), layer.bias.double()
    padded = F.pad(x.T, (weight.shape[2] - 1, 0))
    return F.conv1d(padded, weight, bias, groups=len(weight)).T


class Group:
    """A layer in a cache group of its own."""

    def __init__(self, config, index):
        self.config, prefix = config, f"layers.{index}.mixer"
        configs = {"model_config": config.model_config, "cache_config": config.cache_config}
        self.layer = layer = self.build_layer(**configs, prefix=prefix)
        seed_weights(layer)
        for name, parameter in layer.named_parameters():
            if name.endswith((".bias", "D")):
                parameter.copy_(torch.linspace(-1, 1, len(parameter)))
        self.in_proj, self.out_proj = layer.in_proj.weight.double(), layer.out_proj.weight.double()
        for linear in (layer.in_proj, layer.out_proj):
            linear.quant_method.process_weights_after_loading(linear)
        self.spec = replace(layer.get_kv_cache_spec(config), block_size=BLOCK)
        layer.bind_kv_cache(torch.zeros(12, 1, 1, self.spec.page_size_bytes, dtype=torch.int8))
        for cache in layer.kv_cache:
            cache.fill_(torch.nan)

    def add_builder(self):
        builder = self.layer.get_attn_backend().get_builder_cls()
        self.builder = builder(self.spec, [self.layer.prefix], self.config, CPU)

    def build(self, lengths, seq_lens, table, prefilling, checkpoints=None, plans=True):
        batch = batch_of(
            lengths, seq_lens, torch.tensor(table, dtype=torch.int32),
            is_prefilling=torch.tensor(prefilling), mamba_prefill_checkpoints=checkpoints,
        )  # fmt: skip
        metadata = self.builder.build(0, batch)
        if plans:
            self.layer.planner.record_step()
        return metadata

    def commit(self, sampled):
        """Of request 0."""
        planner, (columns, accepted) = self.layer.planner, torch.zeros(2, 4, dtype=torch.int32)
        planner.sampled_tokens = torch.zeros(1, 4, dtype=torch.int64)
        sampled, index = torch.tensor([[sampled], [0]], dtype=torch.int32)
        planner.commit_step(sampled, index, state_indices=columns, num_accepted_tokens=accepted)

    def run(self, metadata, hidden, mode=CUDAGraphMode.NONE, call=None):
        by_layer = metadata and {self.layer.prefix: metadata}
        with set_forward_context(by_layer, self.config, cudagraph_runtime_mode=mode):
            return self.forward(self.layer if call is None else call, hidden)


class Mamba2Group(Group):
    MODEL, SIZES = "nemotron_h", [48, 48 + 2 * 2 * 16, 2]
    MUP = torch.linspace(0.5, 1.5, sum(SIZES)).half()[None]

    def build_layer(self, **options):
        return MambaMixer2(WIDTH, 16, 4, 48, True, False, 2, num_heads=2, head_dim=24, **options)

    def forward(self, call, hidden):
        return call(hidden, mup_vector=self.MUP)

    def expected(self, hidden):
        layer = self.layer
        gate, xbc, dt = (hidden.double() @ self.in_proj.T * self.MUP).split(self.SIZES, dim=1)
        tokens = Tokens(F.silu(convolve(xbc, layer.conv1d)), dt)
        empty, weights = dt.new_zeros(2, 24, 16), Weights(layer.A, layer.D, layer.dt_bias)
        gated = reference.decode(empty, tokens, weights)[0] * F.silu(gate).view(-1, 2, 24)
        return F.rms_norm(gated, (24,), eps=1e-5).flatten(1) @ self.out_proj.T


class ShortConvGroup(Group):
    MODEL = "lfm2"

    def build_layer(self, **options):
        text = self.config.model_config.hf_text_config
        text.conv_bias = True
        return ShortConv(text, WIDTH, 0, **options)

    def forward(self, call, hidden):
        call(hidden, output := torch.full_like(hidden, torch.nan))
        return output

    def expected(self, hidden):
        # The biases are those of the layer, which may have let go of its weights.
        in_bias, out_bias = (torch.linspace(-1, 1, n).half() for n in (3 * WIDTH, WIDTH))
        B, C, x = (hidden.double() @ self.in_proj.T + in_bias).chunk(3, dim=1)
        return (C * convolve(B * x, self.layer.conv)) @ self.out_proj.T + out_bias


@pytest.fixture(params=[Mamba2Group, ShortConvGroup], ids=["mamba2", "short_conv"])
def make_groups(request, as_on_nvidia):
    def make(drafts=3, count=1, prefix_caching=False):
        torch.manual_seed(0)
        config = vllm_config(
            request.param.MODEL,
            dtype="float16",
            use_replayssm=True,
            speculative_config={"method": "ngram", "num_speculative_tokens": 3} if drafts else None,
            enable_prefix_caching=prefix_caching,
            compilation_config={"custom_ops": ["none"]},
        )
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.compilation_config.prefill_cudagraph_capture_token_sizes = [256]
        with one_rank(config):
            groups = [request.param(config, index) for index in range(count)]
        slots, _ = bind_layers(config, CPU)
        for index in range(4):
            slots.add(str(index), index, may_defer=True)
        for group in groups:
            group.add_builder()
        return slots, *groups

    with torch.no_grad():
        yield make


def hidden_states(count):
    return torch.randn(count, WIDTH).half()


@pytest.mark.parametrize(("drafts", "conv_layout"), [(0, "SD"), (3, "SD"), (3, "DS")])
def test_outputs_follow_the_accepted_tokens(make_groups, monkeypatch, request, drafts, conv_layout):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", conv_layout)
    mamba_utils.get_conv_state_layout.cache_clear()
    request.addfinalizer(mamba_utils.get_conv_state_layout.cache_clear)
    slots, group = make_groups(drafts, prefix_caching=True)
    history, table = hidden_states(0), [3, 1, 6]
    # A prompt, and then steps that fall back from a boundary, and cross it and a fold.
    steps = [(4, 1), (1, 1), (4, 3), (2, 2)] if drafts else [(1, 1)] * 5
    for length, kept in [(13, 13), *steps]:
        done, new = len(history), hidden_states(length)
        slots.begin_step(np.array([0]), is_prefilling=np.array([not done]))
        source, target = (table[(n - 1) // BLOCK] for n in (done, done + length))
        for cache in group.layer.kv_cache if done else ():  # vLLM's copy before the forward pass.
            cache[target] = cache[source].clone()
        rows = [length, 0], [done + length, 0], [table, [0] * 3], [not done, False]
        metadata = group.build(*rows)
        history = torch.cat([history, new])
        assert_near(group.run(metadata, new), group.expected(history)[done:])
        group.commit(kept if done else 1)
        history = history[: done + kept]
    assert all(cache[0].isnan().all() for cache in group.layer.kv_cache), "block 0 was written"


def test_one_graph_serves_any_mixed_batch(make_groups):
    # A graph replays the launches of the dummy batch that it captured, on padded inputs.
    _, group = make_groups()
    captured = group.build([40, 40], [40, 40], [[0], [0]], [False, False])
    histories = [hidden_states(0)] * 4
    for lengths, prefilling in (
        ([9, 0, 5, 2], [True] * 4),
        ([4, 70, 1, 3], [False, True, False, True]),
    ):
        new = [*map(hidden_states, lengths)]
        histories = [torch.cat(pair) for pair in zip(histories, new, strict=True)]
        group.build(lengths, [*map(len, histories)], [[1], [2], [3], [4]], prefilling)
        padded = torch.cat([*new, torch.nan * hidden_states(80 - sum(lengths))])
        outputs = group.run(captured, padded, CUDAGraphMode.PIECEWISE)[: sum(lengths)]
        for part, history in zip(outputs.split(lengths), histories, strict=True):
            if len(part):
                assert_near(part, group.expected(history)[-len(part) :])


def test_a_decode_graph_reads_the_next_steps_layout(make_groups):
    _, group = make_groups()
    dummy = batch_of([4, 4], [4, 4], torch.zeros(2, 1, dtype=torch.int32))
    dummy.is_prefilling = torch.tensor([False, False])
    captured = group.builder.build_for_cudagraph_capture(dummy)
    group.build([4, 0], [9, 0], [[5], [0]], [False, False])
    assert captured.layout.rows.blocks[:2].tolist() == [5, 0] and not captured.requests.num_prefills


def test_a_prefix_hit_resumes_from_a_checkpoint_inside_a_chunk(make_groups):
    _, group = make_groups(prefix_caching=True)
    first, rest = hidden_states(11), hidden_states(5)
    group.run(group.build([11], [11], [[0, 1]], [True], {0: (BLOCK, 2)}), first)
    outputs = group.run(group.build([5], [BLOCK + 5], [[0, 2]], [True]), rest)
    assert_near(outputs, group.expected(torch.cat([first[:BLOCK], rest]))[BLOCK:])


@pytest.mark.parametrize("reuses_metadata", [True, False])
def test_one_commit_serves_two_groups(make_groups, reuses_metadata):
    slots, first, second = make_groups(count=2)
    history = hidden_states(0)
    for length, kept in ((14, 14), (4, 3), (4, 1)):
        done, new = len(history), hidden_states(length)
        slots.begin_step(np.array([0]), is_prefilling=np.array([not done]))
        leader = first.build([length], [done + length], [[3]], [not done], plans=False)
        table = torch.tensor([[5]]).int()
        if reuses_metadata:
            follower = second.builder.update_block_table(leader, table, None)
        else:
            follower = second.builder.build(
                0, replace(leader.requests.batch, block_table_tensor=table)
            )
        first.layer.planner.record_step()
        history = torch.cat([history, new])
        for group, metadata in ((first, leader), (second, follower)):
            assert_near(group.run(metadata, new), group.expected(history)[done:])
        first.commit(kept)
        history = history[: done + kept]


@pytest.mark.parametrize("make_groups", [Mamba2Group], indirect=True)
def test_the_gate_may_have_a_projection_of_its_own(make_groups):
    """As when a checkpoint quantizes it in another format."""
    _, group = make_groups()
    projected, outputs = torch.randn(7, sum(group.SIZES)).half(), torch.empty(2, 7, 48).half()
    by_layer = {group.layer.prefix: group.build([7], [7], [[1]], [True])}
    with set_forward_context(by_layer, group.config):
        group.layer.conv_ssm_forward(projected, outputs[0])
        group.layer.conv_ssm_forward(projected[:, 48:].contiguous(), outputs[1])
    assert outputs.any() and torch.equal(*outputs)


def test_torch_compile_has_no_op_at_which_vllm_splits_the_graph(make_groups):
    _, group = make_groups()
    ops, hidden = set(), hidden_states(7)

    def backend(graph, inputs):
        ops.update(str(node.target).replace(".", "::") for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(group.layer, backend=backend, fullgraph=True, dynamic=True)
    assert group.run(None, hidden, call=compiled).isfinite().all()  # Memory profiling.
    outputs = group.run(group.build([7], [7], [[1]], [True]), hidden, call=compiled)
    assert_near(outputs, group.expected(hidden))
    assert any(op.startswith("vllm::recoverssm_") for op in ops)
    assert not ops & set(group.config.compilation_config._attention_ops)
