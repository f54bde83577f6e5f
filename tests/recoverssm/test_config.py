"""What --use-replayssm selects and refuses, in real configs."""

import pytest
from vllm.config import KVTransferConfig, replace
from vllm.config.utils import hash_factors
from vllm.model_executor.layers.mamba.abstract import get_mamba_num_speculative_blocks
from vllm.platforms import current_platform

from harness import model_folder
from support.configs import vllm_config
from vllm_overlay.recoverssm.config import select_recoverssm, why_pages_must_be_current
from vllm_overlay.recoverssm.hooks import gdn_layer_class, ple_backend_class


def speculating(model="qwen3_5", method="mtp", drafts=3, **arguments):
    speculation = {"method": method, "num_speculative_tokens": drafts}
    defaults = {"use_replayssm": True, "speculative_config": speculation}
    return vllm_config(model, **defaults | arguments)


@pytest.mark.parametrize("method", ["mtp", "ngram"])
@pytest.mark.parametrize("model", ["qwen3_next", "qwen3_5"])
def test_the_flag_selects_it(as_on_nvidia, model, method):
    config = speculating(model, method)
    assert gdn_layer_class(config).__name__ == "RecoverSSMGatedDeltaNet"
    assert ple_backend_class(config.cache_config).get_name() == "PLE_SHORT_CONV_RECOVERSSM"
    assert get_mamba_num_speculative_blocks(config) == 0
    assert not config.use_replayssm_trackers


@pytest.mark.parametrize("change", [{"use_replayssm": False}, {"speculative_config": None}])
def test_it_needs_both_the_flag_and_speculation(change):
    config = speculating(**change)
    assert gdn_layer_class(config).__name__ == "QwenGatedDeltaNetAttention"
    assert ple_backend_class(config.cache_config).get_name() == "PLE_SHORT_CONV_ATTN"


def test_qwen3_next_still_has_no_ring_decode():
    with pytest.raises(ValueError, match="not supported for architecture"):
        speculating("qwen3_next", speculative_config=None)


def test_a_drafters_config_does_not_turn_it_off(as_on_nvidia):
    config = speculating()
    replace(config, model_config=config.speculative_config.draft_model_config)
    assert config.cache_config.use_kda_recoverssm


def test_the_compile_key_has_the_flag(as_on_nvidia):
    configs = [speculating(), speculating(use_replayssm=False)]
    assert len({hash_factors(config.compile_factors()) for config in configs}) == 2


def test_the_page_has_no_rings(as_on_nvidia):
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5ForCausalLM as Model

    for describe in (
        Model.get_mamba_state_shape_from_config,
        Model.get_mamba_state_dtype_from_config,
    ):
        assert describe(speculating()) == describe(speculating(use_replayssm=False))
        assert len(describe(speculating(speculative_config=None))) == 5


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"method": "ngram", "drafts": 16}, "at most 15, not 16"),
        ({"dtype": "float32"}, "bfloat16 or float16"),
        ({"method": "ngram", "pipeline_parallel_size": 2}, "pipeline_parallel_size=1"),
        ({"mamba_backend": "flashinfer"}, "--mamba-backend triton"),
    ],
)
def test_refusals(as_on_nvidia, arguments, words):
    with pytest.raises(ValueError, match=words):
        speculating(**arguments)


@pytest.mark.parametrize(
    ("part", "field", "value", "words"),
    [
        ("speculative_config", "method", "dfly", "tested with .*, not dfly"),
        ("parallel_config", "enable_dbo", True, "microbatching"),
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill-context-parallel"),
    ],
)
def test_refusals_that_a_cpu_config_cannot_reach(as_on_nvidia, part, field, value, words):
    config = speculating()
    setattr(getattr(config, part), field, value)
    with pytest.raises(ValueError, match=words):
        select_recoverssm(config)


def test_a_draft_model_is_refused_only_with_recurrent_layers(as_on_nvidia):
    config = speculating()
    config.speculative_config.method = "draft_model"
    config.speculative_config.draft_model_config = vllm_config("qwen3").model_config
    assert select_recoverssm(config)
    config.speculative_config.draft_model_config = config.model_config
    with pytest.raises(ValueError, match="no recurrent layers"):
        select_recoverssm(config)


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


def test_an_odd_head_size_is_refused(as_on_nvidia, tmp_path):
    with pytest.raises(ValueError, match=r"head sizes .* not \[96, 128\]"):
        speculating(model_folder(tmp_path, "qwen3_5", linear_key_head_dim=96))


@pytest.mark.skipif(current_platform.is_cuda(), reason="needs a machine with no GPU")
def test_other_platforms_are_refused():
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        speculating()
