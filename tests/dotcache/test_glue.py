"""Selection, page sizes, refusals and the report, with vLLM's real configs and layers."""

import hashlib
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, replace
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.platforms.interface import Platform
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends import flash_attn
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from harness import MODELS, model_folder
from support.cache_sizes import cache_of, tokens_held, tokens_that_fit
from support.configs import batch_of, one_rank, vllm_config
from support.drafters import drafter
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.reference import attend
from vllm_overlay.dotcache.calibration.file import Calibration
from vllm_overlay.dotcache.config import page_format
from vllm_overlay.dotcache.ops.basis import Statistics
from vllm_overlay.dotcache.ops.extend import make_schedule
from vllm_overlay.dotcache.prefill import Prefill
from vllm_overlay.dotcache.shadow.report import shadow_report

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
CPU = torch.device("cpu")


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
        ({}, {"head_size": 80}, "head size 80"),
        ({}, {"per_layer_sliding_window": 64, "head_size": 512}, "window at head size 512"),
        ({"options": {"tail": 129}}, {}, "0 to 128"),
        ({"options": {"tail": True}}, {}, ".tail. .tokens."),
        ({}, {"alibi_slopes": [0.5] * 4}, "ALiBi. Use another"),
        ({}, {"attn_type": "encoder_only"}, "non-causal"),
        ({"attention_backend": "TRITON_ATTN"}, {}, "no --attention-backend"),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 16}},
            {},
            "at most 15",
        ),
        (
            {"kv_transfer_config": None, "options": {"calibration": "/no/such"}},
            {},
            "/no/such, to exist",
        ),
        ({"additional_config": {"DotCache": {"shadow": True}}}, {}, "'DotCache'.*under .dotcache"),
        ({"additional_config": {"dot_cache": {"shadow": True}}}, {}, "'dot_cache'"),
        ({"additional_config": {"dotcache.shadow": True}}, {}, "'dotcache.shadow'"),
        ({"additional_config": {"shadow": True}}, {}, "'shadow'"),
        ({"additional_config": {"calibration": "x", "dotcache": {}}}, {}, "'calibration'"),
        ({"options": {"shadow": "yes"}}, {}, "true or false"),
        ({"options": {"shadows": True}}, {}, "true or false"),
        ({"options": {"shadow": True}, "dtype": "auto"}, {}, "need --kv-cache-dtype"),
    ],
)
def test_refusals(configure, arguments, layer, words):
    with pytest.raises(ValueError, match=words):
        attention_in(configure(**arguments), **layer)


def test_other_keys_of_the_additional_config_are_left_alone(configure):
    for arguments in (
        {"additional_config": {"gdn_prefill_backend": "triton", "cache": 1}},
        {"additional_config": {"shadow": True}, "dtype": "auto"},
    ):
        assert attention_in(configure(**arguments)).impl.head_size == 128


@pytest.mark.parametrize(
    ("connector", "extra", "needs_file"),
    [
        ("OffloadingConnector", {}, False),
        ("OffloadingConnector", {"spec_name": "FSOffloadingSpec"}, True),
        ("SimpleCPUOffloadConnector", {}, False),
        ("LMCacheMPConnector", {}, True),
    ],
)
def test_only_pages_that_can_leave_the_engine_need_a_file(configure, connector, extra, needs_file):
    config = configure()
    config.kv_transfer_config = KVTransferConfig(
        kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=extra
    )
    with pytest.raises(ValueError, match="calibration file") if needs_file else nullcontext():
        assert attention_in(config).attn_backend.get_name() == "DOTCACHE"


def connected(configure, connector, file, **options):
    config = configure({"calibration": str(file), **options})
    config.kv_transfer_config = KVTransferConfig(kv_connector=connector, kv_role="kv_both")
    return config


def test_a_connector_that_ignores_block_hashes_needs_the_files_pin(configure, tmp_path):
    (file := tmp_path / "file").write_bytes(b"first")
    pin = hashlib.sha256(b"first").hexdigest()
    attention_in(connected(configure, "MooncakeStoreConnector", file))
    with pytest.raises(ValueError, match=f"LMCacheMPConnector.*{pin}"):
        attention_in(connected(configure, "LMCacheMPConnector", file))
    attention_in(connected(configure, "LMCacheMPConnector", file, calibration_sha256=pin))
    file.write_bytes(b"second")
    with pytest.raises(ValueError, match="needs a pin"):
        attention_in(connected(configure, "LMCacheMPConnector", file, calibration_sha256=pin))


def test_a_draft_model_takes_one_more_token_than_its_target(configure):
    method = {"method": "draft_model", "model": str(MODELS / "llama"), "num_speculative_tokens": 7}
    config = configure(speculative_config=method)
    draft = replace(config, model_config=config.speculative_config.draft_model_config)
    widths = [attention_in(c, i).impl.geometry.max_query_len for i, c in enumerate((config, draft))]
    assert widths == [8, 9]


