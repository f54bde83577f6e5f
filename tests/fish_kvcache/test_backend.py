"""Routing, counting and graphs, with vLLM's real config, attention layer and builder."""

import pytest
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import flash_attn
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.utils import AttentionGroup

from harness import model_folder
from support import cpu_kernels
from support.configs import batch_of, one_rank, vllm_config
from vllm_overlay.common import cudagraphs, gpu, metrics
from vllm_overlay.common.attention.ops import reference
from vllm_overlay.fish_kvcache import builder
from vllm_overlay.fish_kvcache.backend import FishKVCacheBackend
from vllm_overlay.fish_kvcache.counters import Counts, counters, read_counters
from vllm_overlay.fish_kvcache.fallbacks import Reason
from vllm_overlay.fish_kvcache.ops import tuning
from vllm_overlay.fish_kvcache.selection import SWITCH
from vllm_overlay.fish_kvcache.triton_backend import FishImageBackend, FishTritonBackend

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
WIDE_GRAPH = ([1, 1, 30], [1, 1, 30])


def drafts(count):
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": count}}


class Group:
    """Attention layers and their builder. Every row has the same blocks."""

    def __init__(self, config, head_size=64, backend=FishKVCacheBackend, windows=(None,), **layer):
        self.config, self.names = config, [f"layers.{index}" for index in range(len(windows))]
        with one_rank(config):
            self.layers = [
                Attention(
                    4, head_size, 0.1, 2, prefix=name, attn_backend=backend,
                    per_layer_sliding_window=window, **layer,
                )
                for name, window in zip(self.names, windows, strict=True)
            ]  # fmt: skip
            spec = self.layers[0].get_kv_cache_config(config).spec.copy_with_new_block_size(64)
            self.group = AttentionGroup(backend, self.names, spec, 0)
            self.group.create_metadata_builders(config, torch.device("cpu"))
        self.builder = self.group.get_metadata_builder()
        for each in self.layers:
            each.kv_cache = torch.randn(6, 2, 64, 2 * head_size).bfloat16()
        # As in the runner, each batch lies in the same buffers.
        self.buffers = torch.zeros(2, 10, dtype=torch.int32)
        self.table = torch.arange(1, 6, dtype=torch.int32).repeat(9, 1)
        read_counters(reset=True)

    def batch(self, queries, lengths, **fields):
        batch = batch_of(queries, lengths, self.table[: len(queries)], **fields)
        batch.query_start_loc = self.buffers[0, : len(queries) + 1].copy_(batch.query_start_loc)
        batch.seq_lens = self.buffers[1, : len(queries)].copy_(batch.seq_lens)
        return batch

    def build(self, queries, lengths, **fields):
        return self.builder.build(0, self.batch(queries, lengths, **fields))

    def route(self, queries, lengths, **fields):
        """The reason for a fallback, if any. The first layer's planning counts the batch."""
        metadata = self.build(queries, lengths, **fields)
        assert bool(metadata.plan.get()) == (metadata.fallback is None)
        return metadata.fallback

    def check(self, metadata, queries, lengths, **options):
        for layer in self.layers:
            query = torch.randn(metadata.num_actual_tokens, 4, 64).bfloat16()
            with set_forward_context(dict.fromkeys(self.names, metadata), self.config):
                out = layer(query.flatten(1), None, None).view_as(query).float()
            keys, values = layer.kv_cache[1:].transpose(1, 2).flatten(0, 1).float().chunk(2, -1)
            rows = zip(query[: sum(queries)].float().split(queries), lengths, strict=True)
            window = layer.sliding_window or 0
            wanted = [
                reference.attend(row, keys[:n], values[:n], 0.1, sliding_window=window, **options)
                for row, n in rows
            ]
            torch.testing.assert_close(out[: sum(queries)], torch.cat(wanted), atol=2e-2, rtol=1e-2)


