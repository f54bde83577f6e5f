"""Where a worker's statistics come from, with vLLM's real configs and layers."""

import gc
import json
import types
import weakref
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.config import KVTransferConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer

from harness.weights import seed_weights
from support.configs import one_rank
from vllm_overlay.cli import dotcache as command
from vllm_overlay.cli.main import main
from vllm_overlay.common import metrics
from vllm_overlay.common.weights.worker import page_format
from vllm_overlay.dotcache.calibration import measuring
from vllm_overlay.dotcache.calibration.calibrator import Calibrator
from vllm_overlay.dotcache.calibration.file import FORMAT, Calibration, LayerStatistics
from vllm_overlay.dotcache.calibration.layers import find_layers, layers_of
from vllm_overlay.dotcache.calibration.sample import random_tokens
from vllm_overlay.dotcache.hooks import calibrate_keys, handshake_factors, make_room_for_tails
from vllm_overlay.dotcache.ops.basis import Statistics, rotate

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
CPU = torch.device("cpu")
CONNECTOR = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")


@pytest.fixture(autouse=True)
def prefills(monkeypatch):
    """With no model runner, each layer's own projections and RoPE are run on the prompt."""
    prompts = []

    def watch(worker, layers, given):
        prompts.extend(given)
        positions, seen = torch.arange(96), {}
        table = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0)) + 1
        for layer in layers:

            def keep(_, inputs, name=layer.name):
                seen[name] = [[*(t.view(96, -1, 128) for t in inputs[:2]), positions]]

            hook = layer.attention.register_forward_pre_hook(keep)
            with hook, set_forward_context(None, worker.vllm_config):
                layer.parent(positions, table[given[0][:96]].bfloat16())
        return seen

    monkeypatch.setattr(measuring, "_watch", watch)
    return prompts


def model_of(config, index):
    with one_rank(config):
        block = Qwen3DecoderLayer(
            config.model_config.hf_config, config.cache_config, prefix=f"layers.{index}"
        )
    for projection in (block.self_attn.qkv_proj, block.self_attn.o_proj):
        projection.cpu_linear = torch.nn.functional.linear  # A loader would choose it.
    return torch.nn.ModuleList([block]).requires_grad_(False)


def worker_of(config, seed=0, drafter=False):
    model, draft = model_of(config, 0), model_of(config, 1) if drafter else None
    for module in filter(None, (model, draft)):
        load(module, seed)
    cache = types.SimpleNamespace(kv_cache_tensors=[types.SimpleNamespace(size=2**24)])
    return types.SimpleNamespace(
        vllm_config=config, device=CPU, get_model=lambda: model, get_draft_model=lambda: draft,
        model_runner=types.SimpleNamespace(kv_cache_config=cache, model_state=None),
    )  # fmt: skip


def load(model, seed):
    seed_weights(model, seed)
    model[0].input_layernorm.weight.fill_(1 + seed / 8)


def started(config, **options):
    """The worker, and what the event of a weight update calls."""
    worker = worker_of(config, **options)
    calibrator = Calibrator(config, layers_of(worker))

    def follow():
        calibrator.calibrate(worker, layers_of(worker))
        return means_of(worker)

    follow()
    return worker, follow


def means_of(worker, index=0):
    return layers_of(worker)[index].impl.basis(CPU).key_means.clone()


def feedback_of(worker):
    return layers_of(worker)[0].impl.basis(CPU).key_feedback.clone()


@pytest.fixture
def file(configure, tmp_path, prefills):
    worker, path = worker_of(configure()), tmp_path / "calibration.safetensors"
    rank = measuring.measure_rank(worker, [list(range(96))])
    measuring.join_ranks(worker.vllm_config, [rank]).save(path)
    prefills.clear()
    return path


@pytest.fixture
def with_file(configure, file):
    return lambda **arguments: configure({"calibration": str(file)}, **arguments)


def test_a_file_gives_each_rank_its_heads_once(with_file, file, prefills, monkeypatch):
    whole = worker_of(with_file())
    calibrate_keys(whole)
    (layer,) = find_layers(whole.get_model())
    basis, stored = layer.impl.basis(CPU), Calibration.load(file).layers[layer.name]
    assert (
        torch.equal(basis.key_gain, stored.key_gain) and stored.rope == "rotary_emb.cos_sin_cache"
    )
    assert basis.key_means.any() and layer.rope().cos.shape == (256, 64) and not prefills

    monkeypatch.setattr(get_tp_group(), "world_size", 2)
    monkeypatch.setattr(get_tp_group(), "rank_in_group", 1)
    shard = worker_of(with_file())
    calibrate_keys(shard)
    file.unlink()
    calibrate_keys(shard)  # A later warm-up reads nothing and changes nothing.
    assert torch.equal(means_of(shard), basis.key_means[:, 1:])
    assert basis.key_feedback.any() and torch.equal(feedback_of(shard), basis.key_feedback[1:])


