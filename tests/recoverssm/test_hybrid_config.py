"""What --use-replayssm selects for models with Mamba2 layers or short convs, in real configs."""

import pytest
import torch
from vllm import ModelRegistry
from vllm.config.mamba import MambaBackendEnum
from vllm.model_executor import custom_op
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.models.nemotron_h.common.model import NemotronHForCausalLM
from vllm.platforms.interface import Platform
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from harness import model_folder
from harness.weights import seed_weights
from support.configs import one_rank, select_as_on_cuda, vllm_config
from vllm_overlay.recoverssm.config import is_on, select_recoverssm

pytestmark = pytest.mark.usefixtures("as_on_nvidia")

UPSTREAMS = {"additional_config": {"recoverssm": False}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}


def flagged(model, **arguments):
    return vllm_config(model, **{"use_replayssm": True} | arguments)


def mixer(config, kind=MambaMixer2, **options):
    with one_rank(config):
        options |= {"model_config": config.model_config, "cache_config": config.cache_config}
        options = {"num_heads": 2, "prefix": "layers.0.mixer"} | options
        return kind(32, 128, 4, 128, True, False, **options)


@pytest.mark.parametrize(
    ("model", "arguments", "backend"),
    [
        ("nemotron_h", MTP, "MAMBA2_RECOVERSSM"),
        ("nemotron_h_4b", {"kv_offloading_size": 1}, "MAMBA2_RECOVERSSM"),
        ("granite_h", NGRAM, "MAMBA2_RECOVERSSM"),
        ("falcon_h1", {}, "MAMBA2_RECOVERSSM"),
        ("lfm2", {}, "SHORT_CONV_RECOVERSSM"),
        ("granite_h", {"use_replayssm": False}, "MAMBA2_ATTN"),
        ("lfm2", {"use_replayssm": False}, "SHORT_CONV_ATTN"),
    ],
)
def test_the_flag_selects_the_models_layers(monkeypatch, model, arguments, backend):
    select_as_on_cuda(monkeypatch)
    config = flagged(model, **arguments)
    with one_rank(config), torch.device("meta"):
        modules = initialize_model(config).modules()
    layers = [each for each in modules if isinstance(each, MambaBase)]
    assert {layer.get_attn_backend().get_name() for layer in layers} == {backend}
    assert not any(layer.use_replayssm or len(layer.get_state_shape()) > 2 for layer in layers)


def test_the_page_has_no_rings():
    def page_tokens(**arguments):
        config = flagged("nemotron_h", **arguments)
        config.cache_config.block_size, config.cache_config.mamba_page_size_padded = 16, None
        Platform._align_hybrid_block_size(config, TritonAttentionBackend)
        return config.cache_config.block_size

    assert page_tokens() == page_tokens(use_replayssm=False) < page_tokens(**UPSTREAMS)


def assert_upstreams_ring(config, logged, why):
    layer = mixer(config)
    assert not is_on(config) and layer.use_replayssm and len(layer.get_state_shape()) > 2
    assert logged[0].startswith("Upstream's ReplaySSM takes") and why in logged[0]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (UPSTREAMS, '"recoverssm": false'),
        ({"dtype": "float32"}, "--dtype bfloat16 or float16"),
        ({"mamba_backend": "flashinfer"}, "--mamba-backend triton"),
        ({"mamba_backend": "flashinfer", "mamba_ssm_cache_dtype": "int8"}, "16 or 32 bits"),
        ({"hf_overrides": {"ssm_state_size": 96}}, "state size in (16, 32, 64, 128, 256), not 96"),
    ],
)
def test_upstreams_ring_takes_over_and_the_log_says_why(logged, arguments, why):
    assert_upstreams_ring(flagged("nemotron_h", **arguments), logged, why)


@pytest.mark.parametrize(
    ("field", "value", "why"),
    [
        ("enable_stochastic_rounding", True, "stochastic rounding"),
        ("prefill_backend", MambaBackendEnum.FLASHINFER, "--mamba-prefill-backend triton"),
    ],
)
def test_settings_that_a_cpu_config_cannot_have(logged, field, value, why):
    config = flagged("nemotron_h")
    setattr(config.mamba_config, field, value)
    assert not select_recoverssm(config) and why in logged[0]


class PluginsMixer(MambaMixer2):
    pass


class PluginsModel(NemotronHForCausalLM):
    pass


def test_a_plugins_layer_is_left_to_upstream(logged, monkeypatch):
    monkeypatch.setitem(custom_op.op_registry_oot, "MambaMixer2", PluginsMixer)
    assert_upstreams_ring(flagged("nemotron_h"), logged, "a plugin has replaced")


def test_a_plugins_model_is_left_to_upstream(logged, monkeypatch, tmp_path):
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("PluginsModel", PluginsModel)
    config = flagged(model_folder(tmp_path, "nemotron_h", architectures=["PluginsModel"]))
    assert_upstreams_ring(config, logged, "a plugin's PluginsModel")


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        ("granite_h", {"mamba_backend": "flashinfer"}, "--mamba-backend triton, and upstream's"),
        ("lfm2", {"hf_overrides": {"conv_L_cache": 1}}, "from 2 to 65, not 1, and upstream's"),
        ("falcon_h1", UPSTREAMS, "not supported for architecture"),
    ],
)
def test_a_model_that_upstreams_ring_does_not_take_is_refused(model, arguments, words):
    with pytest.raises(ValueError, match=words):
        flagged(model, **arguments)


def test_a_variant_of_the_layer_is_refused():
    with pytest.raises(ValueError, match="does not take PluginsMixer"):
        mixer(flagged("granite_h"), PluginsMixer)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"head_dim": 80}, "2 heads of 80, .* size of 128"),
        ({"head_dim": 4, "num_heads": 32}, "a multiple of 8, .* not 4 and 128"),
        ({"activation": "gelu"}, "only silu"),
    ],
)
def test_a_config_that_no_kernel_can_run_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        mixer(flagged("granite_h"), **options)


def test_seeded_heads_decay():
    seed_weights(layer := mixer(flagged("granite_h")))
    assert (layer.A < 0).all() and layer.A.unique().numel() == 2
