"""The loads and their arithmetic, on a model of a server's queue and on a tiny CPU server."""

from collections import deque
from dataclasses import replace

import pytest

import serving
from harness import model_folder
from harness.engine import EngineError
from harness.server import Server
from harness.serving import with_tokenizer
from support import together
from vllm_overlay.cli.serving.measuring import measure
from vllm_overlay.cli.serving.schedule import Turn, tokens_left
from vllm_overlay.cli.serving.steady import (
    NeverSteadyError,
    RequestTiming,
    latency_figures,
    steady_figures,
    steady_window,
)
from vllm_overlay.cli.serving.traffic import Conversations, Histories, Load


def test_every_client_gets_the_same_tokens_and_the_first_answers_end_apart():
    load = Load(8, 40, 100, 250, shared=30)
    requests = [request for request, _ in load.requests(8, seed=0)]
    assert sum(request.expected_output_len for request in requests) == 8 * 250
    assert len({tuple(request.prompt[:30]) for request in requests}) == 1
    assert len({tuple(request.prompt[:46]) for request in requests}) == len(requests)
    assert all(50 <= request.prompt_len <= 90 for request in requests[8:])
    assert all(r.prompt_len + r.expected_output_len <= load.max_tokens for r in requests)
    firsts = [request.expected_output_len for request in requests[:8]]
    assert min(firsts) < 20 and max(firsts) > 80
    assert load.requests(8, seed=0) == load.requests(8, seed=0) != load.requests(8, seed=1)


def test_a_long_answer_is_met_under_way_more_often():
    assert sorted(tokens_left([100], 4)) == [13, 38, 63, 88]
    # Of 100 stages, 20 have at most 10 tokens left.
    assert sum(left <= 10 for left in tokens_left([10, 90], 100)) == 20


def test_only_the_steady_window_counts():
    # Two clients. The server is full at 2.5 s, has settled at 3 s, and one is done at 7 s.
    timings = [
        RequestTiming(0, [1, 2, 4], 5, 7),
        RequestTiming(0, [2.5, 4, 5, 7], 5, 10),
        RequestTiming(4, [4.5, 6.5, 16], 8, 3),
    ]
    assert steady_window(timings, 2, 2) == (3, 7)
    figures = steady_figures(timings, 3, 7)
    assert (figures["tokens_per_s"], figures["prompt_tokens_per_s"]) == ((3 + 9 + 2) / 4, 2)
    assert figures["mean_gap_ms"] == 1700
    assert latency_figures(timings[2:], 4, {})["first_token_ms"] == 500
    timings[0] = replace(timings[0], closes=True)
    with pytest.raises(NeverSteadyError):
        steady_window(timings, 2, 2)


def simulate(load, cache_tokens):
    """First come, first served, in steps of 2,048 tokens. A step costs by its work."""
    running = load.running(cache_tokens)
    unsent = deque(load.requests(running, 0))
    clock, timings, waiting, active = 0.0, [], deque(), []
    while unsent or waiting or active:
        while unsent and len(waiting) + len(active) < load.clients:
            request, closes = unsent.popleft()
            timings.append(
                RequestTiming(clock, [], request.prompt_len, request.expected_output_len, closes)
            )
            waiting.append([timings[-1], request.prompt_len])
        held = sum(timing.prompt + len(timing.outputs) for timing, _ in active)
        if waiting and held + waiting[0][1] <= cache_tokens:
            active.append(waiting.popleft())
        budget = 2048
        for entry in active:
            chunk = min(entry[1], budget)
            entry[1], budget = entry[1] - chunk, budget - chunk
        clock += 3e-3 + 2e-8 * held + 2e-5 * (2048 - budget)
        for timing, prompt_left in active:
            timing.outputs.extend([clock] * (not prompt_left))
        active = [entry for entry in active if len(entry[0].outputs) < entry[0].answer]
    return steady_figures(timings, *steady_window(timings, load.clients, running)), clock