@pytest.mark.parametrize("chunk", [128, 256])
def test_chunked_attention_is_refused_if_a_sequence_can_cross_a_chunk(configure, chunk):
    config = configure()
    with one_rank(config):
        layer = ChunkedLocalAttention(
            4, 128, 0.1, chunk, 2, cache_config=config.cache_config, prefix="layers.0.attn"
        )
    make = partial(
        layer.attn_backend.get_builder_cls(),
        spec_of(config, layer),
        [layer.layer_name],
        config,
        CPU,
    )
    if chunk < config.model_config.max_model_len:
        with pytest.raises(ValueError, match=r"ChunkedLocalAttention.*skip-layers"):
            make()
    else:
        metadata = make().build(0, batch_of([2], [200], torch.zeros(1, 4, dtype=torch.int32)))
        assert metadata.plan.get().positions[:2].tolist() == [198, 199]


@pytest.mark.parametrize(
    ("model", "changes", "length", "skips", "words"),
    [
        ("gemma3", {}, 1024, [], ""),
        ("gemma4", {}, 1024, [], ""),
        ("gpt_oss", {}, 1024, [], ""),
        ("llama", {"sliding_window": 128}, 1024, [], ""),
        (
            "gemma4",
            {"global_head_dim": 256, "num_kv_shared_layers": 2}
            | {"layer_types": ["sliding_attention", "full_attention"] * 3},
            1024,
            ["2", "3", "4", "5"],
            "[2, 3, 4, 5] exact: they have a shared cache",
        ),
    ],
)
def test_layers_that_must_stay_exact_are_kept_so(
    tmp_path, logged, model, changes, length, skips, words
):
    folder = model_folder(tmp_path, model, **changes)
    config = vllm_config(folder, kv_cache_dtype="dotcache_k4v4", max_model_len=length)
    assert config.cache_config.kv_cache_dtype_skip_layers == skips
    assert (f"DotCache keeps layers {words}" in logged.text) == bool(skips)
    assert not vllm_config(folder, max_model_len=length).cache_config.kv_cache_dtype_skip_layers


@pytest.mark.parametrize(
    ("model", "changes", "arguments", "words"),
    [
        ("mla", {}, {}, "MLA. Use another"),
        ("llama", {"head_dim": 80}, {}, "head size 80.* Use another"),
    ],
)
def test_models_that_exact_layers_cannot_help(tmp_path, model, changes, arguments, words):
    with pytest.raises(ValueError, match=words):
        folder = model_folder(tmp_path, model, **changes)
        vllm_config(folder, kv_cache_dtype="dotcache_k4v4", **arguments)


@pytest.mark.usefixtures("configure")
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("gemma3", {}),
        ("gemma4", {}),
        ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ("gpt_oss", {}),
    ],
)
def test_windows_gain_at_ordinary_lengths(tmp_path, model, changes):
    folder = model_folder(tmp_path, model, **changes)
    dense, ours = (tokens_held(folder, d, 4096, size=2**30) for d in ("auto", "dotcache_k4v4"))
    assert ours > 3.4 * dense


@pytest.mark.usefixtures("configure")
def test_chunks_take_fp8_and_so_hold_more_than_an_fp8_cache():
    config, _ = cache_of("gpt_oss", "dotcache_k4v4", 4096, chunk=1024, skips=[2])
    layers = config.compilation_config.static_forward_context.values()
    assert [layer.kv_cache_dtype[:4] for layer in layers] == ["fp8", "dotc", "auto", "dotc"]
    fp8, ours = (tokens_that_fit("gpt_oss", d, 4096, chunk=2048) for d in ("fp8", "dotcache_k4v4"))
    assert ours > 1.1 * fp8


def test_a_file_without_the_window_layers_keeps_them_exact_and_its_pages_name(tmp_path, logged):
    def config_with(indices, **arguments):
        names, ones = [f"model.layers.{index}.attn" for index in indices], torch.ones(4, 256)
        layers = dict.fromkeys(names, Statistics(ones, ones, False))
        Calibration({}, layers, dict.fromkeys(names, ones)).save(file := tmp_path / "file")
        options = {"additional_config": {"dotcache": {"calibration": str(file)}}, **arguments}
        config = vllm_config("gemma3", kv_cache_dtype="dotcache_k4v4", max_model_len=999, **options)
        name = page_format(config).removeprefix(hashlib.sha256(file.read_bytes()).hexdigest())
        return config.cache_config.kv_cache_dtype_skip_layers, name

    assert config_with(range(6)) == ([], " shadow=False windows=coded")
    assert config_with(range(1, 6), kv_cache_dtype_skip_layers=["0"])[0] == ["0"]
    assert "a new file" not in logged.text
    assert config_with([5]) == (["sliding_window"], " shadow=False")
    assert "[0, 1, 2, 3, 4] exact" in logged.text and "a new file codes them" in logged.text


@pytest.mark.usefixtures("configure")
@pytest.mark.parametrize(
    ("options", "gain"), [({"skips": [1]}, 1.35), ({"skips": [0, 2], "chunk": 1024}, 3)]
)
def test_an_exact_layer_without_a_window_does_not_pad_our_pages(options, gain):
    dense, ours = (
        tokens_that_fit("gpt_oss", dtype, 131072, **options) for dtype in ("auto", "dotcache_k4v4")
    )
    assert ours > gain * dense


