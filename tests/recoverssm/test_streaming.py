"""Streaming input in the real engine: each turn goes on from the page that the last one left."""

import pytest

from harness.decoding import distance, random_prompts, rescore
from harness.engine import Engine
from support import together
from support.weight_updates import stream

pytestmark = pytest.mark.slow


def gap_of_the_second_turn(llm, turns, tokens, may_defer):
    context, session = [], f"session-{may_defer}"
    slots = llm.collective_rpc(lambda worker: worker.model_runner.model_state.slots)[0]
    add = type(slots).add
    if may_defer:  # As if the worker did not know that the request streams.
        slots.add = lambda *args, **_: add(slots, *args, may_defer=True)
    for turn in turns:
        prompt, answer = context + turn, stream(llm, turn, tokens, session)
        context = prompt + answer.tokens[:-1]
    llm.llm_engine.engine_core.abort_requests([session])
    return distance(rescore(llm, [prompt], [answer]), [answer])


def test_a_turn_sees_all_of_the_last_answer(tmp_path, monkeypatch):
    model, arguments = together.prepare(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # No draft is accepted, so no answer overshoots its length.
    never = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1}
    arguments["speculative_config"] |= never
    turns = random_prompts([3, 2], vocabulary=together.VOCABULARY)
    with Engine(model, use_replayssm=True, **arguments) as engine:
        right, lagging = (engine.call(gap_of_the_second_turn, turns, 8, w) for w in (False, True))
    print(right, lagging)
    assert right.mean < 0.02 and lagging.mean > 0.04