def test_a_file_of_version_1_reads_as_it_was_made(with_file, file, logged):
    named, _ = started(with_file())
    name, tensors = layers_of(named)[0].name, safetensors.torch.load(file.read_bytes())
    del tensors[f"{name}/query_moments"]
    assert "format version 1" not in logged.text
    header = {FORMAT: json.dumps({"version": 1, "model": Calibration.load(file).model})}
    file.write_bytes(safetensors.torch.save(tensors, header))
    old, _ = started(with_file())
    assert torch.equal(means_of(old), means_of(named)) and not feedback_of(old).any()
    assert "without finding the RoPE" not in logged.text and "format version 1" in logged.text

    tensors |= {f"{name}/turns": torch.tensor(False), f"{name}/key_gain": torch.ones(2, 128)}
    file.write_bytes(safetensors.torch.save(tensors, header))
    fixed = rotate(tensors[f"{name}/key_mean"].double()).half()
    assert torch.equal(means_of(started(with_file())[0])[0], fixed)
    assert "without finding the RoPE" in logged.text


def test_ranks_are_joined_by_each_models_own_heads(configure):
    def rank(number):
        mean = torch.full((1, 128), float(number))
        kinds = {"target": Statistics(mean, mean, True)}
        kinds |= {f"{n} heads": LayerStatistics(mean, mean, True, kv_heads=n) for n in (1, 4)}
        kinds = {name: replace(s, query_moments=mean.diag_embed()) for name, s in kinds.items()}
        return {name: (statistics, torch.zeros(1)) for name, statistics in kinds.items()}

    joined = measuring.join_ranks(configure(), [rank(number) for number in range(4)]).layers
    heads = {name: statistics.key_mean[:, 0].tolist() for name, statistics in joined.items()}
    assert heads == {"target": [0, 2], "1 heads": [0], "4 heads": [0, 1, 2, 3]}
    assert heads == {name: s.query_moments[:, 0, 0].tolist() for name, s in joined.items()}


def test_the_statistics_follow_the_weights(configure, logged):
    worker, follow = started(configure(load_format="dummy"), seed=1)
    before, fresh = means_of(worker), started(configure())[0]
    load(worker.get_model(), 0)
    assert torch.equal(follow(), means_of(fresh))
    assert feedback_of(fresh).any() and torch.equal(feedback_of(worker), feedback_of(fresh))
    assert not torch.equal(good := means_of(worker), before)
    worker.get_model()[0].self_attn.k_norm.weight.fill_(torch.nan)
    assert torch.equal(follow(), good) and "not finite" in logged.text


def test_a_file_waits_for_the_real_weights(with_file):
    worker, follow = started(with_file(load_format="dummy"), seed=1)
    load(worker.get_model(), 2)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"another model: the weights beside layers\.0"):
            follow()
    load(worker.get_model(), 0)
    assert torch.equal(follow(), means_of(started(with_file())[0]))


def test_weights_that_leave_their_file_are_measured(configure, with_file, file, logged):
    worker, follow = started(with_file())
    file.write_bytes(bytes(file.stat().st_size))  # It was read at start-up.
    assert torch.equal(means_of(worker), follow())
    load(worker.get_model(), 1)
    assert torch.equal(follow(), means_of(started(configure(), seed=1)[0]))
    assert "measured again" in logged.text


def test_engines_that_must_agree_keep_the_file(with_file, prefills, logged):
    config = with_file()
    config.kv_transfer_config = CONNECTOR
    worker, follow = started(config)
    before = means_of(worker)
    load(worker.get_model(), 1)
    assert torch.equal(follow(), before) and not prefills
    assert "its statistics stay" in logged.text


@pytest.mark.parametrize("connector", [None, CONNECTOR])
def test_a_file_serves_with_a_drafter_that_it_lacks(with_file, connector, logged):
    config = with_file(speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    config.kv_transfer_config = connector
    worker, _ = started(config, drafter=True)
    assert torch.equal(means_of(worker), means_of(started(with_file())[0]))
    assert means_of(worker, 1).any() == (connector is None)
    assert "Add your --speculative-config" in logged.text


@pytest.mark.parametrize("words", ["bytes", "numbers", "numbers and no unknown", None])
def test_the_sample_is_text_if_the_model_can_read_it(configure, prefills, tmp_path, logged, words):
    config = configure()
    if words:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) if words == "bytes" else "0123456789"
        numbers = {word: number for number, word in enumerate(alphabet)}
        if words == "bytes":
            tokenizer = Tokenizer(models.BPE(numbers, []))
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
        else:
            tokenizer = Tokenizer(models.WordLevel(numbers, "0" if words == "numbers" else None))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "words")
        config.model_config.tokenizer = str(tmp_path / "words")
        config.model_config.skip_tokenizer_init = False
    started(config)
    if words == "bytes":
        assert tokenizer.decode(prefills[-1]).startswith("The ferry") and len(prefills[-1]) == 1024
    else:
        assert prefills[-1] == random_tokens(1024, 4096)
    assert ("on random tokens" in logged.text) == (words != "bytes")


def test_an_unknown_rope_is_named(configure, logged, monkeypatch):
    monkeypatch.setattr("vllm_overlay.dotcache.calibration.rope._looks_rotary", lambda _: False)
    worker, _ = started(configure())
    assert layers_of(worker)[0].rope() is None
    assert "less accurately: layers.0.self_attn.attn" in logged.text


