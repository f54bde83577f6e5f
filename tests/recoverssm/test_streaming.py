"""Streaming input in the real engine: each turn goes on from the page that the last one left."""

import pytest

from harness.decoding import Answer, distance, random_prompts, rescore
from harness.engine import Engine
from support import together

pytestmark = pytest.mark.slow


def gap_of_the_second_turn(llm, turns, tokens, may_wait):
    from vllm import SamplingParams

    engine, context = llm.llm_engine, []
    options = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=8)
    slots = llm.collective_rpc(lambda worker: worker.model_runner.model_state.slots)[0]
    add = type(slots).add
    if may_wait:  # As if the worker did not know that the request streams.
        slots.add = lambda *args, **_: add(slots, *args, may_wait=True)
    for turn in turns:
        request = engine.input_processor.process_inputs(
            f"session-{may_wait}",
            {"prompt_token_ids": turn},
            options,
            ("generate",),
            resumable=True,
        )
        engine.engine_core.add_request(request)
        answer, done, context = Answer([], []), False, context + turn
        while not done:
            for output in engine.engine_core.get_output().outputs:
                answer.tokens.extend(output.new_token_ids)
                ids, values = output.new_logprobs[:2]
                answer.logprobs.extend(map(dict, map(zip, ids.tolist(), values.tolist())))
                done = output.finish_reason is not None
        prompt, context = context, context + answer.tokens[:-1]
    engine.engine_core.abort_requests([request.request_id])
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
