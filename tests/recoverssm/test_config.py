"""What --use-replayssm selects and refuses, in real configs."""

import re

import pytest
import torch
from vllm.config import KVTransferConfig, replace
from vllm.config.utils import hash_factors
from vllm.model_executor.layers.mamba.abstract import get_mamba_num_speculative_blocks
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.platforms import current_platform
from vllm.platforms.interface import Platform
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from harness import model_folder
from support.configs import one_rank, vllm_config
from vllm_overlay.recoverssm.config import is_on, select_recoverssm, why_pages_must_be_current

UPSTREAMS = {"additional_config": {"recoverssm": False}}


def gdn_layer(config, kind=QwenGatedDeltaNetAttention):
    with one_rank(config), torch.device("meta"):
        return kind(config.model_config.hf_text_config, config, "layers.0.gdn")


def has_upstreams_ring(config):
    layer = gdn_layer(config)
    return type(layer) is QwenGatedDeltaNetAttention and len(layer.get_state_shape()) > 2


def speculating(model="qwen3_5", method="mtp", drafts=3, **arguments):
    speculation = {"method": method, "num_speculative_tokens": drafts}
    defaults = {"use_replayssm": True, "speculative_config": speculation}
    return vllm_config(model, **defaults | arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "mtp"},
        {"method": "ngram"},
        {"speculative_config": None},
        {"speculative_config": None, "kv_offloading_size": 1},
    ],
)
@pytest.mark.parametrize("model", ["qwen3_next", "qwen3_5"])
def test_the_flag_selects_it(as_on_nvidia, model, arguments):
    config = speculating(model, **arguments)
    assert gdn_layer(config).get_attn_backend().get_name() == "GDN_RECOVERSSM"
    assert get_mamba_num_speculative_blocks(config) == 0
    assert not config.use_replayssm_trackers


@pytest.mark.parametrize(
    ("model", "architecture"),
    [
        ("qwen4_exp", "Qwen4MoeForConditionalGeneration"),
        ("qwen3_5", "InternS2PreviewForConditionalGeneration"),
        ("qwen3_5", "InternS2MobiusForConditionalGeneration"),
        ("qwen3_5", "MiniCPMV4_6ForConditionalGeneration"),
    ],
)
def test_any_model_with_the_layer_gets_it(as_on_nvidia, model, architecture):
    config = speculating(model, "ngram", use_replayssm=False)
    info, _ = config.model_config.registry.inspect_model_cls([architecture], config.model_config)
    config.model_config._model_info, config.model_config._architecture = info, architecture
    config = replace(config, cache_config=replace(config.cache_config, use_replayssm=True))
    assert type(gdn_layer(config)).__name__ == "RecoverSSMGatedDeltaNet"


def test_a_variant_of_the_layer_is_refused(as_on_nvidia):
    with pytest.raises(ValueError, match="does not take OlmoHybridGatedDeltaNetAttention"):
        gdn_layer(speculating(), OlmoHybridGatedDeltaNetAttention)


def test_without_the_flag_the_layer_is_stocks(as_on_nvidia):
    layer = gdn_layer(speculating(use_replayssm=False))
    assert type(layer) is QwenGatedDeltaNetAttention and not layer.use_replayssm


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (UPSTREAMS, "recoverssm.: false"),
        ({"speculative_config": None, "runner": "pooling"}, "needs a model that generates"),
        ({"dtype": "float32"}, "needs --dtype bfloat16 or float16"),
    ],
)
def test_upstreams_ring_takes_over_and_the_log_says_why(as_on_nvidia, logged, arguments, why):
    config = speculating(**arguments)
    assert has_upstreams_ring(config) and not is_on(config)
    assert re.search(f"Upstream's ReplaySSM takes .*{why}", logged[0])


