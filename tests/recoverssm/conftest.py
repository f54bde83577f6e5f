import types

import pytest


@pytest.fixture
def as_on_nvidia(monkeypatch):
    """Lets our platform check pass on the CPU. vLLM's own view of the platform does not change."""
    platform = types.SimpleNamespace(is_cuda=lambda: True)
    monkeypatch.setattr("vllm_overlay.recoverssm.config.current_platform", platform)
