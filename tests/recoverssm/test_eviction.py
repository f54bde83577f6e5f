"""Chats on a cache that is full, as a server's always is. Stock's hits end at whole blocks."""

import random

import pytest
import torch

from support.scheduling import UNIT, RecoverSSMTraffic
from vllm_overlay.cli.serving.traffic import Conversations, Histories

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
BLOCK = 256


@pytest.fixture
def make_traffic(make_model):
    model = make_model(True, BLOCK, max_model_len=4096)

    def make(blocks, unit=UNIT):
        return RecoverSSMTraffic(
            model, True, blocks, rings=64 * (unit == UNIT), unit=unit, block=BLOCK
        )

    return make


def recomputed_a_turn(traffic, chats, repeats_answers):
    histories, turns = Histories(chats, 0), enumerate(chats.schedule(chats.clients))
    running, missed = {}, []
    while True:
        while len(running) < chats.clients and (turn := next(turns, None)):
            asked = histories.ask(turn[1])
            running[traffic.add(str(turn[0]), asked.tokens, turn[1].answer)] = asked
        if not running:
            return sum(later := missed[len(missed) // 3 :]) / len(later)
        traffic.step()
        for request in [request for request in running if request.is_finished()]:
            asked, answer = running.pop(request), [*request.output_token_ids]
            histories.answer(asked, answer if repeats_answers else [9] * len(answer))
            missed.append(len(asked.tokens) - traffic.cached[request.request_id])


@pytest.mark.parametrize("repeats_answers", [True, False])
@pytest.mark.parametrize(
    ("clients", "count", "blocks"), [(4, 24, 210), (16, 16, 180)], ids=["idle", "busy"]
)
def test_chats_recompute_less_than_on_stock(make_traffic, clients, count, blocks, repeats_answers):
    chats = Conversations(clients, count, 130, 45, 90, 10, 27000 // clients)
    ours, stock = (
        recomputed_a_turn(make_traffic(blocks, unit), chats, repeats_answers)
        for unit in (UNIT, BLOCK)
    )
    assert ours < stock


def chat(traffic, turns):
    """Each turn's prompt, and the whole history."""
    draw, prompts, history = random.Random(0), [], []
    for turn in range(turns):
        prompts.append(history + draw.choices(range(2, 9), k=70))
        history = traffic.answer(f"turn {turn}", prompts[-1], 50)
    return prompts, history


def evict(traffic, all_but):
    pool = traffic.manager.block_pool
    pool.free_blocks(pool.get_new_blocks(pool.get_num_free_blocks() - all_but))


@pytest.mark.parametrize("edits", [False, True])
def test_a_chat_needs_only_its_attention_blocks_and_two_states(make_traffic, edits):
    """The second state is for a question that is edited."""
    traffic = make_traffic(100)
    prompts, history = chat(traffic, 7)
    evict(traffic, all_but=-(-len(history) // BLOCK) + 2 * 2)
    earlier = prompts[-1][:-70] if edits else history
    request = traffic.add("next", [*earlier, *[9] * 20], 1)
    assert len(earlier) - traffic.manager.get_num_cached_tokens(request) <= 32


def test_a_history_that_several_requests_extend_keeps_its_state(make_traffic):
    traffic = make_traffic(100)
    _, history = chat(traffic, 2)
    branches = [traffic.answer(f"branch {n}", [*history, *[9 + n] * 40], 40) for n in range(2)]
    for turn in range(2):
        branches[0] = traffic.answer(f"further {turn}", [*branches[0], *[2] * 40], 40)
    evict(traffic, all_but=14)
    request = traffic.add("third branch", [*history, *[20] * 40], 1)
    assert len(history) - traffic.manager.get_num_cached_tokens(request) <= 32


@pytest.mark.parametrize(("beyond", "is_hit"), [(12, True), (49, False)])
def test_a_full_cache_gives_up_a_state_inside_an_answer_first(make_traffic, beyond, is_hit):
    """The answer crosses a block's end. Within 16 tokens of it, that is its end state."""
    traffic, draw = make_traffic(40), random.Random(0)
    for name in range(12):
        traffic.answer(f"earlier {name}", draw.choices(range(2, 9), k=300), 20)
    history = traffic.answer("first", draw.choices(range(2, 9), k=BLOCK - 21), 21 + beyond)
    traffic.answer("another", draw.choices(range(2, 9), k=100), 20)
    request = traffic.add("branch", history[: BLOCK + 3], 1)
    assert (traffic.manager.get_num_cached_tokens(request) == BLOCK) == is_hit
