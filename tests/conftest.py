"""With a GPU the kernels run on it; without one, the same tests run in Triton's interpreter."""

import os
import sys

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
if not HAS_GPU:
    # Triton and vLLM read these on import. Without the empty device list vLLM hides Triton.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_TARGET_DEVICE="cpu")
    # With these, vLLM's CPU platform would change a config, and results would follow the processor.
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False

    from support import interpreter

    interpreter.mend()


def pytest_collection_modifyitems(config, items):
    from vllm_overlay.common.gpu import runs_on_hopper

    for item in items:
        if item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="runs only with -m slow"))
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("hopper") and not runs_on_hopper():
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(scope="module", autouse=True)
def models_inspected_in_process():
    """To leave CUDA alone, vLLM would spend ten seconds in a subprocess for each architecture."""
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU and "vllm" in sys.modules:
            patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f())
        yield


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")