def test_only_workers_with_the_same_statistics_name_their_pages_alike(configure, file, tmp_path):
    def name(path, connector="MooncakeStoreConnector"):
        config = configure({"calibration": str(path)})
        config.kv_transfer_config = KVTransferConfig(kv_connector=connector, kv_role="kv_both")
        calibrate_keys(worker := worker_of(config))
        return page_format(worker)

    (copy := tmp_path / "copy").write_bytes(file.read_bytes())
    assert name(file) == name(copy) != name(file, "OffloadingConnector") == ""
    other = Calibration.load(file)
    next(iter(other.layers.values())).key_gain.mul_(2)
    other.save(copy)
    assert name(copy) not in ("", name(file))


def test_elastic_ep_needs_a_file_and_runs_no_prefill(configure, with_file, prefills):
    configs = configure(), with_file(load_format="dummy"), with_file()
    for config in configs:
        config.parallel_config.enable_elastic_ep = True
    for config, words in zip(
        configs, ("calibration file.*elastic EP", "real weights"), strict=False
    ):
        with pytest.raises(ValueError, match=words):
            worker_of(config)
    calibrate_keys(worker := worker_of(configs[-1]))
    assert means_of(worker).any() and not prefills


def test_a_worker_that_drops_its_model_frees_it(configure):
    calibrate_keys(worker := worker_of(configure()))
    (layer,) = layers_of(worker)
    modules = [weakref.ref(module) for module in (layer.block, layer.attention)]
    assert len(metrics.collect()) == 2
    worker.vllm_config.compilation_config.static_forward_context.clear()
    del layer, worker.get_model
    gc.collect()
    assert [module() for module in modules] == [None, None] and metrics.collect() is None


def test_another_models_file_is_refused(configure, file):
    worker = worker_of(configure({"calibration": str(file)}))
    worker.get_model()[0].input_layernorm.weight.data[3] = 1.5
    with pytest.raises(ValueError, match=r"another model: the weights beside layers\.0"):
        calibrate_keys(worker)
    worker.vllm_config.model_config.hf_text_config.vocab_size = 99
    with pytest.raises(ValueError, match="its vocab_size is 4096, not 99"):
        calibrate_keys(worker)


def test_a_damaged_or_later_file_is_refused(file):
    sound = Calibration.load(file)
    ((name, layer),) = sound.layers.items()
    for moments in (-layer.query_moments, layer.query_moments / 0, layer.query_moments[:1]):
        replace(sound, layers={name: replace(layer, query_moments=moments)}).save(file)
        with pytest.raises(ValueError, match="not finite and positive"):
            Calibration.load(file)
    safetensors.torch.save_file({}, file, {FORMAT: json.dumps({"version": 3})})
    with pytest.raises(ValueError, match="format version 3, not 1 or 2"):
        Calibration.load(file)
    file.write_bytes(b"not a calibration")
    with pytest.raises(ValueError, match="not a usable DotCache calibration"):
        Calibration.load(file)


def test_engines_that_exchange_blocks_share_their_statistics(configure, file):
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
        compute_nixl_compatibility_hash,
    )

    config = configure()
    config.kv_transfer_config = CONNECTOR
    with pytest.raises(ValueError, match="the same for all engines"):
        worker_of(config)
    config = configure({"calibration": str(file)})
    before = compute_nixl_compatibility_hash(config, "DOTCACHE")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert compute_nixl_compatibility_hash(config, "DOTCACHE") != before
    assert handshake_factors(configure(dtype="auto")) == {}


def test_the_command_reads_only_the_text_that_it_uses(tmp_path, capsys):
    text = tmp_path / "sample.txt"
    text.write_bytes("\ufeffline\r\n".encode() + b"word " * 2_000_000 + b"\xff")
    sample = command._read_sample(text)
    assert sample.startswith("line\nword") and len(sample) == 2**17
    for encoding in ("utf-16", "cp1252"):
        text.write_text("caf\xe9 " * 300, encoding)
        arguments = ["calibrate", "m", "--out", f"{tmp_path}/f", "--text", str(text)]
        assert main(["dotcache", *arguments]) == 1
        assert f"{text} is not UTF-8 text" in capsys.readouterr().err


@pytest.mark.parametrize(("room", "is_ample"), [(2**20, False), (2**30, True)])
def test_the_tails_take_what_was_set_aside_and_under_3_percent(configure, room, is_ample):
    worker = worker_of(configure())
    worker.available_kv_cache_memory_bytes, worker.total_consumed = room, 0
    make_room_for_tails(worker)
    cache, aside = worker.available_kv_cache_memory_bytes, worker.total_consumed
    worker.model_runner.kv_cache_config.kv_cache_tensors[0].size = cache
    calibrate_keys(worker)
    pools = [layer.impl.tail(CPU) for layer in layers_of(worker)]
    assert sum(pool.vectors.nbytes + pool.headers.nbytes for pool in pools) == aside
    assert cache + aside == room and 0 < aside < 0.03 * cache
    assert (len(pools[0].vectors) == 2 * 8 * 16) == is_ample
