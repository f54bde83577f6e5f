"""The serving benchmark's load and its arithmetic, and the whole of it on a tiny CPU server."""

import pytest

from harness.server import Server
from harness.serving import Load, measure, steady_figures, with_tokenizer
from support import together
from support.configs import model_folder


def test_every_client_gets_the_same_tokens_and_the_first_answers_end_apart():
    load = Load(8, 40, 100, 250, shared=30)
    requests = load.requests(seed=0)
    assert sum(answer for _, answer in requests) == 8 * 250
    assert len({tuple(prompt[:30]) for prompt, _ in requests}) == 1
    assert all(50 <= len(prompt) <= 90 for prompt, _ in requests)
    firsts = [answer for _, answer in requests[:8]]
    assert min(firsts) < 20 and max(firsts) > 50
    assert requests == load.requests(seed=0) != load.requests(seed=1)


def test_only_the_steady_spell_counts():
    # Two clients. The load is steady from 2 s, the later first token, to 6 s, when one is done.
    result = {
        "start_times": [0, 0, 3],
        "ttfts": [1, 2, 0.5],
        "itls": [[1, 1], [1, 1, 2], [2.5, 9]],
        "output_lens": [7, 10, 3],
    }
    figures = steady_figures(result, 2, [(1, 0), (3, 40), (5, 80), (9, 0)])
    assert (figures["steady_s"], figures["tokens_per_s"]) == (4, (3 + 9 + 2) / 4)
    assert (figures["first_token_ms"], figures["mean_gap_ms"]) == (500, 1500)
    assert figures["gpu_busy"] == 0.6


@pytest.mark.slow
def test_upstreams_client_measures_a_server(tmp_path, monkeypatch):
    small, arguments = together.prepare(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    model = with_tokenizer(model_folder(tmp_path, small, vocab_size=4096), tmp_path / "served")
    arguments |= {"skip_tokenizer_init": False, "use_replayssm": True}
    with Server(model, **arguments) as server:
        figures = measure(server, model, Load(2, 8, 3, 9))
        assert server.metric("vllm:generation_tokens_total") == 18
    assert 0 < figures["tokens_per_s"] * figures["steady_s"] <= 18
