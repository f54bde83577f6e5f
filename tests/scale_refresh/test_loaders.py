"""Our hooks in vLLM's loaders and in-place updates."""

import shutil
import types
from unittest import mock

import pytest
import torch
from vllm.config import LoadConfig
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from support.checkpoints import TINY_QWEN3, write_checkpoint
from support.configs import one_rank
from support.fp8_models import attention_layers, host_scales, load_model, overwrite
from vllm_overlay.scale_refresh import ScaleError, refresh_host_scales

FIRST = "model.layers.0.self_attn.attn"


def reload_in_kernel_format(model, config, **scales):
    weights = [(f"{FIRST}.{name}", torch.tensor([value])) for name, value in scales.items()]
    with one_rank(config), torch.no_grad():
        reload_weights(config, model, weights, None, is_checkpoint_format=False)


def test_a_kernel_format_reload_applies_its_scales(checkpoints):
    model, config = load_model(checkpoints["plain"])
    first, last = attention_layers(model)
    last._k_scale.fill_(0.25)  # Received raw: its parameter still says 1.
    reload_in_kernel_format(model, config, k_scale=0.5)
    assert (first._k_scale.item(), first._k_scale_float) == (0.5, 0.5)
    assert last._k_scale.item() == 0.25


def test_a_bad_scale_parameter_is_named(checkpoints):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8KVCacheMethod

    model, config = load_model(checkpoints["plain"])
    attention_layers(model)[0].quant_method = Fp8KVCacheMethod(Fp8Config())
    with pytest.raises(ScaleError, match=f"{FIRST} got k_scale .0.0."):
        reload_in_kernel_format(model, config, k_scale=0.0)


def test_a_v_scale_may_come_a_call_before_its_k_scale(checkpoints):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8KVCacheMethod

    model, config = load_model(checkpoints["plain"])
    layer = attention_layers(model)[0]
    layer.quant_method = Fp8KVCacheMethod(Fp8Config())
    with torch.device(layer._k_scale.device):
        layer.quant_method.create_weights(layer)  # As from a checkpoint with no scales.
    for name, value in (("v_scale", 0.25), ("k_scale", 0.5)):
        weights = [(f"{FIRST}.{name}", torch.tensor(value))]
        with one_rank(config), torch.no_grad():
            reload_weights(config, model, weights, None, is_checkpoint_format=False)
    assert (layer._k_scale_float, layer._v_scale_float) == (0.5, 0.25)


def test_a_sparse_update_applies_its_scales(checkpoints):
    from vllm.config import WeightTransferConfig
    from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseNCCLWeightTransferEngine
    from vllm.model_executor.model_loader import checkpoint_weight_patch as patches

    model, config = load_model(checkpoints["plain"])
    layer = attention_layers(model)[0]
    device = layer._k_scale.device
    engine = SparseNCCLWeightTransferEngine(
        WeightTransferConfig(backend="sparse_nccl"), config, device, model
    )
    patch = patches.CheckpointWeightPatch(
        name="model.layers.0.self_attn.k_proj.k_scale",
        shape=(1,),
        dtype=torch.float32,
        values=torch.tensor([0.5], device=device),
        indices=torch.tensor([0], dtype=torch.int32, device=device),
    )
    with one_rank(config):
        patches.load_checkpoint_weight_patches(model, [patch])  # What follows the broadcast.
        engine.finish_weight_update()
    assert (layer._k_scale.item(), layer._k_scale_float) == (0.5, 0.5)


def test_the_weight_cache_takes_per_head_scales(checkpoints):
    from vllm.model_executor.utils import weights_already_processed

    layer = attention_layers(load_model(checkpoints["per_head"])[0])[0]
    layer._k_scale.copy_(torch.tensor([0.5, 0.25]))
    with weights_already_processed():
        layer.quant_method.process_weights_after_loading(layer)
    assert (layer._k_scale_float, layer._k_scale_cpu.item()) == (0.5, 0.5)


def test_a_checkpoint_reload_takes_per_head_scales(checkpoints, tmp_path):
    model, config = load_model(checkpoints["per_head"])
    update = write_checkpoint(tmp_path, "qwen3", [0.5, 0.25], **TINY_QWEN3)
    with one_rank(config):
        reload_weights(config, model, None, str(update), is_checkpoint_format=True)
    assert attention_layers(model)[0]._k_scale.tolist() == [0.5, 0.25]


