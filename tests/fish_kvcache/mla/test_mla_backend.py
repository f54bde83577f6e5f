"""Selection, refusals, counting and replanning, with vLLM's real config, MLA layer and builder."""

import types

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata as nixl
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.v1.attention import selector

from harness import model_folder
from support.configs import batch_of, one_rank, select_as_on_cuda, vllm_config
from vllm_overlay.fish_kvcache.counters import Counts, read_counters
from vllm_overlay.fish_kvcache.declaration import FEATURE
from vllm_overlay.fish_kvcache.mla.backend import FishMLABackend
from vllm_overlay.fish_kvcache.mla.ops import reference
from vllm_overlay.fish_kvcache.selection import SWITCH

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
FISH = {"attention_backend": "FISH_KVCACHE"}


@pytest.fixture(autouse=True)
def as_on_a_small_gpu(monkeypatch):
    select_as_on_cuda(monkeypatch)
    monkeypatch.setattr(
        "vllm_overlay.common.gpu.gpu_limits", lambda _: types.SimpleNamespace(sms=3)
    )


def backend_of(config, **layer):
    with set_current_vllm_config(config):
        return selector.get_attn_backend(576, torch.bfloat16, "auto", use_mla=True, **layer)


def mla_layer(config, latent=256, rope=64):
    with one_rank(config):
        projection = ColumnParallelLinear(latent, 2 * 256, bias=False)
        return MLAAttention(2, 0.1, 128, rope, 128, None, latent, projection, prefix="layers.0")


def test_the_flag_selects_it_unless_the_switch_is_off(monkeypatch):
    config = vllm_config("mla", **FISH)
    assert backend_of(config) is FishMLABackend
    assert FEATURE.takes(mla_layer(config), None) is True
    monkeypatch.setenv(SWITCH, "off")
    monkeypatch.setattr(selector, "_cached_get_attn_backend", lambda backend, **_: backend)
    assert backend_of(config) is None


def test_refused_models(tmp_path):
    sparse = model_folder(tmp_path, "mla", index_topk=2048)
    with pytest.raises(ValueError, match=r"sparse MLA.*indexer.*Remove --attention-backend"):
        vllm_config(sparse, **FISH)
    with pytest.raises(ValueError, match=r"--monokernel.*bypass the attention backend"):
        vllm_config("mla", kernel_config={"monokernel": True}, **FISH)
    with pytest.raises(ValueError, match="this model has 288 and 32"):
        mla_layer(vllm_config("mla", **FISH), 288, 32)


@pytest.mark.parametrize(
    ("part", "changes", "layer", "words"),
    [
        ("cache", {}, {"use_sparse": True}, "sparse MLA"),
        ("cache", {}, {"has_sliding_window": True}, "sliding window.*--speculative-config"),
        ("attention", {"use_non_causal": True}, {}, "non-causal"),
        ("parallel", {"decode_context_parallel_size": 2}, {}, "context parallelism"),
        ("cache", {"block_size": 16, "user_specified_block_size": True}, {}, "multiple of 64"),
    ],
)
def test_refused_layers(part, changes, layer, words):
    config = vllm_config("mla", **FISH)
    vars(getattr(config, f"{part}_config")).update(changes)
    with pytest.raises(ValueError, match=words):
        backend_of(config, **layer)


@pytest.mark.parametrize(("cache", "stock"), [("auto", "FLASH_ATTN_MLA"), ("fp8", "FLASHMLA")])
def test_it_agrees_with_a_nixl_peer_that_runs_stock(cache, stock):
    config = vllm_config("mla")
    config.cache_config.cache_dtype = cache
    ours, theirs, other = (
        nixl.compute_nixl_compatibility_hash(config, name)
        for name in (FishMLABackend.get_name(), stock, "TRITON_MLA")
    )
    assert ours == theirs != other


@pytest.mark.parametrize("caching", [True, False])
def test_a_step_is_planned_and_counted_once_and_again_for_each_draft(caching):
    config = vllm_config("mla", max_model_len=2048, **FISH)
    config.cache_config.enable_prefix_caching = caching
    layer = mla_layer(config)
    with one_rank(config):
        spec = layer.get_kv_cache_config(config).spec.copy_with_new_block_size(64)
        builder = FishMLABackend.get_builder_cls()(spec, ["layers.0"], config, torch.device("cpu"))
    cache, query = torch.randn(8, 64, 320).bfloat16(), torch.randn(2, 2, 320).bfloat16()
    table = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [7, 0, 0, 0, 0]], dtype=torch.int32)
    batch = batch_of([1, 1, 600], [260, 300, 600], table)

    def check(q):
        out, _ = layer.impl.forward_mqa(q, cache, metadata, layer)
        for row in range(2):
            tokens = cache[table[row].long()].flatten(0, 1)[: batch.seq_lens[row]]
            wanted = reference.attend(query[row, None], tokens, 256, 0.1)[0]
            torch.testing.assert_close(out[row].float(), wanted, atol=1e-2, rtol=1e-2)

    read_counters(reset=True)
    metadata = builder.build(0, batch)
    assert (metadata.num_decodes, metadata.num_prefills) == (2, 1)
    check(query)
    check(query.split(256, dim=-1))
    batch.seq_lens[:2] += 9
    builder.update_draft_decode_metadata(metadata)
    check(query)
    builder.build(0, batch_of([600], [600], table[2:]))
    assert read_counters() == Counts(0, 2, {"prefill": 1}, 2 * 256 * caching)
