"""Our KV cache manager in vLLM's real schedulers, under random traffic and with no model."""

import random

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.request import Request, RequestStatus

from support.scheduling import BLOCK, DRAFTS, UNIT, RecoverSSMTraffic, share_not_skipped
from vllm_overlay.recoverssm.ending import Ending

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
EOS = 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("caching", "retention"), [(True, 0), (True, None), (False, 0)])
def test_skipping_settled_requests_changes_no_block(make_model, is_async, caching, retention):
    model = make_model(caching, BLOCK, max_model_len=1024)
    ours, stock = (
        RecoverSSMTraffic(model, is_async, blocks=30, retention=retention) for _ in range(2)
    )
    stock.manager.acts_at_boundaries = False
    assert share_not_skipped(ours, stock, 2000) < 0.5


@pytest.mark.parametrize("is_async", [False, True])
def test_a_next_turn_recomputes_at_most_a_fold_of_its_history(make_model, is_async):
    traffic, draw = (
        RecoverSSMTraffic(make_model(True, BLOCK, max_model_len=2048), is_async, rings=2),
        random.Random(0),
    )
    history = []
    for turn in range(20):
        question = draw.choices(range(2, 9), k=draw.randint(1, 40))
        before = len(history)
        history = traffic.answer(str(turn), history + question, draw.randint(1, 70))
        assert before - traffic.cached[str(turn)] <= (32 if before % BLOCK else BLOCK)


def test_a_turn_that_drops_the_answer_still_hits_the_prompts_tail(make_model):
    traffic, prompt = RecoverSSMTraffic(make_model(True, BLOCK), True, rings=2), [2, 3] * 45
    traffic.answer("first", prompt, 30)
    traffic.answer("second", [*prompt, *[9] * 30], 30)
    assert traffic.cached["second"] == 80


@pytest.mark.parametrize("earlier", [0, 20, 70], ids=["new", "after a hit", "inside its block"])
def test_a_prompt_that_differs_near_its_end_hits_its_last_whole_block(make_model, earlier):
    traffic, document = RecoverSSMTraffic(make_model(True, BLOCK), True, rings=2), [2, 3] * 66
    traffic.answer("earlier", [*document[:earlier], 4], 1)
    traffic.answer("first", [*document, *[5] * 16], 30)
    traffic.answer("second", [*document, *[6] * 16], 30)
    assert traffic.cached["second"] == 2 * BLOCK


@pytest.mark.parametrize("is_async", [False, True])
def test_no_prompt_hits_less_than_with_whole_blocks(make_model, is_async):
    model, draw = make_model(True, BLOCK, max_model_len=1024), random.Random(0)
    stock, ours = (RecoverSSMTraffic(model, is_async, 2000, 2, unit=unit) for unit in (BLOCK, UNIT))
    histories = [[]]
    for name in map(str, range(150)):
        earlier = draw.choice(histories[-12:])[:600]
        kept = len(earlier) - draw.choice([0, 0, 1, 3, 20, 50, 200])
        prompt = earlier[: max(0, kept)] + draw.choices(range(2, 9), k=draw.randint(1, 150))
        tokens = draw.choice([1, 5, 30, 100])
        histories += [prompt, ours.answer(name, prompt, tokens)]
        assert stock.answer(name, prompt, tokens) == histories[-1]
    assert [name for name in ours.cached if ours.cached[name] < stock.cached[name]] == []
    assert any(ours.cached[name] > stock.cached[name] for name in ours.cached)


def test_a_prefill_that_is_taken_back_leaves_no_state(make_model):
    """As when priority scheduling preempts a request in the step that has scheduled it."""
    traffic = RecoverSSMTraffic(make_model(True, BLOCK), True)
    request = traffic.add("first", [2] * 90, 9)
    traffic.manager.new_step_starts()
    assert traffic.manager.allocate_slots(request, 90)
    assert traffic.manager.get_num_cached_tokens(request) == 80
    traffic.manager.free(request)
    assert traffic.manager.get_num_cached_tokens(request) == 0


def test_an_aborted_request_and_one_without_a_ring_leave_no_end_state(make_model):
    traffic = RecoverSSMTraffic(make_model(True, BLOCK), True, rings=1)
    aborted = traffic.add("aborted", [2] * 20, 99)
    ringless = traffic.answer("ringless", [3] * 20, 30)
    assert aborted.ending and aborted.num_tokens > 33
    traffic.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
    for name, history in (("a", [*aborted.all_token_ids][:63]), ("b", ringless)):
        traffic.answer(name, history, 1)
        assert traffic.cached[name] == 16


def test_a_session_gets_no_drafts(make_model):
    traffic = RecoverSSMTraffic(make_model(True, BLOCK), False)
    traffic.add("session", [2] * 5, 9, resumable=True)
    traffic.add("other", [3] * 5, 9)
    traffic.step()
    assert traffic.step().num_scheduled_tokens == {"session": 1, "other": 1 + DRAFTS}


def test_vllm_stops_a_request_wherever_its_ending_does():
    """Otherwise the commit would stop one that goes on."""
    draw, stops = random.Random(0), 0
    for _ in range(500):
        most = draw.randint(1, 40)
        parameters = SamplingParams(
            max_tokens=most, min_tokens=draw.randint(0, most), ignore_eos=draw.random() < 0.3,
            stop_token_ids=draw.sample(range(2, 200), draw.choice([0, 2, 20])),
        )  # fmt: skip
        parameters.update_from_generation_config({"eos_token_id": [EOS, 5]}, EOS)
        request, limit = Request("", [2] * 9, parameters, None), draw.randint(11, 60)
        ending, stopped = Ending.of(request, limit, BLOCK), False
        while not stopped:
            request.append_output_token_ids(token := draw.randrange(200))
            stopped = check_stop(request, limit)
            ends = token in ending.stop_tokens or request.num_tokens >= ending.max_length
            assert stopped or not ends
        stops += ends
    assert stops > 400
