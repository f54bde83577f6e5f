import pytest

from support.checkpoints import TINY_QWEN3, write_checkpoint


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    scales = {"plain": 1, "calibrated": 0.05, "per_head": [0.02, 0.04], "retrained": [0.2, 0.1]}
    return {
        name: write_checkpoint(folder / name, "qwen3", scale, seed=seed, **TINY_QWEN3)
        for seed, (name, scale) in enumerate(scales.items())
    } | {"mla": write_checkpoint(folder / "mla", "mla", 1, hidden_size=128, intermediate_size=128)}


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Without these, vLLM and ModelExpress look for the machine's outward address."""
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("MX_WORKER_HOST", "127.0.0.1")
