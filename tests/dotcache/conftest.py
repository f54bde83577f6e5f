import logging

import pytest
import torch

from harness import model_folder
from support.configs import select_as_on_cuda, vllm_config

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
    select_as_on_cuda(monkeypatch)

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