@pytest.fixture
def flash_rows(monkeypatch):
    """The CPU build has no FlashAttention. This lists the query lengths of each call."""
    calls = []

    def flash(**arguments):
        calls.append(arguments["cu_seqlens_q"].diff().tolist())
        cpu_kernels.flash_attn_varlen_func(**arguments)

    monkeypatch.setattr(flash_attn, "flash_attn_varlen_func", flash, raising=False)
    monkeypatch.setattr(flash_attn, "flash_attn_supports_sinks", lambda: True, raising=False)
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 2)
    return calls


@pytest.fixture
def make_group(monkeypatch, flash_rows):
    monkeypatch.setattr(current_platform, "opaque_attention_op", lambda: False)

    def make(arguments=None, model="qwen3", **layer):
        return Group(vllm_config(model, **arguments or {}), **layer)

    return make


def test_a_verify_batch_goes_through_the_layer_to_our_kernel(make_group, flash_rows):
    group, batch = make_group(drafts(2)), ([3, 1], [200, 9])
    group.check(group.build(*batch), *batch)
    assert not flash_rows


def test_each_layer_of_a_group_keeps_its_window_sinks_and_cap(make_group, flash_rows):
    sinks, batch = torch.tensor([5.0, 0, 3, 1]), ([1, 1], [150, 9])
    group = make_group(windows=(None, 20), sinks=sinks, logits_soft_cap=0.5)
    group.check(group.build(*batch), *batch, sinks=sinks, soft_cap=0.5)
    assert not flash_rows and read_counters() == Counts(0, 1, {})


@pytest.mark.parametrize("backend", [FishKVCacheBackend, FishTritonBackend])
def test_one_mixed_graph_replays_any_batch(make_group, flash_rows, backend):
    """A replay runs what was captured, on the buffers that the latest build has filled."""
    group = make_group(backend=backend)
    captured = group.builder.build_for_cudagraph_capture(group.batch(*WIDE_GRAPH))
    batches = [([1, 5, 0], [70, 60, 0]), ([1, 1, 0], [9, 60, 0]), ([7, 25, 0], [64, 25, 0])]
    for batch in batches:
        group.build(*batch, num_actual_tokens=32)
        captured.plan.invalidate()
        group.check(captured, *batch)
    if backend is FishKVCacheBackend:
        assert flash_rows == [[0, 5, 0], [0, 0, 0], [7, 25, 0]]
    assert read_counters() == Counts(1, 1, {"prefill": 1})


def test_outside_a_graph_decodes_stay_fast_if_they_are_worth_a_launch(
    make_group, flash_rows, monkeypatch
):
    monkeypatch.setattr(builder, "EAGER_MIN_ELEMENTS", 100 * 256)
    group = make_group()
    for batch in (([1, 1, 5], [90, 9, 60]), ([1, 1, 5], [90, 10, 60]), ([1, 5, 1], [100, 9, 60])):
        group.check(group.build(*batch), *batch)
    assert flash_rows == [[1, 1, 5], [0, 0, 5], [0, 5, 1]]


@pytest.mark.parametrize("backend", [FishImageBackend, FishTritonBackend])
def test_only_rows_inside_an_image_leave_the_fast_path(make_group, tmp_path, backend, monkeypatch):
    monkeypatch.setattr(builder, "EAGER_MIN_ELEMENTS", 1)
    model = model_folder(tmp_path, "qwen3", is_mm_prefix_lm=True)
    group, images = make_group(drafts(2), model, backend=backend), {0: [(4, 20)], 1: [(4, 20)]}
    assert group.config.model_config.is_mm_prefix_lm

    def route(queries, lengths):
        return group.route(queries, lengths, mm_req_doc_ranges=images)

    assert route([3, 1], [60, 40]) is None
    assert route([3, 30], [60, 30]) is None
    assert route([3, 3], [60, 21]) is Reason.PREFILL


@pytest.mark.parametrize(
    ("window", "support"), [(512, "UNIFORM_SINGLE_TOKEN_DECODE"), (64, "NEVER")]
)
def test_decodes_get_graphs_if_no_image_outruns_a_window(make_group, tmp_path, window, support):
    model = model_folder(tmp_path, "gemma3", is_mm_prefix_lm=True)  # Its window is 512.
    group = make_group(model=model, backend=FishImageBackend, windows=(window,))
    assert (
        group.builder.get_cudagraph_support(group.config, group.group.kv_cache_spec).name == support
    )
    last_of_an_image = group.route([1], [200], mm_req_doc_ranges={0: [(4, 199)]})
    assert (last_of_an_image is Reason.PREFILL) == (support == "NEVER")


