"""`refresh_host_scales` on vLLM's real layers."""

import itertools
import math
import pkgutil
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import vllm
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support.fp8_models import attention_layers, host_scales, load_model, overwrite
from vllm_overlay.scale_refresh import ScaleChange, ScaleError, finish_receive, refresh_host_scales
from vllm_overlay.scale_refresh.draft import follow_target_scales
from vllm_overlay.scale_refresh.snapshot import PLAIN_MODELS, Snapshot

LAST = "model.layers.1.self_attn.attn"
snapshot = partial(Snapshot.take, fused_output_quant=False)


@pytest.fixture
def model(checkpoints):
    return load_model(checkpoints["plain"])[0]


def bare(cls, buffers=None, **attributes):
    """A layer of a real class whose constructor needs a GPU and a whole model around it."""
    layer = cls.__new__(cls)
    nn.Module.__init__(layer)
    vars(layer).update(attributes)
    for name, value in (buffers or {}).items():
        layer.register_buffer(name, torch.tensor(value))
    return nn.ModuleDict({"layer": layer}), layer


def test_an_overwritten_model_ends_like_a_loaded_one(model, checkpoints):
    source, _ = load_model(checkpoints["calibrated"])
    overwrite(model, source)
    assert host_scales(model) != host_scales(source)

    report = refresh_host_scales(model)
    assert host_scales(model) == host_scales(source)
    assert ScaleChange(LAST, "_k_scale_float", 1.0, pytest.approx(0.075)) in report.changes
    assert (len(report.changes), report.changed) == (4, True)
    assert not refresh_host_scales(model).changed


def test_per_head_scales_give_their_maximum(checkpoints):
    model, _ = load_model(checkpoints["per_head"])
    assert not refresh_host_scales(model).changed
    attention_layers(model)[0]._k_scale.copy_(torch.tensor([0.5, 0.25]))
    refresh_host_scales(model)
    assert host_scales(model)[0][1::2] == [0.5, 0.5]


def test_a_host_tensor_on_the_meta_device_is_replaced(model):
    layer = attention_layers(model)[0]
    layer._k_scale_cpu = torch.empty((), device="meta")
    layer._k_scale.fill_(0.5)
    refresh_host_scales(model)
    assert layer._k_scale_cpu.item() == 0.5


@pytest.mark.parametrize(
    ("checkpoint", "backend", "names"),
    [
        ("plain", "FLASHINFER", ["bmm1_scale", "bmm2_scale", "o_sf_scale"]),
        ("mla", "FLASHINFER_MLA", ["bmm1_scale", "bmm2_scale"]),
    ],
)
def test_lazy_caches_are_reset_together(checkpoints, checkpoint, backend, names, monkeypatch):
    """ModelExpress pull request 783: a refit left these from the first forward."""
    for needs_gpu in ("get_device_sm_count", "_get_multi_ctas_kv_counter_buffer"):
        monkeypatch.setattr(f"vllm.v1.attention.backends.flashinfer.{needs_gpu}", lambda *_: 132)
    model, _ = load_model(checkpoints[checkpoint], backend)
    layer = attention_layers(model)[0]
    fresh = dict(vars(layer.impl))
    assert [fresh[name] for name in names] == [None] * len(names)
    vars(layer.impl).update(dict.fromkeys(names, 0.125))
    layer._o_scale_float = 0.5

    refresh_host_scales(model)
    assert vars(layer.impl) == fresh
    assert layer._o_scale_float is None


def test_softmax_scale_is_a_cache_in_tokenspeed_alone(model):
    from vllm.v1.attention.backends.mla.tokenspeed_mla import TokenspeedMLAImpl

    layer, other = attention_layers(model)
    layer.impl = object.__new__(TokenspeedMLAImpl)  # Its constructor compiles for half a minute.
    layer.impl.softmax_scale = layer.impl.output_scale = other.impl.softmax_scale = 0.125
    refresh_host_scales(model)
    assert (layer.impl.softmax_scale, layer.impl.output_scale) == (None, None)
    assert other.impl.softmax_scale == 0.125