def test_a_dummy_load_leaves_scales_that_nothing_resets_at_one():
    from vllm.model_executor.layers.attention.attention import set_default_quant_scales
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    layer = torch.nn.Module()
    set_default_quant_scales(layer, register_buffer=True)  # As MiniMax M3 and Qwen4Exp do.
    DummyModelLoader(LoadConfig(load_format="dummy")).load_weights(layer, None)
    assert not refresh_host_scales(layer).changed


def test_a_tensorizer_load_is_refreshed(checkpoints, tmp_path, monkeypatch, device):
    from tensorizer import TensorSerializer

    source, _ = load_model(checkpoints["calibrated"])
    source.vllm_tensorized_marker = torch.nn.Parameter(torch.ones(1, device="meta"))
    serializer = TensorSerializer(str(tmp_path / "model.tensors"))
    serializer.write_module(source)
    serializer.close()
    if device.type == "cpu":
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)

    shutil.copy(checkpoints["calibrated"] / "config.json", tmp_path)
    model, _ = load_model(tmp_path, load_format="tensorizer")
    for layer, loaded in zip(attention_layers(model), attention_layers(source), strict=True):
        assert layer._k_scale_float == layer._k_scale.item()
        assert layer._k_scale_float == pytest.approx(loaded._k_scale_float, rel=2**-8)


def test_a_model_that_a_peer_shared_is_refreshed(checkpoints, monkeypatch):
    """Mooncake needs an RDMA card. Here the peer's tensors come by a copy."""
    from vllm.model_executor.model_loader import utils
    from vllm.preload import model_share

    source, _ = load_model(checkpoints["per_head"])
    tensors, kinds, aliases = model_share.collect_tensors(source)
    manifest, _ = model_share.build_manifest(tensors, kinds)
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    build, device = utils.initialize_model, next(source.parameters()).device

    def with_a_host_copy(**arguments):
        model = build(**arguments)
        vars(model.model.layers[0].self_attn.o_proj).update(
            flint_global_scale=1.0, weight_global_scale=torch.tensor(0.5, device=device)
        )
        return model

    def engine_for(config, model_config):
        received = config, model_config, "", copies, manifest, aliases, {}, config.load_config
        load = lambda prefix: utils.build_model_from_processed_weights(*received)  # noqa: E731
        return types.SimpleNamespace(load_model=load)

    monkeypatch.setattr(utils, "initialize_model", with_a_host_copy)
    monkeypatch.setattr(utils, "_load_device", lambda *_: (device, device.index))
    monkeypatch.setattr(model_share.ModelShareEngine, "from_config", engine_for)
    sharing = {"load_format": "model_share", "model_share_config": {"peers": ["127.0.0.1:9"]}}
    model, _ = load_model(checkpoints["per_head"], **sharing)
    assert host_scales(model) == host_scales(source)
    assert model.model.layers[0].self_attn.o_proj.flint_global_scale == 0.5


def test_a_plugins_loader_is_refreshed_as_far_as_its_layers_are_known(checkpoints):
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

    @register_model_loader("writes_raw")
    class Raw(DefaultModelLoader):
        def load_model(self, vllm_config, model_config, prefix=""):
            self.load_config = LoadConfig()
            known, unknown = attention_layers(
                model := super().load_model(vllm_config, model_config)
            )
            known._k_scale.fill_(0.5)
            del unknown._v_scale
            return model

    model, _ = load_model(checkpoints["plain"], load_format="writes_raw")
    assert attention_layers(model)[0]._k_scale_float == 0.5


def test_a_new_elastic_worker_is_refreshed(checkpoints, monkeypatch):
    """Two GPUs would run the transfer itself. Here a copy stands in for NCCL and its groups."""
    from vllm.distributed.elastic_ep import elastic_execute

    source, _ = load_model(checkpoints["calibrated"])
    model, config = load_model(checkpoints["plain"], load_format="dummy")
    group = mock.Mock(spec=elastic_execute.StatelessGroupCoordinator, world_size=2)
    group.tcp_store_group = types.SimpleNamespace(broadcast=lambda *_: torch.tensor([1]))
    monkeypatch.setattr(elastic_execute, "get_dp_group", lambda: group)
    monkeypatch.setattr(elastic_execute, "get_ep_group", lambda: group)
    monkeypatch.setattr(
        elastic_execute, "batch_transfer_weights", lambda model, **_: overwrite(model, source)
    )
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    worker = types.SimpleNamespace(
        vllm_config=config, get_model=lambda: model, get_draft_model=lambda: None
    )
    worker.model_runner = worker
    executor = mock.Mock(worker=worker, _can_reuse_fused_moe_kernel=lambda: False)

    elastic_execute.ElasticEPScalingExecutor.prepare_new_worker(executor)
    assert host_scales(model) == host_scales(source)
