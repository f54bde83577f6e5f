import logging
import types

import pytest
import torch

from support.configs import model_folder, vllm_config

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Selection as on an NVIDIA GPU, whose platform takes the backend that it is asked for."""
    from vllm.platforms import current_platform
    from vllm.v1.attention import selector
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    cuda = types.SimpleNamespace(is_cuda=lambda: True)
    monkeypatch.setattr("vllm_overlay.dotcache.config.current_platform", cuda)
    monkeypatch.setattr(current_platform, "opaque_attention_op", lambda: False)
    monkeypatch.setattr("vllm_overlay.common.metrics._sources", [])
    flash = AttentionBackendEnum.FLASH_ATTN
    monkeypatch.setattr(
        selector, "_cached_get_attn_backend", lambda backend, **_: (backend or flash).get_class()
    )

    def make(options=None, dtype="dotcache_k4v4", **arguments):
        extra = {} if options is None else {"additional_config": {"dotcache": options}}
        extra["compilation_config"] = {"custom_ops": ["none"]}  # The CUDA wheel has none for CPUs.
        folder = model_folder(tmp_path, "qwen3", **SMALL)
        return vllm_config(folder, kv_cache_dtype=dtype, block_size=64, **extra | arguments)

    return make


@pytest.fixture
def logged(caplog):
    """vLLM's log, with what it says only once said afresh."""
    from vllm import logger

    logger._print_warning_once.cache_clear()
    logger._print_info_once.cache_clear()
    logging.getLogger("vllm").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("vllm").removeHandler(caplog.handler)
