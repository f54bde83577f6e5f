"""The real ModelExpress package on our wheel. No ModelExpress server is configured or contacted."""

import pytest
import torch
from modelexpress import register_modelexpress
from modelexpress.accelerators import CudaAcceleratorBackend
from modelexpress.engines.vllm import adapter
from modelexpress.engines.vllm.host_quantization import refresh_host_quantization_state
from modelexpress.load_strategy import LoadResult
from vllm.model_executor.model_loader.utils import initialize_model

from support.configs import one_rank
from support.fp8_models import attention_layers, host_scales, load_model
from vllm_overlay.scale_refresh import refresh_host_scales


class AnyDevice(CudaAcceleratorBackend):
    """ModelExpress knows only GPUs."""

    def is_accel_tensor(self, tensor):
        return True

    def supports_gds(self):
        return False


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch, device):
    for name in ("MODEL_EXPRESS_URL", "MX_SERVER_ADDRESS", "MX_METADATA_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    if device.type == "cpu":
        monkeypatch.setattr(adapter, "accelerator_backend_for", lambda _: AnyDevice())
        monkeypatch.setattr(adapter, "_get_vllm_device_id", lambda _: 0)


def test_it_loads_through_our_wheel(checkpoints):
    model, config = load_model(checkpoints["calibrated"], load_format="modelexpress")
    expected = host_scales(load_model(checkpoints["calibrated"])[0])
    assert host_scales(model) == expected
    refresh_host_quantization_state(model, config, AnyDevice())
    assert host_scales(model) == expected


@pytest.mark.parametrize("name", ["modelexpress", "mx"])
def test_our_refresh_follows_its_load(checkpoints, monkeypatch, name):
    register_modelexpress()
    load = adapter.VllmAdapter.after_native_load

    def leave_a_copy_stale(self, result):
        projection = result.model.model.layers[0].self_attn.o_proj
        projection.flint_global_scale = 1.0
        projection.weight_global_scale = torch.tensor(0.5)
        return load(self, result)

    monkeypatch.setattr(adapter.VllmAdapter, "after_native_load", leave_a_copy_stale)
    model, _ = load_model(checkpoints["calibrated"], load_format=name)
    assert model.model.layers[0].self_attn.o_proj.flint_global_scale == 0.5


@pytest.mark.parametrize("name", ["calibrated", "per_head"])
def test_both_refreshes_agree_after_its_receive(checkpoints, name, device):
    """ModelExpress pull request 711: real scales on the device, dummy ones on the host."""
    source, _ = load_model(checkpoints[name])

    def receive(vllm_config):
        steps = adapter.VllmAdapter(vllm_config, vllm_config.model_config)
        with device:
            model = initialize_model(vllm_config)
        result = steps.before_rdma_receive(steps.prepare_rdma_target(LoadResult(model, model)))
        sent = steps.discover_tensors(LoadResult(source, source))
        for key, tensor in steps.discover_tensors(result).items():
            tensor.data.copy_(sent[key])
        return steps, result

    (steps, theirs), config = load_model(checkpoints[name], build=receive)
    (_, ours), _ = load_model(checkpoints[name], build=receive)
    assert attention_layers(ours.model)[0]._k_scale_float != host_scales(source)[0][1]

    with one_rank(config):
        steps.after_rdma_receive(theirs)
    refresh_host_scales(ours.model)
    assert host_scales(ours.model) == host_scales(theirs.model) == host_scales(source)
    assert not refresh_host_scales(theirs.model).changed