@pytest.mark.parametrize("cache_tokens", [291_000, 548_000], ids=["some wait", "all fit"])
def test_a_short_run_gives_a_long_runs_figures(cache_tokens):
    load = Load(48, 8000, 1024, 900)
    short, seconds = simulate(load, cache_tokens)
    long, _ = simulate(replace(load, tokens_per_client=9000), cache_tokens)
    print(short, long, seconds)
    assert short["tokens_per_s"] == pytest.approx(long["tokens_per_s"], rel=0.03)
    assert short["decoding"] == pytest.approx(min(48, cache_tokens / 8512), rel=0.06)
    assert short["steady_s"] > 0.4 * seconds


def test_a_run_that_ends_within_its_first_backlog_of_prompts_is_refused():
    """Its rate would be far too low. `compare` gives a client at least 2 answers, by default 16."""
    load = Load(32, 8000, 120, 2 * 120)
    with pytest.raises(NeverSteadyError):
        simulate(load, 10**6)
    default, long = (simulate(replace(load, tokens_per_client=120 * n), 10**6)[0] for n in (16, 80))
    assert default["tokens_per_s"] == pytest.approx(long["tokens_per_s"], rel=0.02)


def test_a_conversation_grows_by_the_servers_answers_and_is_then_replaced():
    traffic = Conversations(1, 1, 40, 10, 6, turns=3, tokens_per_client=60, spread=0)
    histories, prompts = Histories(traffic, seed=0), []
    for _ in range(4):
        prompts.append((asked := histories.ask(Turn(6))).tokens)
        histories.answer(asked, [1] * 6)
    assert [len(prompt) for prompt in prompts] == [50, 66, 82, 50]
    assert prompts[2][:72] == prompts[1] + [1] * 6 and prompts[3][:8] != prompts[0][:8]
    assert len(prompts[2]) + 6 == traffic.max_tokens
    ages = [history.turns for history in Histories(replace(traffic, conversations=6), 0).idle]
    assert sorted(ages) == [0, 0, 1, 1, 2, 2]


@pytest.mark.slow
def test_upstreams_client_measures_a_server(tmp_path, monkeypatch):
    small, arguments = together.prepare(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    model = with_tokenizer(model_folder(tmp_path, small, vocab_size=4096), tmp_path / "served")
    arguments |= {"skip_tokenizer_init": False, "use_replayssm": True}
    with Server(model, **arguments) as server:
        figures = measure(server, Load(2, 8, 3, 9))
        assert server.metric("vllm:generation_tokens_total") == 18
        with pytest.raises(
            EngineError, match=r"failed \d of 7 requests \(Bad Request.*max-model-len"
        ):
            measure(server, Load(2, 500, 3, 9))
        with pytest.raises(EngineError, match=r"status 400.*maximum context length"):
            measure(server, Conversations(2, 4, 500, 2, 3, 2, 9))
    assert 0 < figures["tokens_per_s"] * figures["steady_s"] <= 18


@pytest.mark.slow
def test_a_comparison_sends_each_load_to_each_server(tmp_path, monkeypatch):
    small, arguments = together.prepare(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    model = model_folder(tmp_path, small, vocab_size=4096)
    arguments |= {"max_model_len": 32, "use_replayssm": True}
    first, second = Load(2, 8, 3, 9), Load(1, 9, 3, 9)
    servers = {"large": arguments, "small": arguments | {"num_gpu_blocks_override": 20}}
    rows = serving.compare(serving.Contest(model, servers, (first, second)))["rows"]
    found = [(row["load"], row["server"]) for row in rows]
    assert found == [(load.name, name) for load in (first, second) for name in servers]
    assert rows[0]["cache_tokens"] != rows[1]["cache_tokens"] == rows[3]["cache_tokens"]
    assert all(row["tokens_per_s"] > 0 for row in rows)
