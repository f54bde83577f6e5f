"""DotCache on checkpoints, against Transformers: late weights, exact layers, a drafter, real text.

These run on a GPU, and with -m slow in the CPU engine.
"""

import gc
import weakref
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from huggingface_hub import snapshot_download

from harness import ranks
from harness.decoding import Answer, counter, generate, random_prompts
from harness.engine import EngineError
from support import dotcache_models
from support.dotcache_models import ON_GPU, Checkpoint, ImageCheckpoint
from support.pair_models import HybridForImages

pytestmark = pytest.mark.gpu if ON_GPU else pytest.mark.slow

# Mean logprob gap from float32 that the format and bf16 explain on these weights.
FORMAT_GAP = 0.06
PROMPTS, TOKENS = (
    (random_prompts([5, 70, 300, 700, 1500]), 32) if ON_GPU else (random_prompts([70]), 8)
)
QWEN2 = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
CALIBRATION = random_prompts([1024], seed=9)


@pytest.fixture
def start(tmp_path):
    return partial(dotcache_models.start, folder=tmp_path)


def gap_of(engine, checkpoint):
    print(gap := checkpoint.gap(PROMPTS, engine.call(generate, PROMPTS, TOKENS)))
    return gap


def reload(llm, path):
    llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
    llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


def bases(llm):
    """By rank and layer: the RoPE's name, the gains and the means."""

    def on(worker):
        from vllm_overlay.dotcache.calibration.layers import layers_of

        impls = [layer.impl for layer in layers_of(worker)]
        return [(i.rope_name, *(t.cpu() for t in vars(i.basis(None)).values())) for i in impls]

    return llm.collective_rpc(on)


def assert_alike(ours, theirs):
    for (name, *tensors), (other_name, *others) in zip(ours, theirs, strict=True):
        assert name == other_name
        for tensor, other in zip(tensors, others, strict=True):
            assert (tensor - other).float().norm() < 0.01 * other.float().norm()


def without_following(llm, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm_overlay.dotcache.calibration.calibrator._install", lambda *_: None)
        reload(llm, path)


def layers_alive_after_shutdown(llm):
    core = llm.llm_engine.engine_core
    context = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    layers = [weakref.ref(layer) for layer in context.values()]
    core.shutdown()
    gc.collect()
    return len(layers), sum(layer() is not None for layer in layers)


def test_weights_that_follow_a_dummy_load(start, tmp_path):
    real, other = (Checkpoint(tmp_path, "qwen2", seed, **QWEN2) for seed in (0, 1))
    file = tmp_path / "model.dotcache"
    with start(real.path) as direct, start(real.path, load_format="dummy") as late:
        direct.call(dotcache_models.write_calibration, file, CALIBRATION)
        options = {"dotcache": {"calibration": str(file)}}
        with start(real.path, load_format="dummy", additional_config=options) as with_file:
            (wanted,) = direct.call(bases)
            assert [name for name, *_ in wanted] == ["rotary_emb.inv_freq"] * 2
            late.call(without_following, other.path)
            assert gap_of(late, other) > 3 * FORMAT_GAP
            late.call(reload, real.path)
            assert_alike(late.call(bases)[0], wanted)
            # The same prompts again, so a page of the earlier weights would be found.
            assert gap_of(late, real) < FORMAT_GAP
            assert direct.call(layers_alive_after_shutdown) == (2, 0)

            with pytest.raises(EngineError, match="was made for another model"):
                with_file.call(reload, other.path)
            with pytest.raises(EngineError, match="was made for another model"):
                with_file.call(generate, PROMPTS, 1)
            with_file.call(reload, real.path)
            assert gap_of(with_file, real) < FORMAT_GAP
            with_file.call(reload, other.path)  # As after long training.
            assert gap_of(with_file, other) < FORMAT_GAP


@pytest.mark.gpu
@pytest.mark.parametrize("split", [None, "tensor", "pipeline"])
def test_every_rank_follows_the_weights(start, tmp_path, split):
    """By then a graph would take the calibration's prefill, and hide it."""
    real = Checkpoint(tmp_path, "qwen2", **QWEN2)
    arguments = ranks.arguments(**{split: 2}) if split else {}
    with start(real.path, load_format="dummy", **arguments) as engine:
        engine.call(reload, real.path)
        assert gap_of(engine, real) < FORMAT_GAP
        assert {name for rank in engine.call(bases) for name, *_ in rank} == {"rotary_emb.inv_freq"}


WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
WINDOWS["sliding_window"] = 200 if ON_GPU else 32
WIDE = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
CHUNKS = {"attention_chunk_size": 256 if ON_GPU else 64, "no_rope_layers": [1, 0], "moe_layers": []}
# As Gemma 3n's: the last two layers read the caches of the two before them.
SHARED = {"num_kv_shared_layers": 2, "global_head_dim": 512, "vocab_size_per_layer_input": 4096}
SHARED |= {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
# The config's changes, and the layers that DotCache takes.
FAMILIES = {
    "gemma3_text": (WINDOWS | (WIDE if ON_GPU else {"query_pre_attn_scalar": 64}), 2),
    "gemma2": (
        WINDOWS
        | {"attn_logit_softcapping": 1.0, "tie_word_embeddings": True, "query_pre_attn_scalar": 64},
        2,
    ),
    "gemma4_text": (WINDOWS | SHARED, 2),
    "gpt_oss": (WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2}, 2),
    "llama4_text": (CHUNKS | {"intermediate_size_mlp": 256, "interleave_moe_layer_step": 3}, 1),
    "mistral": ({"sliding_window": WINDOWS["sliding_window"]}, 2),
    "olmo3": (WINDOWS, 2),
}
ENLARGING = ("gemma3_text", "gemma4_text", "olmo3")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_one_flag_is_enough(start, tmp_path, family):
    if family == "gpt_oss" and not ON_GPU:
        pytest.skip("its experts need a CUDA GPU")
    changes, layers = FAMILIES[family]
    model = Checkpoint(tmp_path, family, **changes)
    arguments = {"max_num_batched_tokens": 640 if ON_GPU else 48}
    if family == "gemma4_text" and ON_GPU and not find_spec("cutlass"):
        arguments["attention_backend"] = "TRITON_ATTN"  # FlashAttention 4 needs that package.
    with start(model.path, **arguments) as engine:
        # A norm after attention enlarges the format's error. On Gemma 4, one coded layer gives 0.04
        # and none 0.01. The reference's rounding alone gives up to 0.07 on Gemma 3 and on OLMo 3,
        # and under 0.03 on Mistral.
        assert gap_of(engine, model) < FORMAT_GAP * (1.5 if family in ENLARGING else 1)
        names = [name for name, *_ in engine.call(bases)[0]]
        assert len(names) == layers and ("none" in names) == (family == "llama4_text")


def describe(llm, prompt, picture, **more):
    from vllm import SamplingParams

    options = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=8, **more)
    inputs = {"prompt_token_ids": prompt, "multi_modal_data": {"image": picture}}
    (request,) = llm.generate(inputs, options, use_tqdm=False)
    output = request.outputs[0]
    logprobs = [{token: entry.logprob for token, entry in top.items()} for top in output.logprobs]
    return [list(request.prompt_token_ids)], [Answer(list(output.token_ids), logprobs)]


