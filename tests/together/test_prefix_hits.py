"""A hybrid's prefix hits end inside its blocks, and are as right as a prefill."""

from functools import partial

import pytest
from vllm.config import KVEventsConfig

from harness.decoding import generate, random_prompts
from support import dotcache_models, pair_models
from support.pairs import FEATURES

pytestmark = pytest.mark.slow

BLOCK, UNIT = 256, 64
SYSTEM, *QUESTIONS = random_prompts([70, 62, 61, 9], vocabulary=pair_models.VOCABULARY)
SSM, DOTCACHE = FEATURES["RecoverSSM"], FEATURES["DotCache"]
NO_DRAFTS = {"use_replayssm": True}
EVENTS = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return pair_models.for_text(tmp_path_factory.mktemp("model"), hybrid=True)


@pytest.fixture
def start(model, tmp_path):
    return partial(dotcache_models.start, model.path, tmp_path, block_size=BLOCK)


def ask(engine, prompt):
    (answer,) = engine.call(generate, [prompt], 4)
    return answer


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        (SSM.arguments | {"kv_cache_dtype": "auto"}, SSM.limit),
        (NO_DRAFTS | DOTCACHE.arguments, DOTCACHE.limit),
        (DOTCACHE.arguments, DOTCACHE.limit),
    ],
    ids=["RecoverSSM", "both", "DotCache"],
)
def test_a_next_turn_and_a_shared_prefix_hit(model, start, arguments, limit):
    prompts = [SYSTEM + question for question in QUESTIONS]
    with start(**arguments) as engine:
        answers = [ask(engine, prompt) for prompt in prompts]
        prompts.append(prompts[0] + answers[0].tokens + QUESTIONS[2])
        answers.append(ask(engine, prompts[-1]))
    # The second prompt shows what is shared, and leaves the state there for the third.
    assert [answer.cached_tokens for answer in answers] == [0, 0, UNIT, 2 * UNIT]
    assert model.gap(prompts[2:], answers[2:]) < limit


def unit_of(llm):
    return llm.collective_rpc(lambda worker: worker.cache_config.prefix_match_unit)[0]


@pytest.mark.parametrize(
    ("arguments", "unit"),
    [
        ({}, None),
        (NO_DRAFTS | {"prefix_match_unit": BLOCK}, BLOCK),
        (NO_DRAFTS | EVENTS, None),
    ],
    ids=["every feature off", "the user's unit", "KV events"],
)
def test_otherwise_the_unit_is_stocks(start, arguments, unit):
    with start(kv_cache_dtype="auto", **arguments) as engine:
        assert engine.call(unit_of) == unit