def test_the_switch_takes_only_true_or_false(as_on_nvidia):
    assert is_on(speculating(additional_config={"recoverssm": True}))
    with pytest.raises(ValueError, match="takes true or false"):
        speculating(additional_config={"recoverssm": "off"})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"mamba_backend": "flashinfer"}, "needs --mamba-backend triton, and upstream's"),
        ({"method": "ngram", "drafts": 16}, "at most 15, not 16, and upstream's"),
        (UPSTREAMS, "not supported for architecture"),
    ],
)
def test_a_model_that_upstreams_ring_does_not_take_is_refused(as_on_nvidia, arguments, words):
    with pytest.raises(ValueError, match=words):
        speculating("qwen3_next", **arguments)


def test_a_drafters_config_does_not_turn_it_off(as_on_nvidia):
    config = speculating()
    replace(config, model_config=config.speculative_config.draft_model_config)
    assert config.cache_config.use_kda_recoverssm


def test_the_compile_key_has_the_flag(as_on_nvidia):
    configs = [speculating(), speculating(use_replayssm=False)]
    assert len({hash_factors(config.compile_factors()) for config in configs}) == 2


def test_the_page_has_no_rings(as_on_nvidia):
    def page_tokens(**arguments):
        config = speculating(**arguments)
        config.cache_config.block_size, config.cache_config.mamba_page_size_padded = 16, None
        Platform._align_hybrid_block_size(config, TritonAttentionBackend)
        return config.cache_config.block_size

    assert page_tokens() == page_tokens(use_replayssm=False) < page_tokens(**UPSTREAMS)


def test_it_takes_pipeline_ranks_unless_drafts_cross_cached_boundaries(as_on_nvidia):
    dense = {"pipeline_parallel_size": 2, "prefix_cache_retention_interval": None}
    assert is_on(speculating(speculative_config=None, **dense))
    assert is_on(speculating(method="ngram", pipeline_parallel_size=2))
    with pytest.raises(ValueError, match="pipeline_parallel_size=1"):
        speculating(method="ngram", **dense)


@pytest.mark.parametrize(
    ("part", "field", "value", "words"),
    [
        ("speculative_config", "method", "dfly", "tested with .*, not dfly"),
        ("parallel_config", "enable_dbo", True, "microbatching"),
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill-context-parallel"),
    ],
)
def test_needs_that_a_cpu_config_cannot_miss(as_on_nvidia, logged, part, field, value, words):
    config = speculating()
    setattr(getattr(config, part), field, value)
    assert not select_recoverssm(config) and re.search(words, logged[0])


def test_a_draft_model_may_have_no_recurrent_layers(as_on_nvidia, logged):
    config = speculating()
    config.speculative_config.method = "draft_model"
    config.speculative_config.draft_model_config = vllm_config("qwen3").model_config
    assert select_recoverssm(config)
    config.speculative_config.draft_model_config = config.model_config
    assert not select_recoverssm(config) and "no recurrent layers" in logged[0]


@pytest.mark.parametrize(
    ("connector", "options", "current"),
    [
        ("OffloadingConnector", {}, False),
        ("NixlConnector", {}, False),
        ("NixlConnector", {"bidirectional_kv_xfer": True}, True),
        ("LMCacheConnectorV1", {}, True),
        ("MultiConnector", {"connectors": [{"kv_connector": "NixlConnector"}]}, False),
        ("MultiConnector", {"connectors": [{"kv_connector": "SomeonesOwn"}]}, True),
    ],
)
def test_which_connectors_need_current_pages(as_on_nvidia, connector, options, current):
    config = speculating()
    config.kv_transfer_config = KVTransferConfig(
        kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=options
    )
    assert bool(why_pages_must_be_current(config)) == current


def test_an_odd_head_size_is_left_to_upstream(as_on_nvidia, logged, tmp_path):
    config = speculating(model_folder(tmp_path, "qwen3_5", linear_key_head_dim=96))
    assert has_upstreams_ring(config) and "not [96, 128]" in logged[0]


@pytest.mark.skipif(current_platform.is_cuda(), reason="needs a machine with no GPU")
def test_other_platforms_are_left_to_upstream(logged):
    assert has_upstreams_ring(speculating()) and "needs an NVIDIA GPU" in logged[0]
