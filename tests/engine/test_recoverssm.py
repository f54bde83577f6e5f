"""RecoverSSM in the real engine, with its default graphs."""

from contextlib import ExitStack

import pytest

from harness import model_folder
from harness.decoding import Answer, counter, distance, generate, random_prompts, rescore
from harness.engine import UPSTREAMS_RING, Engine
from harness.server import Server
from support.drafters import drafter

pytestmark = pytest.mark.gpu

# With so few tokens, drafts from untrained weights are sometimes right.
FEW_TOKENS = 16
OURS = {"use_replayssm": True}
NARROW_GRAPHS = {"compilation_config": {"max_prefill_cudagraph_capture_tokens": 64}}
DS_LAYOUT = {"environment": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}}
FEW_WARM_UPS = {"environment": {"VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME": "1"}}
FLASHINFER = {"gdn_prefill_backend": "flashinfer", "max_num_batched_tokens": 1024}
NO_PREFIX_CACHE = {"enable_prefix_caching": False}
HEADS_OF_80 = {"mamba_num_heads": 96, "mamba_head_dim": 80}
COMMON = {
    "disable_log_stats": False,
    "max_num_seqs": 12,
    "max_num_batched_tokens": 256,  # Prompts are chunked, and share steps with drafts.
    "kv_cache_memory_bytes": 2**30,
}


def drafts(method, count=3, accept=None):
    config = {"method": method, "num_speculative_tokens": count}
    if method == "ngram":
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 3}
    if accept:
        config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": accept}
    return {"speculative_config": config}


# These are held against their own prefill, so their drafts may be accepted at random.
RESCORED = {
    "qwen3_5": (
        "qwen3_5",
        drafts("mtp", 8, accept=4) | DS_LAYOUT | {"num_gpu_blocks_override": 40},
    ),
    "qwen4_exp": ("qwen4_exp", drafts("mtp", accept=2.5) | {"max_num_batched_tokens": 1024}),
    "qwen4_exp-ngram": (
        "qwen4_exp",
        drafts("ngram", accept=2.5) | DS_LAYOUT | NO_PREFIX_CACHE | NARROW_GRAPHS,
    ),
    "qwen3_next": (
        "qwen3_next",
        drafts("mtp", 1, accept=1.6) | FEW_WARM_UPS | {"async_scheduling": False},
    ),
    "flashinfer": ("qwen3_5", drafts("mtp", accept=2.5) | FLASHINFER | NARROW_GRAPHS),
    "suffix": ("qwen3_5", drafts("suffix", 15, accept=6) | NARROW_GRAPHS),
    "eagle3": ("qwen3_5", drafts("eagle3", 4, accept=3) | NARROW_GRAPHS),
    "eagle": ("qwen3_5", drafts("eagle", 2, accept=2) | NARROW_GRAPHS),
    "dflash": ("qwen3_5", drafts("dflash", 15, accept=6) | NARROW_GRAPHS),
    "dspark": ("qwen3_5", drafts("dspark", 7, accept=4) | NARROW_GRAPHS),
    "draft_model": ("qwen3_5", drafts("draft_model", 2, accept=2) | NARROW_GRAPHS),
    # With the head size of Nemotron 3 Nano 4B.
    "nemotron_h": ("nemotron_h", drafts("mtp", accept=2.5) | {"hf_overrides": HEADS_OF_80}),
    "nemotron_h-plain": ("nemotron_h", NO_PREFIX_CACHE | NARROW_GRAPHS),
    "granite_h": ("granite_h", drafts("ngram", accept=2.5) | {"max_num_batched_tokens": 1024}),
    "granite_h-plain": ("granite_h", {"max_num_batched_tokens": 1024} | DS_LAYOUT),
    "falcon_h1": ("falcon_h1", drafts("ngram", 7, accept=4) | NARROW_GRAPHS),
    "lfm2": ("lfm2", drafts("ngram", accept=2.5) | NARROW_GRAPHS),
    "lfm2-plain": ("lfm2", {}),
}
UPSTREAMS = {"switched": ("qwen3_5", drafts("mtp", accept=2.5) | UPSTREAMS_RING | NARROW_GRAPHS)}
SERVED = {"qwen3_5-served": ("qwen3_5", drafts("mtp", accept=2.5))}
# Mean logprob gap between a right decode and a prefill, with room for bf16 and expert routing.
PREFILL_GAP = 0.02


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """Those that the selected tests name, started side by side."""
    folder = tmp_path_factory.mktemp("models")
    own = [item for item in request.session.items if item.module is request.module]
    with ExitStack() as stack:

        def start(name):
            model, arguments = (RESCORED | UPSTREAMS | SERVED)[name]
            if speculation := arguments.get("speculative_config"):
                speculation = speculation | drafter(folder, speculation["method"], FEW_TOKENS)
            arguments = COMMON | arguments | {"speculative_config": speculation} | OURS
            path = model_folder(folder, model, vocab_size=FEW_TOKENS)
            return stack.enter_context((Server if name in SERVED else Engine)(path, **arguments))

        yield {name: start(name) for name in {item.callspec.params["name"] for item in own}}


