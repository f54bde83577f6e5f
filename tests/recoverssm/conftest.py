import types

import pytest
import torch


@pytest.fixture
def as_on_nvidia(monkeypatch):
    """Lets our platform check pass on the CPU. vLLM's own view of the platform does not change."""
    platform = types.SimpleNamespace(is_cuda=lambda: True)
    monkeypatch.setattr("vllm_overlay.recoverssm.config.current_platform", platform)


@pytest.fixture
def logged(monkeypatch):
    """Without vLLM's memory of what it has logged once."""
    from vllm_overlay.recoverssm.config import logger

    lines = []
    monkeypatch.setattr(logger, "info_once", lambda text, *args: lines.append(text % args))
    return lines


@pytest.fixture
def make_model(as_on_nvidia, tmp_path):
    from support.recurrent_layers import BLOCK_SIZE, Model, config_for

    def make(prefix_caching=True, block_size=BLOCK_SIZE, **options):
        torch.manual_seed(0)
        return Model(config_for(tmp_path, prefix_caching, **options), block_size)

    with torch.no_grad():
        yield make