def test_an_images_tokens_see_each_other(start, tmp_path):
    layers = WINDOWS | {"sliding_window": 72}
    model = ImageCheckpoint(tmp_path, query_pre_attn_scalar=64, tie_word_embeddings=True, **layers)
    with start(model.path, skip_tokenizer_init=False, max_num_batched_tokens=96) as engine:
        # The picture does not fit the first chunk, so it also attends to cached context.
        prompt = [*range(10, 50), model.BEGIN, 7, 8]
        described = engine.call(describe, prompt, model.picture)
        right = model.gap(*described)
        model.two_way = False
        print(right, causal := model.gap(*described))
        assert right < FORMAT_GAP < causal


def last_shift(llm):
    def on(worker):
        builders = (g.get_metadata_builder() for e in worker.model_runner.attn_groups for g in e)
        return next(int(each._shifts[0]) for each in builders if hasattr(each, "_shifts"))

    return llm.collective_rpc(on)[0]


def test_text_after_an_image_takes_an_earlier_mean_key(start, tmp_path):
    model = HybridForImages(tmp_path, side=144)  # 324 tokens, in 18 rotary positions.
    with start(model.path, skip_tokenizer_init=False, max_num_batched_tokens=384) as engine:
        text = list(range(2, 28))
        described = engine.call(describe, [2, 29, 30, 31, 5], model.picture, allowed_token_ids=text)
        print(gap := model.gap(*described))
        assert gap < FORMAT_GAP and engine.call(last_shift) == 1
        engine.call(generate, [text * 11], 2)
        assert engine.call(last_shift) == 0


@pytest.mark.parametrize("same", [True, False], ids=["itself", "other heads"])
def test_a_draft_model(start, tmp_path, same):
    target = Checkpoint(tmp_path, "qwen3", head_dim=128)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1}
    drafter = target if same else Checkpoint(tmp_path, "llama", **heads)
    method = {"method": "draft_model", "model": drafter.path, "num_speculative_tokens": 15}
    with start(target.path, speculative_config=method, disable_log_stats=False) as engine:
        assert gap_of(engine, target) < FORMAT_GAP
        names = [name for name, *_ in engine.call(bases)[0]]
        assert len(names) == 4 and "none" not in names
        drafts, accepted = (
            engine.call(counter, f"vllm:spec_decode_num_{kind}_tokens")
            for kind in ("draft", "accepted")
        )
        print(drafts, accepted)
        assert drafts > 0 and (accepted > drafts / 4) == same


def chat(llm, question):
    from vllm import SamplingParams

    messages = [{"role": "user", "content": question}]
    return llm.chat(messages, SamplingParams(temperature=0, max_tokens=7))[0].outputs[0].text


@pytest.mark.slow
def test_a_trained_model(start):
    """It downloads the model."""
    arguments = {"skip_tokenizer_init": False, "max_model_len": 272, "max_num_seqs": 1}
    arguments["kv_cache_memory_bytes"] = 2**24
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    with start(model, **arguments) as engine:
        (layers,) = engine.call(bases)
        assert [name for name, *_ in layers] == ["rotary_emb.inv_freq"] * 30
        for _, gain, means, *_ in layers:
            assert gain.std() > 0.05 and not torch.allclose(means[0], means[1], atol=0.05)
        assert "Paris" in engine.call(chat, "What is the capital of France?")
