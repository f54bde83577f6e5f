"""Receiving a model: the three calls, and the NIXL example between two processes."""

import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from harness.engine import TIMEOUT_S, child_environment
from support.configs import one_rank
from support.fp8_models import attention_layers, host_scales, load_model
from vllm_overlay.scale_refresh import ScaleError, finish_receive, prepare_receive, runtime_tensors

EXAMPLE = Path(__file__).parents[2] / "examples" / "receive_with_nixl.py"
# The CPU has no FP8 attention backend of its own.
RUN_EXAMPLE = f"""
import runpy
from support.fp8_models import attention_backend
with attention_backend("TRITON_ATTN"):
    runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


@pytest.fixture
def handshake(checkpoints, tmp_path, monkeypatch):
    """The example's source, serving the calibrated checkpoint over TCP on loopback."""
    monkeypatch.setenv("UCX_TLS", "tcp,self,cuda_copy" if torch.cuda.is_available() else "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    path, log = tmp_path / "handshake.json", tmp_path / "source.log"
    command = [sys.executable, "-P", "-c", RUN_EXAMPLE, "source", checkpoints["calibrated"], path]
    with log.open("w") as output:
        source = subprocess.Popen(command, env=child_environment(), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + TIMEOUT_S
        while not path.exists():
            assert source.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield path
    finally:
        source.kill()
        source.wait()


@pytest.mark.slow
def test_nixl_between_two_processes(checkpoints, handshake):
    pull = runpy.run_path(str(EXAMPLE))["pull"]
    expected, _ = load_model(checkpoints["calibrated"])
    model, config = load_model(checkpoints["calibrated"], build=prepare_receive)
    pull(model, handshake)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert all(layer._k_scale_float != layer._k_scale.item() for layer in attention_layers(model))

    with one_rank(config):
        assert finish_receive(model).changed
    assert host_scales(model) == host_scales(expected)

    other, _ = load_model(checkpoints["per_head"], build=prepare_receive)
    with pytest.raises(ValueError, match="k_scale is unlike ours"):
        pull(other, handshake)


def test_an_mla_model_arrives_whole_and_shared_storage_once(checkpoints):
    source, _ = load_model(checkpoints["mla"], "TRITON_MLA")
    model, config = load_model(checkpoints["mla"], "TRITON_MLA", build=prepare_receive)
    attention_layers(source)[0].kv_cache = torch.ones(8)
    sent, regions = runtime_tensors(source), runtime_tensors(model)
    assert list(sent) == list(regions)
    assert len({region.data_ptr() for region in regions.values()}) == len(regions)
    views = [name for name in model.state_dict() if name.endswith("W_UK_T")]
    assert views and not regions.keys() & views  # They lie in kv_b_proj.

    for name, region in regions.items():
        region.copy_(sent[name])
    with one_rank(config):
        finish_receive(model)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert runtime_tensors(model).keys() == regions.keys()
    assert all(t.data_ptr() == regions[n].data_ptr() for n, t in runtime_tensors(model).items())


def test_unregistered_values_travel_but_indices_do_not(checkpoints):
    model, _ = load_model(checkpoints["plain"])
    before = runtime_tensors(model).keys()
    projection = model.model.layers[0].mlp.down_proj
    projection.quant_method.alpha = torch.ones(2)
    projection.locks = torch.zeros(2, dtype=torch.int32)
    projection.folded = torch.ones(2)
    added = runtime_tensors(model).keys() - before
    assert added == {f"model.layers.0.mlp.down_proj.{n}" for n in ("quant_method.alpha", "folded")}


def test_received_scales_survive_the_hook_that_resets_them(checkpoints):
    model, config = load_model(checkpoints["plain"])
    layer = attention_layers(model)[0]
    layer.quant_config = None
    layer._k_scale.fill_(0.5)
    with one_rank(config):
        finish_receive(model)
    assert (layer._k_scale.item(), layer._k_scale_float) == (0.5, 0.5)


def test_the_layout_finalizer_runs_once_before_the_receive(checkpoints, monkeypatch):
    from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer, Qwen3Model

    def repack(module):
        module.register_buffer("packed", torch.zeros(4))

    for cls in (Qwen3Model, Qwen3DecoderLayer):
        monkeypatch.setattr(cls, "finalize_mega_moe_weights", repack, raising=False)
    model, _ = load_model(checkpoints["plain"], build=prepare_receive)
    assert [name for name in runtime_tensors(model) if "packed" in name] == ["model.packed"]


def test_deepseek_v4_derives_its_broadcast_weights_after_the_receive(checkpoints):
    """vLLM RFC 48312: graphs must find derived tensors renewed at their old addresses."""
    from vllm.models.deepseek_v4.nvidia import model as v4

    def empty(cls, **attributes):
        module = cls.__new__(cls)
        nn.Module.__init__(module)
        for name, value in attributes.items():
            setattr(module, name, value)
        return module

    host, config = load_model(checkpoints["plain"])
    derived = torch.zeros(3, 4)
    layer = empty(
        v4.DeepseekV4DecoderLayer, hc_mult=2, hidden_size=4, attn=attention_layers(host)[0]
    )
    layer.hc_attn_fn, layer.hc_attn_fn_broadcast = nn.Parameter(torch.ones(3, 8)), derived
    stack = empty(v4.DeepseekV4Model, layers=nn.ModuleList([layer]), start_layer=0, end_layer=1)
    model = empty(v4.DeepseekV4ForCausalLM, model=stack)

    with one_rank(config):
        layer.attn._k_scale.fill_(0)
        with pytest.raises(ScaleError):
            finish_receive(model)
        assert not derived.any()
        layer.attn._k_scale.fill_(1)
        finish_receive(model)
    assert derived.eq(2).all()
