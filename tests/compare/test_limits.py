"""Request rates, goodput, repeated runs and the limits by which a comparison passes."""

import argparse
import shlex
from dataclasses import asdict

import pytest
from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput
from vllm.benchmarks.serve import calculate_metrics

from vllm_overlay.cli import compare
from vllm_overlay.cli.compare import limits, report
from vllm_overlay.cli.serving.steady import RequestTiming, arrival_window, latency_figures
from vllm_overlay.cli.serving.traffic import Arrivals, Conversations, Load

TIMINGS = [
    RequestTiming(0, [0.1, 0.12, 0.14], 5, 3),
    RequestTiming(1, [1.6, 1.62], 5, 2),  # Its first token is late.
    RequestTiming(2, [2.1, 2.4], 5, 4),  # Three tokens come in one output.
    RequestTiming(3, [3.2], 5, 1),
    RequestTiming(4, [9.0, 9.01], 5, 2),
]


def options(line):
    compare.add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args(["model", *shlex.split(line)])


@pytest.mark.parametrize(
    ("slos", "good"),
    [({"ttft": 500}, 3), ({"tpot": 50}, 4), ({"ttft": 500, "tpot": 50}, 2), ({"e2el": 300}, 2)],
)
def test_goodput_is_that_of_vllm_bench_serve(slos, good):
    outputs = [
        RequestFuncOutput(
            success=True, ttft=t.outputs[0] - t.sent, latency=t.outputs[-1] - t.sent,
            output_tokens=t.answer, prompt_len=t.prompt, start_time=t.sent,
        )
        for t in TIMINGS
    ]  # fmt: skip
    requests = [SampleRequest("", t.prompt, t.answer) for t in TIMINGS]
    theirs, _ = calculate_metrics(requests, outputs, 10, None, [99], slos)
    ours = latency_figures(TIMINGS, 10, slos)
    assert ours["request_goodput"] == theirs.request_goodput == good / 10
    assert ours["slo_attainment"] == good / 5
    assert ours["p99_ttft_ms"] == pytest.approx(theirs.percentiles_ttft_ms[0][1])


def test_at_a_rate_no_answer_is_cut_and_the_window_follows_the_arrivals():
    load = Load(32, 40, 100, 1, arrivals=Arrivals(2.5, 200))
    answers = [request.expected_output_len for request, _ in load.requests(32, 0)]
    assert (len(answers), min(answers), max(answers)) == (200, 50, 150)
    assert load.name == "2.5 requests a second, 40/100"
    assert len(Conversations(32, 4, 9, 9, 9, 2, 1, arrivals=Arrivals(1, 7)).schedule(2)) == 7
    assert arrival_window(TIMINGS) == (1, 4)


def server(rates, goodputs, kl=0.0):
    runs = [
        {"tokens_per_s": rate, "request_goodput": good, "slo_attainment": good / 10, "requests": 99}
        for rate, good in zip(rates, goodputs, strict=True)
    ]
    return runs[1] | {"runs": runs, "kl": kl, "kl_error": 0.001}


SERVERS = {
    "stock": server([990, 1000, 1010], [4, 5, 6]),
    "ours": server([1140, 1200, 1260], [9, 9.5, 10], kl=0.012),
}


@pytest.mark.parametrize(
    ("line", "passed", "is_close"),
    [
        ("--min-speedup 1.1", True, False),
        ("--min-speedup 1.19", True, True),
        ("--min-speedup 1.3", False, False),
        ("--min-speedup 1.3 --goodput ttft:500", True, False),
        ("--min-attainment 0.99 --goodput ttft:500", False, True),
        ("--max-kl 0.02", True, False),
        ("--max-kl 0.011", False, True),
    ],
)
def test_a_limit(line, passed, is_close):
    (judgement,) = limits.judge(options(line), SERVERS)
    assert (judgement.passed, judgement.is_close) == (passed, is_close)


@pytest.mark.parametrize("ours", [0, 1])
def test_a_speedup_over_no_goodput_needs_some(ours):
    servers = {"stock": server([1] * 3, [0] * 3), "ours": server([1] * 3, [ours] * 3)}
    (judgement,) = limits.judge(options("--min-speedup 1 --goodput tpot:1"), servers)
    assert (judgement.value, judgement.passed) == (None, bool(ours))


def test_the_table_has_the_spread_and_the_verdicts():
    judgements = limits.judge(options("--min-speedup 1.1 --max-kl 0.005"), SERVERS)
    results = {"servers": SERVERS, "traffic": "", "limits": [*map(asdict, judgements)]}
    lines = report.table(results).splitlines()
    assert lines[1].split()[-5:] == ["1,000", "+-1.0%", "1,200", "+-5.0%", "1.20x"]
    assert lines[-2:] == [
        "PASSED --min-speedup 1.1: output tokens a second, ours/stock is 1.2.",
        "FAILED --max-kl 0.005: our KL is 0.012.",
    ]


@pytest.mark.parametrize(
    "line", ["--goodput ttft", "--goodput itl:5", "--goodput tpot:nan", "--min-attainment 99"]
)
def test_a_wrong_limit_is_named(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        options(line)
    assert f"argument {line.split()[0]}" in capsys.readouterr().err
