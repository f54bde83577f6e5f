"""The real engine, on either device, against Transformers in float32."""

import pytest

from harness import ranks
from harness.decoding import Answer, _greedy, _plain, counter, generate, random_prompts
from support import dotcache_models, pair_models
from support.dotcache_models import ON_GPU

pytestmark = pytest.mark.slow

ROUNDING = 0.02
OURS = {"use_replayssm": True, "kv_cache_dtype": "auto", "disable_log_stats": False}
_ACCEPTANCE = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3, **_ACCEPTANCE}}
# The last prompt's second chunk has one token. Beside another request, it joins a decode.
STEP_TOKENS = 64
PROMPTS = random_prompts([1, 9, STEP_TOKENS + 1], vocabulary=pair_models.VOCABULARY)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    layers = {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    return pair_models.for_text(tmp_path_factory.mktemp("model"), hybrid=True, **layers)


@pytest.mark.parametrize(
    ("stages", "drafts"),
    [
        pytest.param(1, {}, id="one"),
        pytest.param(2, {}, id="two"),
        # vLLM needs async scheduling for these, which it has only on a GPU.
        pytest.param(2, DRAFTS, id="two-drafts", marks=pytest.mark.gpu),
    ],
)
def test_pipeline_ranks_and_no_drafts(model, tmp_path, stages, drafts):
    arguments = OURS | drafts | {"max_num_batched_tokens": STEP_TOKENS}
    if stages == 2:  # The first rank does not sample.
        arguments |= {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"}
        arguments |= ranks.arguments(pipeline=2) if ON_GPU else {}
    with dotcache_models.start(model.path, tmp_path, **arguments) as engine:
        answers = engine.call(generate, PROMPTS[2:], 4) + engine.call(generate, PROMPTS[:2], 20)
        answers += engine.call(generate, mixed := [PROMPTS[1], PROMPTS[2][::-1]], 4)
        assert engine.call(counter, "vllm:recoverssm_commits") > 0
        assert not drafts or engine.call(counter, "vllm:spec_decode_num_accepted_tokens") > 5
    assert model.gap([*PROMPTS[2:], *PROMPTS[:2], *mixed], answers) < ROUNDING


def until_a_stop_token(llm, prompt):
    """Ten tokens stop an answer once it has 20 tokens, so steps run past its end."""
    parameters = _greedy(60, logprobs=8, min_tokens=20, stop_token_ids=[*range(2, 12)])
    (request,) = llm.generate({"prompt_token_ids": prompt}, parameters, use_tqdm=False)
    (output,) = request.outputs
    return Answer([*output.token_ids], _plain(output.logprobs), request.num_cached_tokens)


def test_a_prompt_that_differs_near_its_end_hits_its_last_whole_block(model, tmp_path):
    document, *questions = random_prompts([70, 20, 3], 1, pair_models.VOCABULARY)
    prompts = [document + question for question in questions]
    with dotcache_models.start(model.path, tmp_path, **OURS, block_size=64) as engine:
        answers = [engine.call(generate, [prompt], 2)[0] for prompt in prompts]
        block = engine.call(lambda llm: llm.llm_engine.vllm_config.cache_config.mamba_block_size)
    assert answers[1].cached_tokens == 70 // block * block
    assert model.gap(prompts, answers) < ROUNDING


@pytest.mark.parametrize("drafts", [{}, DRAFTS], ids=["plain", "drafts"])
def test_a_next_turn_goes_on_from_the_last_answer(model, tmp_path, drafts):
    """On a GPU, with async scheduling and offload."""
    arguments = (
        OURS | drafts | {"block_size": 256} | ({"kv_offloading_size": 0.25} if ON_GPU else {})
    )
    history, prompts, answers = [], [], []
    with dotcache_models.start(model.path, tmp_path, **arguments) as engine:
        for turn in range(24 if ON_GPU else 3):
            prompts.append(history + random_prompts([5 + turn], turn, pair_models.VOCABULARY)[0])
            if turn % 2:
                answers += engine.call(generate, prompts[-1:], 21 + turn)
            else:
                answers.append(engine.call(until_a_stop_token, prompts[-1]))
            if len(history) % 256:
                assert answers[-1].cached_tokens == (len(history) - 1) // 16 * 16
            history = prompts[-1] + answers[-1].tokens
    # A prefill's first token depends most on the state that it starts from.
    firsts = [Answer(answer.tokens[:2], answer.logprobs[:2]) for answer in answers]
    assert max(model.gap(prompts, answers), model.gap(prompts, firsts)) < ROUNDING