def prompts_of(lengths, seed=0):
    return random_prompts(lengths, seed, FEW_TOKENS)


def block_size(llm):
    return llm.llm_engine.vllm_config.cache_config.mamba_block_size


def layer_backends(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {layer.get_attn_backend().get_name() for layer in layers if hasattr(layer, "mamba_type")}


def replays_full_graphs(llm):
    return llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()


def gap_to_prefill(llm, prompts, tokens):
    answers = generate(llm, prompts, tokens)
    return distance(rescore(llm, prompts, answers), answers)


def gap_without(llm, name, prompts):
    """The same, without one of the commit's launches."""
    from vllm_overlay.recoverssm.ops import commit

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(commit, name, lambda *_: None)
        gap = gap_to_prefill(llm, prompts, 48)
    llm.reset_prefix_cache()
    return gap


def eager_layer_calls(llm, prompts):
    """How often a recurrent layer's Python runs while these are answered."""
    from vllm_overlay.recoverssm.launches import Launches

    calls, choose = [], Launches.choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launches, "choose", lambda *args: calls.append(1) or choose(*args))
        generate(llm, prompts, 24)
    return len(calls)


@pytest.mark.parametrize("name", RESCORED)
def test_decoding_agrees_with_a_prefill(engines, name):
    gap = engines[name].call(gap_to_prefill, prompts_of([1, 3, 257, *range(30, 570, 40)]), 128)
    print(f"{name}: {gap}")
    assert gap.mean < PREFILL_GAP
    if "speculative_config" in RESCORED[name][1]:
        assert engines[name].call(counter, "vllm:spec_decode_num_accepted_tokens") > 20
    assert engines[name].call(replays_full_graphs)
    assert all(backend.endswith("RECOVERSSM") for backend in engines[name].call(layer_backends))


@pytest.mark.parametrize("name", UPSTREAMS)
def test_the_switch_serves_with_upstreams_ring(engines, name):
    gap = engines[name].call(gap_to_prefill, prompts_of([1, 257, *range(30, 570, 80)]), 64)
    assert gap.mean < PREFILL_GAP
    assert engines[name].call(layer_backends) == {"GDN_ATTN"}
    assert "Upstream's ReplaySSM takes" in engines[name].log.read_text()


@pytest.mark.parametrize(
    ("name", "covered"),
    [
        *((name, True) for name in ("qwen4_exp", "nemotron_h", "granite_h-plain", "lfm2-plain")),
        *((name, False) for name in ("qwen4_exp-ngram", "nemotron_h-plain")),
    ],
)
def test_mixed_steps_run_in_graphs_up_to_the_captured_sizes(engines, name, covered):
    calls = engines[name].call(eager_layer_calls, prompts_of(range(30, 600, 30), seed=7))
    assert (calls == 0) == covered


@pytest.mark.parametrize(
    ("name", "launch"),
    [
        ("qwen3_5", "commit_ssm_states"),
        ("qwen4_exp", "commit_conv_states"),
        ("nemotron_h-plain", "commit_ssm_states"),
        ("lfm2", "commit_conv_states"),
    ],
)
def test_that_agreement_needs_the_commit(engines, name, launch):
    gap = engines[name].call(gap_without, launch, prompts_of([40] * 8, seed=1))
    print(f"{name} without {launch}: {gap}")
    assert gap.mean > 2 * PREFILL_GAP


