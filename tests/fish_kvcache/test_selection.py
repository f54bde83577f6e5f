"""Who gets FISH_KVCACHE, in which form and with which graphs, by vLLM's real config code."""

import pickle
import re
import types
from pathlib import Path

import pytest
import torch
import vllm
from vllm import ModelRegistry, envs
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata as nixl
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention import selector
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from harness import model_folder
from support.configs import vllm_config
from vllm_overlay.fish_kvcache import selection
from vllm_overlay.fish_kvcache.selection import ARCHITECTURE, SWITCH, Mode

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
FISH, FLASH = AttentionBackendEnum.FISH_KVCACHE, AttentionBackendEnum.FLASH_ATTN


@pytest.mark.parametrize(
    ("values", "mode"),
    [
        ("1 true YES On", Mode.ON),
        ("0 False no OFF disable Disabled", Mode.OFF),
        ("required REQUIRED", Mode.REQUIRED),
    ],
)
def test_the_switch(monkeypatch, values, mode):
    assert selection.mode() is Mode.ON
    for value in values.split():
        monkeypatch.setenv(SWITCH, value)
        assert selection.mode() is mode
        assert envs.compile_factors()[SWITCH] == value


@pytest.fixture
def asked_for(monkeypatch, tmp_path):
    """The backend that vLLM's selector asks the platform for, were that an H100."""
    hopper = types.SimpleNamespace(
        is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(9, 0)
    )
    monkeypatch.setattr(selection, "current_platform", hopper)
    monkeypatch.setattr(selector, "_cached_get_attn_backend", lambda backend, **_: backend)
    # As vllm-omni registers it; its slow model has Qwen3's shape.
    monkeypatch.setitem(
        ModelRegistry.models, ARCHITECTURE, ModelRegistry.models["Qwen3ForCausalLM"]
    )

    def ask(architecture=ARCHITECTURE, named=None, cache_dtype="auto", size=128, **layer):
        config = vllm_config(model_folder(tmp_path, "qwen3", architectures=[architecture]))
        config.attention_config.backend = named
        with set_current_vllm_config(config):
            return selector.get_attn_backend(size, torch.bfloat16, cache_dtype, **layer)

    return ask


def test_it_is_the_default_for_fish_speech_alone(asked_for, monkeypatch):
    triton = AttentionBackendEnum.TRITON_ATTN
    assert asked_for() is FISH
    assert asked_for("Qwen3ForCausalLM") is None
    assert asked_for("Qwen3ForCausalLM", named=FISH) is FISH
    assert asked_for(named=triton) is triton
    assert asked_for(cache_dtype="fp8_e5m2") is None
    monkeypatch.setenv(SWITCH, "off")
    assert asked_for() is None


def test_with_the_features_off_a_partial_config_is_enough(monkeypatch):
    """Upstream's tests build layers under one that has only what stock reads."""
    monkeypatch.setattr(selector, "_cached_get_attn_backend", lambda backend, **_: backend)
    real = vllm_config("qwen3")
    read = ["attention", "cache", "compilation", "kv_transfer", "parallel", "speculative"]
    parts = {f"{name}_config": getattr(real, f"{name}_config") for name in read}
    config = types.SimpleNamespace(model_config=types.SimpleNamespace(rswa_window=None), **parts)
    with set_current_vllm_config(config):
        assert selector.get_attn_backend(128, torch.bfloat16, "auto") is None


def test_required_refuses_another_backend(asked_for, monkeypatch):
    monkeypatch.setenv(SWITCH, "required")
    with pytest.raises(ValueError, match="--attention-backend is TRITON_ATTN"):
        asked_for(named=AttentionBackendEnum.TRITON_ATTN)
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        asked_for(cache_dtype="fp8_e5m2")


@pytest.mark.parametrize("value", ["2", "require"])
def test_any_other_value_is_refused(asked_for, monkeypatch, value):
    monkeypatch.setenv(SWITCH, value)
    with pytest.raises(ValueError, match=f"{SWITCH} is '{value}'"):
        asked_for()
    assert asked_for("Qwen3ForCausalLM") is None  # The switch is none of its business.


@pytest.mark.parametrize("value", ["", " ", "\n"])
def test_an_empty_switch_is_unset(asked_for, monkeypatch, value):
    monkeypatch.setenv(SWITCH, value)
    assert selection.mode() is Mode.ON
    assert (asked_for(), asked_for("Qwen3ForCausalLM")) == (FISH, None)


