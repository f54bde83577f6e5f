"""The real engine, on either device, against Transformers in float32."""

import pytest

from harness import ranks
from harness.decoding import counter, generate, random_prompts
from support import dotcache_models, pair_models
from support.dotcache_models import ON_GPU

pytestmark = pytest.mark.slow

ROUNDING = 0.02
OURS = {"use_replayssm": True, "kv_cache_dtype": "auto", "disable_log_stats": False}
# The last prompt's second chunk has one token. Beside another request, it joins a decode.
STEP_TOKENS = 64
PROMPTS = random_prompts([1, 9, STEP_TOKENS + 1], vocabulary=pair_models.VOCABULARY)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    layers = {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    return pair_models.for_text(tmp_path_factory.mktemp("model"), hybrid=True, **layers)


@pytest.mark.parametrize("stages", [1, 2])
def test_without_drafts(model, tmp_path, stages):
    arguments = OURS | {"max_num_batched_tokens": STEP_TOKENS}
    if stages == 2:  # The first rank does not sample.
        arguments |= {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"}
        arguments |= ranks.arguments(pipeline=2) if ON_GPU else {}
    with dotcache_models.start(model.path, tmp_path, **arguments) as engine:
        answers = engine.call(generate, PROMPTS[2:], 4) + engine.call(generate, PROMPTS[:2], 20)
        answers += engine.call(generate, mixed := [PROMPTS[1], PROMPTS[2][::-1]], 4)
        assert engine.call(counter, "vllm:recoverssm_commits") > 0
    assert model.gap([*PROMPTS[2:], *PROMPTS[:2], *mixed], answers) < ROUNDING
