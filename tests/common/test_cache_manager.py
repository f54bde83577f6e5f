"""Our KV cache manager beside vLLM's own, in the real schedulers and on real layers' groups."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from harness import model_folder
from support.cache_sizes import cache_of
from support.configs import one_rank, select_as_on_cuda, vllm_config
from support.recurrent_layers import SMALL
from support.scheduling import DRAFTS, Traffic, hybrid_cache, share_not_skipped
from vllm_overlay.common.cache_manager import SkippingCacheManager, cache_manager_class

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")

K4, FISH = {"kv_cache_dtype": "dotcache_k4v4"}, {"attention_backend": "FISH_KVCACHE"}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": DRAFTS}}
# The model, its window, and its cache's options.
LAYOUTS = {
    "windows of whole blocks": ("gemma3", 128, {}),
    "windows that start inside a block": ("gemma3", 100, {}),
    "windows with drafts": ("gemma3", 100, NGRAM),
    "windows without prefix caching": ("gemma3", 100, {"enable_prefix_caching": False}),
    "blocks of two sizes": ("gemma4", 90, {}),
    "exact windows": ("gemma3", 70, {"skips": ["sliding_window"]}),
    "chunks": ("gpt_oss", 128, {"chunk": 128}),
}


@pytest.fixture(autouse=True)
def as_on_cuda(monkeypatch):
    select_as_on_cuda(monkeypatch)


def both_sides(config, cache, is_async):
    ours = Traffic(config, deepcopy(cache), is_async)
    with patch("vllm_overlay.common.cache_manager.cache_manager_class", lambda stock, _: stock):
        stock = Traffic(config, cache, is_async)
    assert (type(ours.manager), type(stock.manager)) == (SkippingCacheManager, KVCacheManager)
    return ours, stock


def with_attention(folder, layout, is_async):
    model, window, options = LAYOUTS[layout]
    model = model_folder(folder, model, sliding_window=window)
    config, cache = cache_of(model, "dotcache_k4v4", 1024, **options)
    _, cache.hash_block_size = resolve_kv_cache_block_sizes(cache, config)
    blocks = sum(500 // group.block_size for group in cache.kv_cache_groups)
    config.cache_config.num_gpu_blocks = cache.num_blocks = blocks
    return both_sides(config, cache, is_async)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_skipping_changes_no_block_of_attention(tmp_path, layout, is_async):
    assert share_not_skipped(*with_attention(tmp_path, layout, is_async), 1500) < 0.5


def test_that_check_sees_a_window_that_frees_late(tmp_path):
    ours, stock = with_attention(tmp_path, "windows that start inside a block", True)
    ours.manager._windows.clear()
    with pytest.raises(AssertionError):
        share_not_skipped(ours, stock, 1500)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("drafts", [{}, NGRAM], ids=["no drafts", "drafts"])
@pytest.mark.parametrize(("caching", "unit"), [(True, 16), (True, 64), (False, 64)])
def test_skipping_changes_no_block_of_stocks_states(tmp_path, caching, unit, drafts, is_async):
    model = model_folder(tmp_path, "qwen3_5", **SMALL)
    config = vllm_config(model, enable_prefix_caching=caching, max_model_len=1024, **K4 | drafts)
    with one_rank(config):
        gdn = QwenGatedDeltaNetAttention(config.model_config.hf_text_config, config, "layers.0.gdn")
    cache = hybrid_cache(config, gdn, 45 if drafts else 25, unit=unit)
    assert share_not_skipped(*both_sides(config, cache, is_async), 1500) < 0.5


def test_a_model_without_a_cache_has_no_boundaries():
    """As an encoder has none."""
    config = vllm_config("qwen3", enable_prefix_caching=False, **FISH)
    sizes = {"max_model_len": 256, "scheduler_block_size": 16, "hash_block_size": 16}
    manager = SkippingCacheManager(
        config, kv_cache_config=KVCacheConfig(1, [], []), enable_caching=False, **sizes
    )
    request = Request("", [2] * 9, SamplingParams(), None)
    request.status, request.num_computed_tokens = RequestStatus.RUNNING, 4
    assert manager.allocate_slots(request, 5) is manager.empty_kv_cache_blocks


@pytest.mark.parametrize(("flags", "ours"), [({}, False), (K4, True), (FISH, True)])
def test_only_a_feature_that_is_on_replaces_vllms(flags, ours):
    chosen = cache_manager_class(KVCacheManager, vllm_config("gemma3", **flags))
    assert getattr(chosen, "func", chosen) is (SkippingCacheManager if ours else KVCacheManager)