def test_counters_and_their_reset(make_group, monkeypatch):
    monkeypatch.setenv(SWITCH, "required")  # A prefill is no error.
    monkeypatch.setattr(tuning, "_MIN_SAVED_ELEMENTS", 0)
    counters.cache_clear()  # An earlier test's may have joined a list of sources of its own.
    group = make_group({"enable_prefix_caching": True})
    metrics.collect()
    assert group.route([1, 30], [9, 30]) is Reason.PREFILL
    metadata = group.build([1, 1], [60, 60])
    metadata.plan.get()
    metadata.seq_lens += 200
    for _ in range(2):
        group.builder.update_draft_decode_metadata(metadata)
        metadata.plan.get()
        metadata.plan.get()  # The next layer.
    assert read_counters(reset=True) == Counts(1, 2, {"prefill": 1}, shared_tokens=512)
    assert read_counters() == Counts(0, 0, {})
    exported = {next(iter(s.labels.values()), s.name): s.value for s in metrics.collect()}
    assert exported == {"short": 1, "long": 2, "prefill": 1, "vllm:fish_kvcache_shared_tokens": 512}
    assert metrics.collect() is None
    group.check(metadata, [1, 1], [260, 260])


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        (Reason.SLIDING_WINDOW, {"backend": FishTritonBackend, "chunk_lookback": 1}),
        (Reason.ALIBI, {"alibi_slopes": [0.5] * 4}),
        (Reason.HEAD_SIZE, {"head_size": 80}),
        (Reason.QUERY_LENGTH, {"arguments": drafts(16)}),
    ],
)
def test_what_the_kernel_lacks_is_counted_or_refused(make_group, monkeypatch, reason, options):
    assert make_group(**options).route([1], [9]) is reason
    assert read_counters() == Counts(0, 0, {reason.name.lower(): 1})
    monkeypatch.setenv(SWITCH, "required")
    with pytest.raises(ValueError, match=f"required.*{reason.value[:20]}"):
        make_group(**options)


@pytest.mark.parametrize(
    ("heads", "size", "cache", "version", "window", "switch", "reason"),
    [
        (17, 256, "auto", 3, None, "1", Reason.QUERY_ROWS),
        (16, 256, "auto", 3, None, "1", None),
        (17, 128, "auto", 3, None, "1", None),
        (17, 256, "auto", 2, None, "1", None),
        (17, 256, "auto", 3, 128, "1", None),
        (17, 256, "auto", 3, None, "required", None),
        (5, 128, "fp8", 4, None, "1", Reason.QUERY_ROWS),
        (4, 128, "fp8", 4, None, "1", None),
        (8, 256, "fp8", 4, None, "1", None),
        (9, 256, "fp8", 4, None, "1", Reason.QUERY_ROWS),
        (17, 128, "fp8", 3, None, "1", None),
    ],
)
def test_a_layer_with_many_query_rows_is_handed_over(
    monkeypatch, heads, size, cache, version, window, switch, reason
):
    monkeypatch.setenv(SWITCH, switch)
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: version)
    monkeypatch.setattr(flash_attn, "flash_attn_supports_kv_cache_dtype", lambda *_, **__: True)
    with set_current_vllm_config(vllm_config("qwen3", **drafts(3))):
        impl = FishKVCacheBackend.get_impl_cls()(2 * heads, size, 0.1, 2, None, window, cache)
    assert impl.reason is reason


def test_each_window_of_a_group_gets_its_own_kernel(make_group, monkeypatch):
    monkeypatch.setattr(gpu, "runs_on_hopper", lambda: True)
    planners = make_group(drafts(15), head_size=128, windows=(None, 40)).builder.planners
    assert {w: p.geometry.gluon for w, p in planners.items()} == {0: True, 40: False}