def test_an_unquantized_cache_keeps_its_floats(checkpoints):
    model, _ = load_model(checkpoints["plain"], kv_cache_dtype="bfloat16")
    attention_layers(model)[0]._k_scale.fill_(-3)
    assert not refresh_host_scales(model).changed


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
def test_a_bad_scale_changes_nothing(checkpoints, value):
    model, _ = load_model(checkpoints["per_head"])
    first, last = attention_layers(model)
    before = host_scales(model)
    first._k_scale.fill_(0.5)
    first.impl.bmm1_scale = 0.125
    last._v_scale[0] = value  # The other head's is the larger one, and good.

    with pytest.raises(ScaleError, match=re.escape(f"{LAST}._v_scale holds")):
        refresh_host_scales(model)
    assert (host_scales(model), first.impl.bmm1_scale) == (before, 0.125)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"_v_scale": None}, "lacks the tensor _v_scale"),
        ({"_q_scale_float": None}, "lacks the float _q_scale_float"),
        ({"_k_scale_cpu": 1.0}, "lacks the floating-point tensor _k_scale_cpu"),
        ({"_k_scale": torch.ones(1, dtype=torch.int32)}, "no floating-point values in _k_scale"),
        ({"_k_scale": torch.ones(0)}, "no floating-point values in _k_scale"),
        ({"_k_scale": torch.ones(1, device="meta")}, "no floating-point values in _k_scale"),
    ],
)
def test_an_incomplete_contract_changes_nothing(model, change, cause):
    first, last = attention_layers(model)
    first._k_scale.fill_(0.5)
    for name, value in change.items():
        setattr(last, name, value)
    with pytest.raises(ScaleError, match=f"{LAST} .*{cause}"):
        refresh_host_scales(model)
    assert first._k_scale_float == 1


def test_an_unknown_contract_is_refused(model):
    for name in "qkv":
        delattr(model.get_submodule(LAST), f"_{name}_scale_float")
    with pytest.raises(ScaleError, match=f"{LAST} .*none of the known host scales"):
        refresh_host_scales(model)


def test_all_scales_leave_the_device_as_one_tensor(model, monkeypatch):
    reads = []

    class Items(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._local_scalar_dense.default:
                reads.append(1)
            return operator(*args, **(kwargs or {}))

    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: reads.append(t.numel()) or tolist(t))
    with Items():
        refresh_host_scales(model)
    assert reads == [6]


def test_deepseek_v4_bmm_scales():
    from vllm.models.deepseek_v4.nvidia.flashinfer_sparse import DeepseekV4FlashInferMLAAttention

    model, layer = bare(
        DeepseekV4FlashInferMLAAttention,
        {"_flashinfer_fp8_q_scale": [0.5], "_flashinfer_fp8_kv_scale": [0.25]},
        kv_cache_dtype="fp8",
        scale=0.125,
        _flashinfer_fp8_bmm1_scale=0.125,
        _flashinfer_fp8_bmm2_scale=1.0,
    )
    refresh_host_scales(model)
    assert (layer._flashinfer_fp8_bmm1_scale, layer._flashinfer_fp8_bmm2_scale) == (1 / 64, 0.25)
    layer._draft_ctx_plain = True  # V4.1's drafter notes that the scale is 1.
    refresh_host_scales(model)
    assert layer._draft_ctx_plain is None


def test_a_packed_mla_cache_is_fine():
    from vllm.models.deepseek_v4.nvidia.flashinfer_sparse import DeepseekV4FlashInferMLAAttention

    model, layer = bare(DeepseekV4FlashInferMLAAttention, kv_cache_dtype="fp8_ds_mla")
    assert not refresh_host_scales(model).changed
    layer.kv_cache_dtype = "fp8"
    with pytest.raises(ScaleError, match="none of the known"):
        refresh_host_scales(model)


def test_a_stage_of_state_space_layers_is_fine():
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    assert not refresh_host_scales(bare(MambaMixer2, kv_cache_dtype="fp8")[0]).changed


def test_inkling_has_device_scales_only():
    from vllm.models.inkling.nvidia.attention import InklingAttention

    model, layer = bare(InklingAttention, {"k_scale": 1.0, "v_scale": 1.0}, kv_cache_dtype="fp8")
    before = snapshot(model)
    layer.k_scale.fill_(0.5)
    assert not refresh_host_scales(model).changed
    assert snapshot(model) != before


@pytest.mark.parametrize(
    ("impl", "version", "captures"),
    [
        ("triton_attn.TritonAttentionImpl", None, [False, False]),
        ("flash_attn.FlashAttentionImpl", 3, [False, False]),
        ("flash_attn.FlashAttentionImpl", 4, [True, False]),
        ("flashinfer.FlashInferImpl", None, [True, True]),
    ],
)
def test_graphs_hold_only_the_scales_that_a_backend_reads_on_the_host(
    model, impl, version, captures
):
    layer, snapshots = attention_layers(model)[-1], []
    kind = pkgutil.resolve_name(f"vllm.v1.attention.backends.{impl}")
    layer.impl = kind.__new__(kind)
    layer.impl.vllm_flash_attn_version = version
    for scale in (1, 0.5, 0.25):
        layer._k_scale.fill_(scale)
        refresh_host_scales(model)
        snapshots.append(snapshot(model))
    assert [a.in_graphs != b.in_graphs for a, b in itertools.pairwise(snapshots)] == captures
    assert snapshots[1].of_pages != snapshots[2].of_pages


