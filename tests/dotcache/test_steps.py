"""Mixed steps and their graphs, with vLLM's real config, layer, builder and graph manager."""

import importlib.util
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import fa_utils
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.utils import AttentionGroup

from support import cpu_kernels
from support.configs import batch_of, one_rank
from support.paged import nan_when_empty
from vllm_overlay.common import cudagraphs, gpu
from vllm_overlay.common.attention.ops.reference import attend
from vllm_overlay.dotcache import flash
from vllm_overlay.dotcache.graph_policy import CALIBRATION_REQUEST
from vllm_overlay.dotcache.metrics import shared_tokens
from vllm_overlay.dotcache.pages import Page, PageCodec

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
CPU = torch.device("cpu")
ROWS, BLOCKS, TOKENS = 6, 5, 64


def group_of(config, index=0, head_size=64):
    with one_rank(config):
        name = f"layers.{index}.attn"
        layer = Attention(2, head_size, 0.1, 1, cache_config=config.cache_config, prefix=name)
        spec = layer.attn_backend.customize_spec(layer.get_kv_cache_config(config).spec)
        group = AttentionGroup(layer.attn_backend, [name], spec, 0)
        group.create_metadata_builders(config, CPU)
    return layer, group


class Steps:
    """One layer. As in the runner, each batch lies in the same buffers."""

    def __init__(self, config, head_size=64):
        self.config, (self.layer, group) = config, group_of(config, 0, head_size)
        self.builder, impl = group.get_metadata_builder(), self.layer.impl
        self.codec = PageCodec(impl.form, impl.basis(CPU))
        rows = torch.randn(ROWS, 2, BLOCKS * 64, 1, head_size)
        pages = torch.cat([self.codec.encode_page(*row).data for row in rows])
        self.layer.kv_cache = pages.view(ROWS * BLOCKS, 1, 64, -1)
        self.table = torch.arange(ROWS * BLOCKS, dtype=torch.int32).view(ROWS, BLOCKS)
        self.offsets, self.lengths = torch.zeros(2, ROWS + 1, dtype=torch.int32)
        self.slots = torch.zeros(TOKENS, dtype=torch.int64)

    def batch(self, rows):
        """From each row's cached and new tokens, padded as for a graph."""
        rows = self.rows = rows + [(0, 0)] * (ROWS - len(rows))
        batch = batch_of([w for _, w in rows], [n + w for n, w in rows], self.table)
        batch.query_start_loc = self.offsets.copy_(batch.query_start_loc)
        batch.seq_lens = self.lengths[:ROWS].copy_(batch.seq_lens)
        batch.slot_mapping, batch.num_actual_tokens = self.slots.fill_(-1), TOKENS
        for row, (context, width) in enumerate(rows):
            places = torch.arange(context, context + width)
            self.slots[self.own(row)] = self.table[row, places // 64] * 64 + places % 64
        return batch

    def own(self, row):
        return slice(*self.offsets[row : row + 2].tolist())

    def check(self, metadata):
        size = self.codec.form.head_size
        query, new = torch.randn(TOKENS, 2, size), torch.randn(2, TOKENS, 1, size).bfloat16()
        query[self.offsets[-1] :] = new[:, self.offsets[-1] :] = torch.nan  # Padding is undefined.
        with set_forward_context({self.layer.layer_name: metadata}, self.config), nan_when_empty():
            out = self.layer(query.bfloat16().flatten(1), *new).view(query.shape)
        for row, (context, width) in enumerate(self.rows):
            if width:
                own, page = self.own(row), self.layer.kv_cache[self.table[row].long()]
                page = Page(page.transpose(0, 1).flatten(1, 2), context + width, 0)
                seen = torch.stack(self.codec.decode_page(page))
                seen[:, context:] = new[:, own]  # A decode has its own token in its tail.
                wanted = attend(query[own], *seen, 0.1)
                assert (out[own] - wanted).norm() < 0.02 * wanted.norm(), row


@pytest.fixture
def make_steps(configure, monkeypatch):
    stand_in = cpu_kernels.flash_attn_varlen_func
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", stand_in, raising=False)
    monkeypatch.setattr(gpu, "H100", gpu.GpuLimits(2, gpu.H100.shared_bytes))
    gpu.gpu_limits.cache_clear()
    shared_tokens.cache_clear()

    def make(head_size=64):
        config = configure(max_model_len=BLOCKS * 64, enable_prefix_caching=True)
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
        return Steps(config, head_size)

    yield make
    gpu.gpu_limits.cache_clear()
    shared_tokens.cache_clear()


MIXED = [(290, 1), (70, 1), (0, 5), (260, 9), (270, 30)]


@pytest.mark.parametrize(("head_size", "max_extend_len"), [(64, TOKENS), (64, 8), (512, 2)])
def test_one_mixed_graph_replays_any_batch(make_steps, monkeypatch, head_size, max_extend_len):
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.MAX_EXTEND_LEN", max_extend_len)
    monkeypatch.setattr(
        "vllm_overlay.dotcache.prefill.GRAPH_DEQUANT_TOKENS", 2**14 // head_size + 20
    )
    steps = make_steps(head_size)
    steps.table[4, :4] = steps.table[3, :4]
    dummy = steps.batch([(0, 1)] * ROWS)
    dummy.max_query_len = TOKENS
    captured = steps.builder.build_for_cudagraph_capture(dummy)
    for rows in (
        (MIXED, [(40, 1), (3, 1)], [(100, TOKENS)]) if head_size == 64 else ([(9, 1), (60, 3)],)
    ):
        steps.batch(rows)
        captured.plan.invalidate()  # A replay repeats every launch.
        steps.check(captured)
        assert (captured.plan.get().prefills[0].ends.keys.max_len == TOKENS) == (
            max_extend_len == TOKENS
        )


def test_outside_a_graph_only_long_prefills_dequantize_their_context(make_steps, monkeypatch):
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.MAX_EXTEND_LEN", 9)
    steps = make_steps()
    metadata = steps.builder.build(0, steps.batch(MIXED))
    steps.check(metadata)
    prefill = metadata.plan.get().prefills[0]
    assert prefill.extends.tokens == slice(0, 14)
    assert [part.keys.offsets.tolist() for part in prefill.passes] == [[0, 270]]


def test_a_drafters_builder_goes_on_with_the_tails_of_its_targets(configure):
    """An MTP head's first step takes the target's metadata, and its later steps their own."""
    config = configure()
    (target, group), (head, own) = group_of(config, 0), group_of(config, 1)
    head.impl.tail_index = None
    group.layer_names.append(head.layer_name)
    for each in (group, own):
        each.create_metadata_builders(config, CPU)
    table, lengths = torch.ones(1, 1, dtype=torch.int32), []
    for length, each in enumerate((group, own, own, group), 1):
        batch = batch_of([1], [length], table, slot_mapping=torch.tensor([63 + length]))
        lengths += each.get_metadata_builder().build(0, batch).plan.get().tails.lengths.tolist()
    assert lengths == [1, 2, 3, 4] and head.impl.tail_index is target.impl.tail_index


@pytest.mark.parametrize(
    ("window", "has_3", "version"), [(0, True, 4), (9, True, 3), (9, False, 4)]
)
def test_windows_take_flash_attention_3_if_it_runs(configure, monkeypatch, window, has_3, version):
    config = configure()
    monkeypatch.setattr(fa_utils, "get_flash_attn_version", lambda **_: 4)
    monkeypatch.setattr(fa_utils, "is_fa_version_supported", lambda _: has_3)
    assert flash.version_for(256, config, window) == version


def test_a_step_of_fresh_prompts_has_no_extends(make_steps):
    steps = make_steps()
    steps.check(metadata := steps.builder.build(0, steps.batch([(50, 1), (0, 20)])))
    prefill = metadata.plan.get().prefills[0]
    assert prefill.extends is None and not prefill.passes


@pytest.mark.parametrize(
    ("arguments", "mode"),
    [
        ({}, "FULL"),
        ({"kv_cache_dtype_skip_layers": ["1"]}, "FULL"),
        ({"compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}}, "FULL_AND_PIECEWISE"),
        ({"options": {"shadow": True}}, "FULL_AND_PIECEWISE"),
        ({"dtype": "auto"}, "FULL_AND_PIECEWISE"),
    ],
)
def test_whole_steps_are_captured_unless_the_user_chose(configure, arguments, mode):
    config = configure(**arguments)
    groups = [group_of(config, index)[1] for index in (0, 1)]
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE  # A GPU's default.
    cudagraphs.choose_graph_mode(config, [groups], AttentionCGSupport.ALWAYS, DefaultModelState)
    assert config.compilation_config.cudagraph_mode.name == mode


@pytest.mark.parametrize(
    ("version", "head_size", "two_way", "support"),
    [
        (3, 128, None, "ALWAYS"),
        (2, 128, None, "UNIFORM_BATCH"),
        (2, 512, None, "ALWAYS"),
        (3, 128, True, "UNIFORM_BATCH"),
        (3, 512, "vision", "UNIFORM_BATCH"),
    ],
)
def test_which_prefills_a_graph_can_hold(
    configure, monkeypatch, version, head_size, two_way, support
):
    config = configure()
    _, group = group_of(config, 0, head_size)
    monkeypatch.setattr(fa_utils, "get_flash_attn_version", lambda **_: version)
    monkeypatch.setattr(config.model_config, "is_mm_prefix_lm", bool(two_way))
    config.model_config.hf_text_config.use_bidirectional_attention = two_way
    builder = group.get_metadata_builder()
    assert builder.get_cudagraph_support(config, group.kv_cache_spec).name == support


@pytest.mark.parametrize(
    ("name", "width", "context", "mode", "taken"),
    [
        ("extend", 500, 10**6, "FULL", "FULL"),
        ("first chunk", 1000, 0, "FULL", "FULL"),
        ("short context", 1000, 16000, "FULL", "FULL"),
        ("later chunk", 1000, 10**5, "FULL", "NONE"),
        ("later chunk", 1000, 10**5, "PIECEWISE", "PIECEWISE"),
        (CALIBRATION_REQUEST, 100, 0, "FULL", "NONE"),
    ],
)
def test_which_steps_stay_out_of_full_graphs(
    configure, monkeypatch, name, width, context, mode, taken
):
    monkeypatch.setattr(current_platform, "get_global_graph_pool", lambda: None)
    config = configure()
    group_of(config)  # For its process groups.
    compilation = config.compilation_config
    compilation.prefill_cudagraph_capture_token_sizes = [1024]
    compilation.max_cudagraph_capture_size = 1024
    manager = CudaGraphManager(config, CPU, CUDAGraphMode[mode], {1: 8})
    manager._graphs_captured = True
    runner = SimpleNamespace(vllm_config=config, **vars(config))
    step = SimpleNamespace(
        req_ids=[name], has_prefill=True, num_scheduled_tokens=np.int32([width]),
        num_computed_prefill_tokens_np=np.int32([context]),
    )  # fmt: skip
    cudagraphs.note_step(runner, step)
    assert manager.dispatch(1, width, None, 0).cg_mode.name == taken
    cudagraphs.note_step(runner, None)
    assert manager.dispatch(1, width, None, 0).cg_mode.name == mode


@pytest.mark.parametrize(("dtype", "splits"), [("dotcache_k4v4", [32, 1]), ("auto", [32, 32])])
def test_exact_layers_do_not_split_in_wide_graphs(configure, dtype, splits):
    config = configure(dtype=dtype, kv_cache_dtype_skip_layers=["0"])
    builder = group_of(config)[1].get_metadata_builder()
    builder.use_full_cuda_graph, builder.max_cudagraph_size, builder.max_num_splits = True, 999, 32
    table = torch.zeros(1, 1, dtype=torch.int32)
    built = (builder.build(0, batch_of([tokens], [tokens], table)) for tokens in (512, 513))
    assert [metadata.max_num_splits for metadata in built] == splits


@pytest.mark.parametrize(
    ("arch", "head_size"), [(90, 512), (100, 64), (100, 128), (100, 256), (103, 128)]
)
def test_the_warm_up_meets_every_kernel_that_flash_attention_4_picks(monkeypatch, arch, head_size):
    """By its own choice of settings, which needs neither a GPU nor the rest of its package."""
    path = Path(vllm.__file__).parent / "vllm_flash_attn/cute/config.py"
    spec = importlib.util.spec_from_file_location("flash_attention_4", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)

    def picked(heads, causal, rows, tokens, width, keys=None):
        inputs = module.FwdHeuristicInputs(
            arch, 148, "torch.bfloat16", head_size, head_size, *heads, rows, tokens, keys or tokens,
            width, keys or width, causal=causal, has_cu_seqlens_q=True, has_cu_seqlens_k=True,
            has_lse=True, requested_num_splits=1,
        )  # fmt: skip
        return module.select_fwd_config(inputs)

    draw = random.Random(0)
    for heads in ((32, 8), (8, 8), (28, 4), (8, 1)):
        for causal in (True, False):
            warm = {picked(heads, causal, *shape) for shape in flash.warm_up_shapes(256, 8192)}
            for _ in range(200):
                rows, width = int(2 ** draw.uniform(0, 8)), int(2 ** draw.uniform(1, 13))
                tokens = draw.randint(width, min(8192, rows * width))
                keys = None if causal else int(2 ** draw.uniform(0, 13))
                assert picked(heads, causal, rows, tokens, width, keys) in warm
