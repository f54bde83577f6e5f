"""The spell in which a run's load is steady, and its figures."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Requests that end while the server fills leave a backlog of prompts, in proportion to that time.
_SETTLING = 0.2


class NeverSteadyError(ValueError):
    pass


@dataclass(frozen=True)
class Exchange:
    """One request, by the client's clock."""

    sent: float
    outputs: Sequence[float]  # With drafts, an output holds several tokens.
    prompt: int
    answer: int
    closes: bool = False


def steady_spell(exchanges: Sequence[Exchange], clients: int, running: int) -> tuple[float, float]:
    """From when every client has had a token, until the load starts to fall.

    The cache holds `running` requests. Further clients get a token only when others have ended.
    """
    firsts = sorted(exchange.outputs[0] for exchange in exchanges[:clients])
    full = firsts[:running][-1]
    begin = max(firsts[-1], full + _SETTLING * (full - exchanges[0].sent))
    first_idle = sorted(exchange.outputs[-1] for exchange in exchanges)[-clients:][0]
    end = min([first_idle, *(exchange.outputs[-1] for exchange in exchanges if exchange.closes)])
    if not any(begin < exchange.outputs[0] <= end for exchange in exchanges):
        raise NeverSteadyError("The load was never steady. Give each client more tokens.")
    return begin, end


def steady_figures(exchanges: Sequence[Exchange], begin: float, end: float) -> dict[str, float]:
    """A gap lies between two outputs of one request."""
    begun = [exchange for exchange in exchanges if begin < exchange.outputs[0] <= end]
    first_tokens = sum(1 if len(exchange.outputs) > 1 else exchange.answer for exchange in begun)
    later_tokens, gaps = 0.0, []
    for exchange in exchanges:
        for earlier, later in itertools.pairwise(exchange.outputs):
            if begin < later <= end:
                later_tokens += (exchange.answer - 1) / (len(exchange.outputs) - 1)
                gaps.append(later - earlier)
    figures = {
        "steady_s": end - begin,
        "requests": len(begun),
        "tokens_per_s": (first_tokens + later_tokens) / (end - begin),
        "prompt_tokens_per_s": sum(exchange.prompt for exchange in begun) / (end - begin),
        "first_token_ms": 1e3 * statistics.median(e.outputs[0] - e.sent for e in begun),
    }
    if len(gaps) > 1 and later_tokens:
        figures["token_ms"] = 1e3 * sum(gaps) / later_tokens
        figures["mean_gap_ms"] = 1e3 * statistics.fmean(gaps)
        figures["p99_gap_ms"] = 1e3 * statistics.quantiles(gaps, n=100, method="inclusive")[-1]
        figures["decoding"] = sum(gaps) / (end - begin)  # Requests at once, on average.
    return figures
