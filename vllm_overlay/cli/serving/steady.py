"""A run's steady-state window, and its throughput, TTFT, TPOT and ITL."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Requests that end while the server fills leave a backlog of prompts, in proportion to that time.
_SETTLING = 0.2
# By how much the requests that begin in a window may differ from those that end in it.
_DRIFT_SHARE, _DRIFT_REQUESTS = 0.1, 4


class NeverSteadyError(ValueError):
    """The run was too short for a steady state."""


@dataclass(frozen=True)
class RequestTiming:
    """One request, by the client's clock."""

    sent: float
    outputs: Sequence[float]  # With drafts, an output holds several tokens.
    prompt: int
    answer: int
    closes: bool = False

    @property
    def latencies_ms(self) -> dict[str, float]:
        """Its TTFT, TPOT and end-to-end latency, as `vllm bench serve` defines and names them."""
        first, last = self.outputs[0], self.outputs[-1]
        tpot = (last - first) / (self.answer - 1) if self.answer > 1 else 0
        seconds = {"ttft": first - self.sent, "tpot": tpot, "e2el": last - self.sent}
        return {key: 1e3 * value for key, value in seconds.items()}


def steady_window(
    timings: Sequence[RequestTiming], clients: int, running: int
) -> tuple[float, float]:
    """The time from when every client has had a token until the load starts to fall.

    The cache holds `running` requests. Further clients get a token only when others have ended.
    """
    firsts = sorted(timing.outputs[0] for timing in timings[:clients])
    full = firsts[:running][-1]
    begin = max(firsts[-1], full + _SETTLING * (full - timings[0].sent))
    first_idle = sorted(timing.outputs[-1] for timing in timings)[-clients:][0]
    end = min([first_idle, *(timing.outputs[-1] for timing in timings if timing.closes)])
    begun, ended = (sum(begin < timing.outputs[i] <= end for timing in timings) for i in (0, -1))
    # Where prompts take most of the time, their backlog lasts long, and few requests decode.
    if not begun or abs(begun - ended) > max(_DRIFT_REQUESTS, _DRIFT_SHARE * begun):
        raise NeverSteadyError("The load was never steady. Give each client more tokens.")
    return begin, end


def arrival_window(timings: Sequence[RequestTiming]) -> tuple[float, float]:
    """The steady-state window at a request rate: from the first fifth of arrivals to the last."""
    begin, end = timings[int(_SETTLING * len(timings))].sent, timings[-1].sent
    if not any(begin < timing.outputs[0] <= end for timing in timings):
        raise NeverSteadyError("No answer began while requests arrived. Send more of them.")
    return begin, end


def latency_figures(
    timings: Sequence[RequestTiming], seconds: float, slos: Mapping[str, float]
) -> dict[str, float]:
    """The latencies of a window's requests, and the goodput: those a second that meet all SLOs."""
    latencies = [timing.latencies_ms for timing in timings]
    figures = {"first_token_ms": statistics.median(each["ttft"] for each in latencies)}
    for key in ("ttft", "tpot"):
        figures[f"p99_{key}_ms"] = _p99([each[key] for each in latencies])
    if slos:
        good = sum(all(each[key] <= slos[key] for key in slos) for each in latencies)
        figures |= {"request_goodput": good / seconds, "slo_attainment": good / len(timings)}
    return figures


def steady_figures(timings: Sequence[RequestTiming], begin: float, end: float) -> dict[str, float]:
    """The window's throughput, TPOT and ITL. An ITL lies between two outputs of one request."""
    begun = [timing for timing in timings if begin < timing.outputs[0] <= end]
    first_tokens = sum(1 if len(timing.outputs) > 1 else timing.answer for timing in begun)
    later_tokens, itls = 0.0, []
    for timing in timings:
        for earlier, later in itertools.pairwise(timing.outputs):
            if begin < later <= end:
                later_tokens += (timing.answer - 1) / (len(timing.outputs) - 1)
                itls.append(later - earlier)
    figures = {
        "steady_s": end - begin,
        "requests": len(begun),
        "tokens_per_s": (first_tokens + later_tokens) / (end - begin),
        "prompt_tokens_per_s": sum(timing.prompt for timing in begun) / (end - begin),
        "request_throughput": len(begun) / (end - begin),
    }
    if len(itls) > 1 and later_tokens:
        figures["token_ms"] = 1e3 * sum(itls) / later_tokens
        figures["mean_gap_ms"] = 1e3 * statistics.fmean(itls)
        figures["p99_gap_ms"] = 1e3 * _p99(itls)
        figures["decoding"] = sum(itls) / (end - begin)  # Requests at once, on average.
    return figures


def _p99(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1] if values[1:] else values[0]
