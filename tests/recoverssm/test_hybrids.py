"""Mamba2 and short convs in the real engine, on either device, against Transformers in float32."""

from functools import partial
from itertools import product

import pytest

from harness import ranks
from harness.decoding import counter, generate, random_prompts
from support import dotcache_models
from support.compilations import late_kernels, our_kernels
from support.dotcache_models import ON_GPU
from support.hybrids import HYBRIDS, RELATIVES, VOCABULARY, Hybrid

pytestmark = pytest.mark.slow

ROUNDING = 0.02
OURS = {"use_replayssm": True, "kv_cache_dtype": "auto", "disable_log_stats": False}
OURS["jit_monitor_verbose"] = True
OURS |= {"kernel_config": {"enable_jit_warmup": True}} if ON_GPU else {}
OURS |= {} if ON_GPU else {"block_size": 16, "worker_cls": "support.cpu_worker.WarmingWorker"}
DOTCACHE = {"kv_cache_dtype": "dotcache_k4v4"}
DOTCACHE |= {} if ON_GPU else {"worker_cls": "support.dotcache_worker.QuickWorker"}
# Accepting at random leaves the logprobs those of the context.
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NGRAM |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
CASES = {"plain": {}, "ngram": {"speculative_config": NGRAM}}
CASES["long-blocks"] = CASES["ngram"] | {"block_size": 128}  # Hits then end inside a block.


def prompts_of(*lengths, seed=0):
    return random_prompts(lengths, seed, VOCABULARY)


def block_and_match_unit(llm):
    cache = llm.llm_engine.vllm_config.cache_config
    return cache.mamba_block_size, cache.prefix_match_unit or cache.mamba_block_size


@pytest.mark.parametrize(
    ("family", "case"), [*product(HYBRIDS, ("plain", "ngram")), ("nemotron_h", "long-blocks")]
)
def test_mixed_steps_and_prefix_hits(tmp_path, family, case):
    model, step = Hybrid(tmp_path, family), 512 if ON_GPU else 64
    arguments = OURS | CASES[case] | {"max_num_batched_tokens": step}
    arguments |= {"enable_prefix_caching": True, "max_model_len": 4 * step}
    with dotcache_models.start(model.path, tmp_path, **arguments) as engine:
        block, unit = engine.call(block_and_match_unit)
        # The first decodes across a fold and a boundary, while the next is prefilled in chunks.
        prompts = prompts_of(block - 3, step + 7, 1)
        answers = engine.call(generate, prompts, 20)
        # These resume from a state that a commit has left, and from one that a prefill has.
        (tail,) = prompts_of(3, seed=1)
        chats = [prompts[0] + answers[0].tokens[:-1], prompts[1]]
        ends = [len(chats[0]) // block * block, len(chats[1]) // unit * unit]
        later = [chat[:end] + tail for chat, end in zip(chats, ends, strict=True)]
        hits = engine.call(generate, later, 4)
        assert engine.call(counter, "vllm:recoverssm_commits") > 0
        assert case == "plain" or engine.call(counter, "vllm:spec_decode_num_accepted_tokens") > 5
        assert not late_kernels(engine.log) & our_kernels()
    gaps = [model.gap([p], [a]) for p, a in zip(prompts + later, answers + hits, strict=True)]
    control = model.gap([[2] * (len(later[0]) - 1) + tail[-1:]], hits[:1])
    print(family, f"blocks of {block}, hits at {ends}:", gaps, control)
    assert [hit.cached_tokens for hit in hits] == ends
    assert max(gaps) < min(ROUNDING, control / 5)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("nemotron_h", "tensor"),  # Each rank has a group.
        ("granitemoehybrid", "tensor"),  # The ranks share one, and its norm.
        ("lfm2", "tensor"),
        ("nemotron_h", "pipeline"),
    ],
)
def test_on_two_ranks(tmp_path, family, kind):
    model, prompts = Hybrid(tmp_path, family), prompts_of(2, 12)
    arguments = OURS | {f"{kind}_parallel_size": 2, "distributed_executor_backend": "mp"}
    arguments |= ranks.arguments(**{kind: 2}) if ON_GPU else {}
    with dotcache_models.start(model.path, tmp_path, **arguments) as engine:
        answers = engine.call(generate, prompts, 8)
        assert "with RecoverSSM" in engine.log.read_text()
    print(family, kind, gap := model.gap(prompts, answers))
    assert gap < ROUNDING


@pytest.mark.parametrize("family", RELATIVES)
def test_other_models_with_the_layer(tmp_path, family):
    model, prompts = Hybrid(tmp_path, family), prompts_of(2, 12)
    with dotcache_models.start(model.path, tmp_path, **OURS) as engine:
        answers = engine.call(generate, prompts, 8)
        assert engine.call(counter, "vllm:recoverssm_commits") > 0
    print(family, gap := model.gap(prompts, answers))
    assert gap < ROUNDING


@pytest.mark.parametrize(
    ("family", "other", "metric", "limit"),
    [
        ("falcon_h1", {"attention_backend": "FISH_KVCACHE"}, "fish_kvcache_hits", ROUNDING),
        ("granitemoehybrid", DOTCACHE, "dotcache_pool_bytes", 0.15),
    ],
    ids=["fish", "dotcache"],
)
def test_beside_an_attention_feature(tmp_path, family, other, metric, limit):
    model, prompts = Hybrid(tmp_path, family), prompts_of(2, 12)
    with dotcache_models.start(model.path, tmp_path, **OURS | other) as engine:
        answers = engine.call(generate, prompts, 6)
        assert all(engine.call(counter, f"vllm:{name}") for name in (metric, "recoverssm_commits"))
    print(family, gap := model.gap(prompts, answers))
    assert gap < limit


def generate_with_adapter(llm, path, *arguments):
    from vllm.lora.request import LoRARequest

    llm.generate = partial(llm.generate, lora_request=LoRARequest("adapter", 1, path))
    return generate(llm, *arguments)


@pytest.mark.parametrize(("family", "layer"), [("granitemoehybrid", "mamba"), ("lfm2", "conv")])
def test_lora_on_the_layers_projections(tmp_path, family, layer):
    model, prompts = Hybrid(tmp_path, family), prompts_of(2, 12)
    path = model.add_adapter(tmp_path / "adapter", (f"{layer}.in_proj", f"{layer}.out_proj"))
    arguments = OURS | {"enable_lora": True, "max_lora_rank": 8}
    with dotcache_models.start(model.path, tmp_path, **arguments) as engine:
        without = engine.call(generate, prompts, 2)
        answers = engine.call(generate_with_adapter, path, prompts, 6)
    print(family, gap := model.gap(prompts, answers), control := model.gap(prompts, without))
    assert gap < min(ROUNDING, control / 5)