def test_context_parallelism_falls_back():
    config = vllm_config("qwen3")
    config.parallel_config.prefill_context_parallel_size = 2
    with set_current_vllm_config(config):
        impl = FishKVCacheBackend.get_impl_cls()(4, 64, 0.1, 2, None, None, "auto")
    assert impl.reason is Reason.CONTEXT_PARALLEL


def test_what_only_a_batch_shows(make_group, monkeypatch):
    group = make_group()
    assert group.route([1], [9], causal=False) is Reason.NON_CAUSAL
    assert group.route([1] * 9, [9] * 9) is Reason.BATCH_SIZE
    monkeypatch.setenv(SWITCH, "required")
    with pytest.raises(ValueError, match="not plainly causal"):
        group.build([1], [9], causal=False)


def test_off_wins_over_the_named_backend(make_group, monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    assert make_group().route([1], [9]) is Reason.DISABLED


@pytest.mark.parametrize(
    ("asked", "support", "layer", "mode"),
    [
        (None, "ALWAYS", {}, "FULL"),
        (None, "UNIFORM_BATCH", {}, "FULL_AND_PIECEWISE"),
        (None, "ALWAYS", {"head_size": 80}, "FULL_AND_PIECEWISE"),
        ("FULL_AND_PIECEWISE", "ALWAYS", {}, "FULL_AND_PIECEWISE"),
    ],
)
def test_whole_steps_are_captured_unless_the_user_chose(make_group, asked, support, layer, mode):
    options = {"cudagraph_mode": asked} if asked else {}
    group = make_group(
        {"attention_backend": "FISH_KVCACHE", "compilation_config": options}, **layer
    )
    compilation = group.config.compilation_config
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE  # The default on a GPU.
    cudagraphs.choose_graph_mode(
        group.config, [[group.group]], AttentionCGSupport[support], DefaultModelState
    )
    assert compilation.cudagraph_mode.name == mode


@pytest.mark.parametrize(("backend", "width"), [("FISH_KVCACHE", 1), ("FLASH_ATTN", None)])
def test_under_full_decodes_have_graphs_of_their_own(make_group, monkeypatch, backend, width):
    monkeypatch.setattr(current_platform, "get_global_graph_pool", lambda: None)
    config = make_group({"attention_backend": backend}).config
    config.compilation_config.prefill_cudagraph_capture_token_sizes = [4, 64]
    config.compilation_config.decode_cudagraph_capture_request_sizes = [4]
    config.compilation_config.max_cudagraph_capture_size = 64
    manager = CudaGraphManager(config, torch.device("cpu"), CUDAGraphMode.FULL, {1: 8})
    manager._graphs_captured = True
    decode, mixed = manager.dispatch(3, 3, 1, 0), manager.dispatch(3, 40, None, 0)
    assert decode.cg_mode == mixed.cg_mode == CUDAGraphMode.FULL
    assert (decode.uniform_token_count, mixed.num_tokens) == (width, 64)


@pytest.mark.parametrize(("backend", "few"), [("FISH_KVCACHE", 128), ("FLASH_ATTN", 512)])
def test_a_mixed_step_of_few_rows_is_not_padded_to_many(make_group, monkeypatch, backend, few):
    monkeypatch.setattr(current_platform, "get_global_graph_pool", lambda: None)
    config = make_group({"attention_backend": backend}).config
    config.scheduler_config.max_num_seqs = 1024
    config.compilation_config.prefill_cudagraph_capture_token_sizes = [192, 512]
    config.compilation_config.max_cudagraph_capture_size = 512
    manager = CudaGraphManager(config, torch.device("cpu"), CUDAGraphMode.FULL, {1: 8})
    manager._graphs_captured = True
    batches = (60, 190), (60, 500), (128, 500), (129, 500)
    chosen = [manager.dispatch(rows, tokens, None, 0) for rows, tokens in batches]
    assert [graph.num_reqs for graph in chosen] == [192, few, few, 512]
    assert set(chosen) == set(manager._capture_descs[CUDAGraphMode.FULL])