@pytest.mark.usefixtures("configure")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gemma3", {"skips": ["sliding_window"]}),
        ("gemma4", {}),
        ("gpt_oss", {"skips": [1]}),
        ("gpt_oss", {"skips": [0, 2], "chunk": 256}),
        ("gpt_oss", {"chunk": 256}),
    ],
)
def test_prefixes_are_found_across_blocks_of_several_sizes(model, options):
    _, cache = cache_of(model, "dotcache_k4v4", 2048, **options)
    sizes = [group.block_size for group in cache.kv_cache_groups]
    step = max(sizes)
    assert min(sizes) < step == (128 if model == "gemma4" else 64)
    manager = KVCacheManager(cache, 2048, scheduler_block_size=step, hash_block_size=min(sizes))
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(min(sizes), sha256)
    for length in (256, 300, 700):
        first, second = (
            Request(f"{length} {n}", [length] * n, SamplingParams(), None, block_hasher=hasher)
            for n in (length, length + 90)
        )
        assert manager.get_computed_blocks(first)[1] == 0
        manager.allocate_slots(first, length)
        found, hit, *_ = manager.get_computed_blocks(second)
        assert hit == length // step * step
        assert [len(blocks) for blocks in found.blocks] == [hit // size for size in sizes]


@pytest.mark.usefixtures("configure")
def test_a_chunk_must_be_whole_blocks():
    with pytest.raises(ValueError, match="--block-size that divides 272"):
        cache_of("gpt_oss", "dotcache_k4v4", 2048, skips=[0, 2], chunk=272)


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_drafter_that_attends_both_ways_stays_exact(configure, tmp_path, logged, method):
    speculation = {"method": method, "num_speculative_tokens": 7} | drafter(tmp_path, method, 4096)
    config = configure({"shadow": True}, speculative_config=dict(speculation))
    assert f"keeps the {method} drafter's layers exact" in logged.text
    assert attention_in(config).impl.geometry.max_query_len == 8
    cache = replace(config.cache_config, cache_dtype=config.speculative_config.kv_cache_dtype)
    draft = replace(config, cache_config=cache)  # As its loader makes it.
    assert attention_in(draft, 1).attn_backend.get_name() == "FLASH_ATTN"
    with pytest.raises(ValueError, match="out of --speculative-config"):
        configure(speculative_config=speculation | {"kv_cache_dtype": "dotcache_k8v4"})


def test_a_hybrids_block_is_sized_for_its_own_layers_and_divides_for_a_drafters(
    configure, tmp_path
):
    speculation = {"method": "dflash", "num_speculative_tokens": 15}
    speculation |= drafter(tmp_path, "dflash", 4096)
    config = vllm_config("qwen3_5", kv_cache_dtype="dotcache_k4v4", speculative_config=speculation)
    attention_in(config, head_size=256)
    with one_rank(config):
        Platform.update_block_size_for_backend(config)
    cache = config.cache_config  # The drafter's tokens take 7.8 times the bytes.
    assert cache.mamba_page_size_padded == cache.block_size * 2 * 264
    assert cache.block_size % (8 * 16) == 0


def test_flash_attention_schedules_exact_layers_for_their_own_type(configure, monkeypatch):
    config = configure(kv_cache_dtype_skip_layers=["0"])
    layer = attention_in(config)
    with one_rank(config):
        builder = layer.attn_backend.get_builder_cls()(
            spec_of(config, layer), [layer.layer_name], config, CPU
        )
    builder.aot_schedule = True  # As with FlashAttention 3, whose scheduler needs a GPU.
    monkeypatch.setattr(flash_attn, "get_scheduler_metadata", dict, raising=False)
    metadata = builder.build(0, batch_of([5], [5], torch.zeros(1, 1, dtype=torch.int32)))
    assert metadata.scheduler_metadata["qkv_dtype"] == torch.bfloat16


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


def test_a_prefill_covers_the_long_requests_and_their_context(monkeypatch):
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.MAX_EXTEND_LEN", 20)
    table = torch.zeros(5, 1, dtype=torch.int32)
    batch = batch_of([1, 30, 2, 40, 1], [900, 9030, 900, 140, 900], table)
    prefill = Prefill.of(batch, 2, make_schedule(Geometry(1, 1, 64, 2), 5, 74, CPU, 0))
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


def test_the_report_ends_with_a_flag_to_paste():
    errors = {0: 0.5, 2: 0.1, 3: 0.12, 4: 0.09, 10: 0.3}
    line = 'vllm:dotcache_shadow_rms_relative_error{{layer="model.layers.{}.attn"}} {}\n'
    report = shadow_report("".join(line.format(*item) for item in errors.items()))
    assert report.splitlines()[-1] == "--kv-cache-dtype-skip-layers 0 10"
    assert shadow_report(line.format(0, 0.1)).endswith("keep none exact.")
    with pytest.raises(ValueError, match="no shadow measurements"):
        shadow_report("vllm:num_requests_running 0\n")
