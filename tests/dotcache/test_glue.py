"""Selection, page sizes, calibration files and the report, with vLLM's real configs and layers."""

import json
import types

import pytest
import safetensors.torch
import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer
from vllm.platforms import current_platform
from vllm.platforms.interface import Platform
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from support.configs import batch_of, model_folder, one_rank, vllm_config
from vllm_overlay.common.split_kv.reference import attend
from vllm_overlay.dotcache.calibration import measuring as calibration
from vllm_overlay.dotcache.calibration.file import FORMAT, Calibration
from vllm_overlay.dotcache.hooks import fix_statistics, handshake_factors
from vllm_overlay.dotcache.layers import find_layers
from vllm_overlay.dotcache.ops.basis import Statistics
from vllm_overlay.dotcache.prefill import Prefill
from vllm_overlay.dotcache.shadow.report import shadow_report

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CPU = torch.device("cpu")


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Selection as on an NVIDIA GPU, whose platform takes the backend that it is asked for."""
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
        folder = model_folder(tmp_path, "qwen3", **SMALL)
        return vllm_config(folder, kv_cache_dtype=dtype, block_size=64, **extra | arguments)

    return make


def attention_in(config, index=0, head_size=128, **options):
    with one_rank(config):
        prefix = f"layers.{index}.attn"
        return Attention(
            4, head_size, 0.1, 2, cache_config=config.cache_config, prefix=prefix, **options
        )


def spec_of(config, layer):
    return layer.attn_backend.customize_spec(layer.get_kv_cache_config(config).spec)


@pytest.mark.parametrize(
    ("dtype", "options", "backend", "size"),
    [
        ("dotcache_k4v4", None, "DOTCACHE", 136),
        ("dotcache_k8v4", {}, "DOTCACHE", 200),
        ("dotcache_k4v4", {"shadow": True}, "DOTCACHE_SHADOW", 136 + 512),
        ("auto", None, "FLASH_ATTN", 512),
    ],
)
def test_the_cache_type_picks_the_backend_and_the_page(configure, dtype, options, backend, size):
    config = configure(options, dtype)
    layer = attention_in(config)
    assert layer.attn_backend.get_name() == backend
    assert spec_of(config, layer).page_size_bytes == 64 * 2 * size


def test_an_exact_first_layer_does_not_set_the_page_size(configure):
    config = configure(kv_cache_dtype_skip_layers=["0"])
    names = [attention_in(config, index).attn_backend.get_name() for index in (0, 1)]
    assert names == ["FLASH_ATTN", "DOTCACHE"]
    with one_rank(config):
        Platform.update_block_size_for_backend(config)
    assert config.cache_config.skip_page_size_padded == 64 * 2 * 136


@pytest.mark.parametrize(
    ("arguments", "layer", "words"),
    [
        ({}, {"head_size": 96}, "head size 96"),
        ({}, {"per_layer_sliding_window": 64}, "sliding window.*skip-layers"),
        ({}, {"logits_soft_cap": 30.0}, "soft cap"),
        ({}, {"alibi_slopes": [0.5] * 4}, "ALiBi"),
        ({}, {"sinks": torch.zeros(4)}, "sinks"),
        ({}, {"attn_type": "encoder_only"}, "non-causal"),
        ({"attention_backend": "TRITON_ATTN"}, {}, "no --attention-backend"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 8}}, {}, "at most 7"),
        (
            {"kv_transfer_config": None, "options": {"calibration": "/no/such"}},
            {},
            "/no/such, to exist",
        ),
        ({"options": {"shadow": "yes"}}, {}, "true or false"),
        ({"options": {"shadows": True}}, {}, "true or false"),
        ({"options": {"shadow": True}, "dtype": "auto"}, {}, "need --kv-cache-dtype"),
        ({"options": {"shadow": True}, "kv_cache_dtype_skip_layers": ["3"]}, {}, "in shadow mode"),
    ],
)
def test_refusals(configure, arguments, layer, words):
    with pytest.raises(ValueError, match=words):
        attention_in(configure(**arguments), **layer)


def test_a_verify_step_through_the_real_layer(configure):
    config = configure(
        dtype="dotcache_k8v4", speculative_config={"method": "ngram", "num_speculative_tokens": 3}
    )
    layer = attention_in(config)
    layer.kv_cache = torch.zeros(3, 2, 64, 200, dtype=torch.uint8)
    builder = layer.attn_backend.get_builder_cls()(
        spec_of(config, layer), [layer.layer_name], config, CPU
    )
    query, (keys, values) = torch.randn(8, 4, 128).bfloat16(), torch.randn(2, 8, 2, 128).bfloat16()
    for start in (0, 4):
        step, table = slice(start, start + 4), torch.tensor([[2]], dtype=torch.int32)
        metadata = builder.build(
            0, batch_of([4], [start + 4], table, slot_mapping=128 + torch.arange(8)[step])
        )
        with set_forward_context({layer.layer_name: metadata}, config):
            out = layer(query[step].flatten(1), keys[step], values[step]).view(4, 4, 128)
    wanted = attend(query[4:].float(), keys.float(), values.float(), 0.1)
    assert (out - wanted).norm() < 0.12 * wanted.norm()


def test_a_prefill_covers_the_wide_rows_and_their_context():
    table = torch.zeros(5, 1, dtype=torch.int32)
    prefill = Prefill.of(
        batch_of([1, 30, 2, 40, 1], [900, 9030, 900, 140, 900], table), decode_width=2
    )
    assert (prefill.queries.tokens, prefill.queries.offsets.tolist()) == (
        slice(1, 73),
        [0, 30, 32, 72],
    )
    passes = [
        (p.queries.tokens, p.starts.tolist(), p.keys.offsets.tolist()) for p in prefill.passes
    ]
    assert passes == [
        (slice(0, 30), [0], [0, 8192]),
        (slice(0, 72), [8192, 0, 0], [0, 808, 808, 908]),
    ]


def worker_of(config):
    with one_rank(config):
        block = Qwen3DecoderLayer(
            config.model_config.hf_config, config.cache_config, prefix="layers.0"
        )
    model = torch.nn.ModuleList([block])
    return types.SimpleNamespace(
        vllm_config=config, device=CPU, get_model=lambda: model, get_draft_model=lambda: None
    )


@pytest.fixture
def file(configure, tmp_path):
    """As two ranks would measure it."""
    worker, path = worker_of(configure()), tmp_path / "calibration.safetensors"
    (layer,) = find_layers(worker.get_model())
    halves = [Statistics(torch.randn(1, 128), torch.rand(1, 128) + 0.5, True) for _ in range(2)]
    ranks = [{layer.name: (half, layer.signature())} for half in halves]
    calibration.join_ranks(worker.vllm_config, ranks).save(path)
    return path


def test_a_file_gives_each_rank_its_heads_once(configure, file, monkeypatch):
    whole = worker_of(configure({"calibration": str(file)}))
    fix_statistics(whole)
    (layer,) = find_layers(whole.get_model())
    basis = layer.impl.basis(CPU)
    assert torch.equal(basis.key_gain, Calibration.load(file).layers[layer.name].key_gain)
    assert basis.key_means.any() and layer.rope().cos.shape == (256, 64)

    monkeypatch.setattr(get_tp_group(), "world_size", 2)
    monkeypatch.setattr(get_tp_group(), "rank_in_group", 1)
    shard = worker_of(configure({"calibration": str(file)}))
    fix_statistics(shard)
    file.unlink()
    fix_statistics(shard)  # A later warm-up reads nothing and changes nothing.
    assert torch.equal(
        find_layers(shard.get_model())[0].impl.basis(CPU).key_means, basis.key_means[:, 1:]
    )


def test_another_models_file_is_refused(configure, file):
    worker = worker_of(configure({"calibration": str(file)}))
    worker.get_model()[0].input_layernorm.weight.data[3] = 1.5
    with pytest.raises(ValueError, match=r"another model: the weights beside layers\.0"):
        fix_statistics(worker)
    worker.vllm_config.model_config.hf_text_config.vocab_size = 99
    with pytest.raises(ValueError, match="its vocab_size is 4096, not 99"):
        fix_statistics(worker)


def test_a_damaged_or_later_file_is_refused(file):
    safetensors.torch.save_file({}, file, {FORMAT: json.dumps({"version": 2})})
    with pytest.raises(ValueError, match="format version 2, not 1"):
        Calibration.load(file)
    file.write_bytes(b"not a calibration")
    with pytest.raises(ValueError, match="not a usable DotCache calibration"):
        Calibration.load(file)


def test_engines_that_exchange_blocks_share_their_statistics(configure, file):
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
        compute_nixl_compatibility_hash,
    )

    config = configure()
    config.kv_transfer_config = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    with pytest.raises(ValueError, match="the same for all engines"):
        attention_in(config)
    config = configure({"calibration": str(file)})
    before = compute_nixl_compatibility_hash(config, "DOTCACHE")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert compute_nixl_compatibility_hash(config, "DOTCACHE") != before
    assert handshake_factors(configure(dtype="auto")) == {}


def test_the_report_ends_with_a_flag_to_paste():
    errors = {0: 0.5, 2: 0.1, 3: 0.12, 4: 0.09, 10: 0.3}
    line = 'vllm:dotcache_shadow_rms_relative_error{{layer="model.layers.{}.attn"}} {}\n'
    report = shadow_report("".join(line.format(*item) for item in errors.items()))
    assert report.splitlines()[-1] == "--kv-cache-dtype-skip-layers 0 10"
    assert shadow_report(line.format(0, 0.1)).endswith("keep none exact.")
    with pytest.raises(ValueError, match="no shadow measurements"):
        shadow_report("vllm:num_requests_running 0\n")