def test_a_new_tensor_in_a_scales_place_needs_new_graphs(model):
    layer, before = attention_layers(model)[-1], snapshot(model)
    old, layer._k_scale = layer._k_scale, layer._k_scale.clone()
    after = snapshot(model)
    assert after.in_graphs != before.in_graphs and after.on_device == before.on_device
    assert old.data_ptr() in before.in_graphs.values()


def test_no_plain_model_reads_a_host_scale_itself():
    root = Path(vllm.__file__).parents[1]
    files = [f for name in PLAIN_MODELS for f in root.glob(f"{name.replace('.', '/')}**/*.py")]
    assert len(files) > 100
    assert [f for f in files if re.search(r"_[qkv]_scale_(float|cpu)", f.read_text())] == []


def test_flint_global_scale():
    from vllm.model_executor.layers.linear import RowParallelLinear

    model, layer = bare(RowParallelLinear, {"weight_global_scale": 0.25}, flint_global_scale=1.0)
    refresh_host_scales(model)
    assert layer.flint_global_scale == 0.25


def test_a_flint_whose_logit_scale_never_came_is_refused():
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.models.flint.model import FlintForCausalLM

    _, flint = bare(FlintForCausalLM, {}, gguf_path="flint.gguf")
    _, flint.logits_processor = bare(LogitsProcessor, {}, scale=1.0)
    with pytest.raises(ScaleError, match="Load this model from its file"):
        finish_receive(flint)
    list(flint._apply_dequantized_scales([("lm_head.weight_scale_2", torch.tensor(0.5))]))
    assert not finish_receive(flint).changed


def test_step5_activation_scale():
    from vllm.models.step5.nvidia.mega_moe import Step5MegaMoEExperts

    model, layer = bare(Step5MegaMoEExperts, {"w2_input_scale": [0.5] * 2}, l2_activation_scale=1.0)
    refresh_host_scales(model)
    assert layer.l2_activation_scale == 0.5


@pytest.mark.parametrize(("scales", "expected"), [([0.5, 0.0, 0.25], 0.5), ([0.0, 0.0], 1.0)])
def test_deep_gemm_activation_scale(scales, expected):
    """A checkpoint need not hold every expert's, or any."""
    from vllm.model_executor.layers.fused_moe.deep_gemm_mega_moe import DeepGemmMegaMoEExperts

    model, layer = bare(DeepGemmMegaMoEExperts, {"w2_input_scale": scales}, l2_activation_scale=2.0)
    before = snapshot(model)
    refresh_host_scales(model)
    assert layer.l2_activation_scale == expected
    assert snapshot(model).in_graphs != before.in_graphs
    # Its other formats have no such parameter.
    assert not refresh_host_scales(bare(DeepGemmMegaMoEExperts, l2_activation_scale=1.0)[0]).changed


def test_the_next_input_scale_is_in_the_graphs_only_when_fused(model):
    projection = model.model.layers[0].self_attn.o_proj
    projection.input_scale = nn.Parameter(torch.ones(1), requires_grad=False)
    plain, fused = snapshot(model), Snapshot.take(model, fused_output_quant=True)
    projection.input_scale.fill_(0.5)
    assert snapshot(model) == plain
    assert Snapshot.take(model, fused_output_quant=True).in_graphs != fused.in_graphs


def test_a_draft_that_shares_the_cache_follows_in_place(checkpoints):
    from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import _copy_target_kv_scales

    target, _ = load_model(checkpoints["per_head"])
    draft, _ = load_model(checkpoints["plain"])
    owner, (sharing, separate) = target.get_submodule(LAST), attention_layers(draft)
    assert not follow_target_scales(draft, target)
    sharing.kv_sharing_target_layer_name = LAST
    _copy_target_kv_scales(sharing, owner)
    address = sharing._k_scale.data_ptr()

    owner._k_scale.copy_(torch.tensor([0.25, 0.5]))
    assert follow_target_scales(draft, target)
    refresh_host_scales(draft)
    assert (sharing._k_scale.tolist(), sharing._k_scale.data_ptr()) == ([0.25, 0.5], address)
    assert (sharing._k_scale_float, separate._k_scale_float) == (0.5, 1)
