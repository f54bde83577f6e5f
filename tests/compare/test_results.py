"""The arithmetic of the quality figures, and how results are shown."""

from xml.etree import ElementTree

import pytest
import torch

from vllm_overlay.cli.compare import report
from vllm_overlay.cli.compare.quality import kl_divergence, positions_in
from vllm_overlay.cli.compare.recall import RecallText
from vllm_overlay.cli.serving.server import errors_in


def test_the_kl_is_exact_over_all_tokens_and_a_lower_bound_over_the_likeliest():
    torch.manual_seed(0)
    logits = 4 * torch.randn(500, dtype=torch.float64)
    p, q = logits.log_softmax(0), (logits + 0.3 * torch.randn(500)).log_softmax(0)
    whole, found = (p.exp() * (p - q)).sum().item(), dict(enumerate(q.tolist()))
    assert kl_divergence(dict(enumerate(p.tolist())), found) == pytest.approx(whole)
    top = {token: p[token].item() for token in p.topk(20).indices.tolist()}
    assert 0.8 * whole < kl_divergence(top, found) < whole
    assert kl_divergence(top, top) == 0
    # All the probability has gone to tokens that are not listed.
    assert kl_divergence(top, dict.fromkeys(top, -12.0)) > 8


def test_a_recall_text_fills_the_context_and_repeats_its_first_list():
    def encode(text):
        return list(text.encode())

    assert RecallText.within(encode, [1], [0] * 9000, 600) is None
    for context, entries in ((1000, 4), (8000, 32)):
        text = RecallText.within(encode, [1], [0] * 9000, context)
        assert len(text.tokens) == context and len(text.items) == 3 * entries
        first_list = bytes(text.tokens[: text.tokens.index(0)])
        values = [bytes(text.tokens[i] for i in item.places) for item in text.items]
        assert all(len(value) == 7 and first_list.count(value) == 1 for value in values)
        assert values != sorted(values, key=first_list.index)
        assert text.items[0].places[0] - len(first_list) > context / 3


def test_positions_cover_a_long_text_and_each_has_a_context():
    positions = positions_in(range(10, 10_010), [1], 101, 256)
    assert len({position.token for position in positions}) == 256
    assert all(p.sequence[0] == 1 and 25 <= p.index < len(p.sequence) == 101 for p in positions)
    assert len({p.sequence[1] for p in positions}) == 4 and positions[-1].token > 8000
    short = positions_in(range(400), [], 8192, 1024)
    assert [position.token for position in short] == list(range(100, 400))


def results(**ours):
    stock = {"tokens_per_s": 1000.0, "requests": 12, "kl": 0.0, "preemptions": 0}
    return {"model": "a&b", "traffic": "2 clients", "servers": {"stock": stock, "ours": ours}}


def test_the_table_shows_what_was_measured_even_of_one_server():
    lines = report.table(results(tokens_per_s=1500.0, kl=0.0123)).splitlines()
    assert lines[1].split()[-3:] == ["1,000", "1,500", "1.50x"]
    assert lines[3].split()[-2:] == ["0.0000", "0.0123"]
    assert "only 12 requests" in lines[-1]
    assert report.table(results()).splitlines()[1].split()[-2:] == ["1,000", "-"]


def test_the_charts_bars_are_to_scale():
    chart = ElementTree.fromstring(report.chart(results(tokens_per_s=2000.0, kl=0.0)))
    widths = [float(bar.get("width")) for bar in chart.findall("{*}rect")[1:]]
    assert widths == [140, 280, 0, 0]
    assert {"a&b", "2.00x", "2,000 ours"} <= {text.text for text in chart.findall("{*}text")}


def test_the_engines_own_error_is_found_in_a_log():
    engine = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] "
    log = f"""{engine}Traceback (most recent call last):
{engine}    raise ValueError(
{engine}ValueError: No room.
(EngineCore pid=7) ValueError: No room.
(APIServer pid=5) INFO 01-02 03:04:06 [a.py:1] Stopping
(APIServer pid=5) pydantic.ValidationError: 1 validation error
(APIServer pid=5) size
(APIServer pid=5)   Input should be a number
"""
    assert errors_in(log) == [
        "ValueError: No room.",
        "pydantic.ValidationError: 1 validation error\nsize\n  Input should be a number",
    ]