@pytest.mark.parametrize(
    ("layer", "ours", "stock"),
    [
        ({}, "FishKVCacheBackend", "FLASH_ATTN"),
        ({"size": 512}, "FishTritonBackend", "TRITON_ATTN"),
        ({"size": 256, "use_mm_prefix": True}, "FishImageBackend", "TRITON_FLASH_ATTN"),
        ({"size": 512, "use_mm_prefix": True}, "FishTritonBackend", "TRITON_ATTN"),
    ],
)
def test_each_form_agrees_with_a_nixl_peer_that_runs_stock(asked_for, layer, ours, stock):
    """Without FlashAttention 4, as here, only Triton runs a head size of 512."""
    backend = asked_for("Qwen3ForCausalLM", named=FISH, **layer).get_class()
    assert backend.__name__ == ours
    sides = ((FISH, backend), (None, AttentionBackendEnum[stock].get_class()))
    hashes = {
        nixl.compute_nixl_compatibility_hash(
            vllm_config("qwen3", attention_backend=named), side.get_name()
        )
        for named, side in sides
    }
    assert len(hashes) == 1


def test_a_list_of_backends_hashes_as_stocks():
    config = vllm_config("qwen3")
    ours, stock, other = (
        nixl.compute_nixl_compatibility_hash(config, names)
        for names in ("FISH_KVCACHE,FLASHINFER", "FLASHINFER,FLASH_ATTN", "FLASHINFER")
    )
    assert ours == stock != other


def test_no_model_asks_for_flash_attns_name_alone():
    sources = (path.read_text() for path in Path(vllm.__file__).parent.rglob("*.py"))
    lines = [line for text in sources if '"FLASH_ATTN"' in text for line in text.splitlines()]
    asking = [line for line in lines if '"FLASH_ATTN"' in line and "get_name()" in line]
    assert asking and all('"FISH_KVCACHE"' in line for line in asking)


def test_a_model_takes_it_for_flash_attn(monkeypatch):
    monkeypatch.setattr(fa_utils, "is_fa_version_supported", lambda version: True)
    for named, version in ((FLASH, 4), (FISH, 4), (AttentionBackendEnum.TRITON_ATTN, None)):
        attention = vllm_config("gemma4", attention_backend=named).attention_config
        assert (attention.backend, attention.flash_attn_version) == (named, version)
    kinds = {"full_attention": FISH, "sliding_window": FLASH}
    config = vllm_config("gemma4", attention_config={"backend_per_kind": kinds})
    assert config.attention_config.backend_per_kind == kinds


@pytest.fixture
def graphs_of(monkeypatch):
    """The compilation config that a worker on a GPU gets."""
    monkeypatch.setattr(current_platform, "support_static_graph_mode", lambda: True)
    monkeypatch.setattr(current_platform, "check_and_update_config", lambda config: None)

    def configure(named=FISH, **compilation):
        sizes = {"max_model_len": 2048, "max_num_batched_tokens": 8192}
        config = vllm_config(
            "qwen3", attention_backend=named, compilation_config=compilation, **sizes
        )
        assert str(config)
        return pickle.loads(pickle.dumps(config.compilation_config))

    return configure


def test_graphs_cover_mixed_steps_unless_the_user_sets_sizes(graphs_of, monkeypatch):
    assert graphs_of().max_prefill_cudagraph_capture_tokens == 4096
    assert graphs_of(max_prefill_cudagraph_capture_tokens=64).max_cudagraph_capture_size == 64
    assert graphs_of(cudagraph_mode="PIECEWISE").cudagraph_mode == CUDAGraphMode.PIECEWISE
    stock = graphs_of(FLASH)
    monkeypatch.setenv(SWITCH, "off")
    assert graphs_of().cudagraph_capture_sizes == stock.cudagraph_capture_sizes == [1, 2, 4, 8, 16]


def test_whatever_takes_flash_attentions_pages_by_name_takes_ours():
    """Such as the kernel with which Beam's drafter writes its context."""
    files = Path(vllm.__file__).parent.glob("model*/**/*.py")
    tests = [
        t
        for f in files
        for t in re.findall(r'get_name\(\) in \([^)]*"FLASH_ATTN".*', f.read_text())
    ]
    assert len(tests) >= 3 and all("FISH_KVCACHE" in test for test in tests)