@pytest.mark.parametrize("name", ["qwen3_next", "nemotron_h-plain"])
def test_a_thousand_steps(engines, name):
    gap = engines[name].call(gap_to_prefill, prompts_of([9, 30], seed=2), 1900)
    print(gap)
    assert gap.mean < PREFILL_GAP


@pytest.mark.parametrize("name", ["qwen3_5"])
def test_preemption(engines, name):
    engine = engines[name]
    before = engine.call(counter, "vllm:num_preemptions")
    gap = engine.call(gap_to_prefill, prompts_of([engine.call(block_size) - 90] * 12, seed=3), 200)
    print(gap)
    assert engine.call(counter, "vllm:num_preemptions") > before
    assert gap.mean < PREFILL_GAP


@pytest.mark.parametrize("name", ["flashinfer", "qwen4_exp", "granite_h", "granite_h-plain"])
def test_a_prefix_hit_on_a_boundary_that_drafts_crossed(engines, name):
    """These caches have room. In a full one, such a state is the first to go."""
    engine = engines[name]
    boundary = engine.call(block_size)
    prompts = prompts_of([boundary - 20 - i for i in range(3)], seed=4)
    first = engine.call(generate, prompts, 60)
    prompts = [
        (p + answer.tokens)[: boundary + 3] for p, answer in zip(prompts, first, strict=True)
    ]
    answers = engine.call(generate, prompts, 8)
    gap = distance(engine.call(rescore, prompts, answers), answers)
    print(f"{name}: {gap}")
    assert [answer.cached_tokens for answer in answers] == [boundary] * 3
    assert gap.mean < PREFILL_GAP


@pytest.mark.parametrize(
    ("name", "in_a_graph"), [("qwen4_exp", True), ("flashinfer", False), ("granite_h", True)]
)
def test_a_prefix_hit_on_a_prefills_checkpoint(engines, name, in_a_graph):
    engine = engines[name]
    boundary = engine.call(block_size)
    (first,) = prompts_of([boundary + 40], seed=8)
    assert (engine.call(eager_layer_calls, [first]) == 0) == in_a_graph
    prompts = [first[: boundary + 5] + rest for rest in prompts_of([2, 30], seed=9)]
    answers = engine.call(generate, prompts, 24)
    gap = distance(engine.call(rescore, prompts, answers), answers)
    print(f"{name}, blocks of {boundary}: {gap}")
    assert [answer.cached_tokens for answer in answers] == [boundary] * 2
    assert gap.mean < PREFILL_GAP


def gap_with_one_token_chunks(llm, prompts):
    with pytest.MonkeyPatch.context() as patch:
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        patch.setattr(scheduler, "max_num_scheduled_tokens", 1)
        answers = generate(llm, prompts, 1)
    return distance(rescore(llm, prompts, answers), answers)


@pytest.mark.parametrize("name", ["qwen4_exp-ngram", "nemotron_h-plain"])
def test_prompt_chunks_of_one_token_reach_the_state(engines, name):
    # They verify, and sample nothing.
    gap = engines[name].call(gap_with_one_token_chunks, prompts_of([6, 13, 20], seed=6))
    print(gap)
    assert gap.mean < PREFILL_GAP


@pytest.mark.parametrize("name", SERVED)
def test_vllm_serve(engines, name):
    server, prompts = engines[name], prompts_of([5, 100, 300], seed=5)
    options = {"temperature": 0, "ignore_eos": True, "logprobs": 16}
    answers = server.complete({"prompt": prompts, "max_tokens": 64, **options})
    # Each answer's last token again, from a prefill that no cached block serves.
    contexts = [p + answer.tokens[:-1] for p, answer in zip(prompts, answers, strict=True)]
    again = server.complete({"prompt": contexts, "max_tokens": 1, "cache_salt": "new", **options})
    gap = distance(again, [Answer(a.tokens[-1:], a.logprobs[-1:]) for a in answers])
    print(f"{name}: {gap}")
    assert gap.mean < PREFILL_GAP
    assert "verify with RecoverSSM" in server.log.read_text()
