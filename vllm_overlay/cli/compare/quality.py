"""How far the answers moved, with the whole context read through the KV cache.

A prefill attends to its own chunk exactly, and prompt logprobs skip the prefix cache, so neither
shows a cache's format. Here each position is scored by a decode step: a request holds the text up
to the token before it, is allowed only that token, and its second token's logprobs are taken.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, Self, TypeVar

import requests

from vllm_overlay.cli.compare.recall import KINDS, RecallText
from vllm_overlay.cli.serving.server import LocalServer

TOP_LOGPROBS = 20  # The most logprobs that a server gives by default.
ANSWER_TOKENS = 64
_POSITIONS_AN_ANSWER = 16
_POSITIONS_AN_ITEM = 8  # An item to recall has about five tokens, each of which is scored.
_AT_ONCE = 16
_SMALLEST = 1e-6  # Of a probability that is found by subtraction from 1, in float32.
Logprobs = dict[int, float]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Position:
    sequence: Sequence[int]
    index: int  # Of the token to predict. All before it are the context.

    @property
    def token(self) -> int:
        return self.sequence[self.index]


def positions_in(
    tokens: Sequence[int], start: Sequence[int], context: int, count: int
) -> list[Position]:
    """Positions spread over the last three quarters of each sequence, so each has a context."""
    size = min(context - len(start), len(tokens))
    # Positions of one sequence share its prefill, so a sequence gets 64 or more.
    begins = range(0, len(tokens) - size + 1, size)
    sequences = [[*start, *tokens[at : at + size]] for at in _spread(begins, max(1, count // 64))]
    places = [(w, index) for w in sequences for index in range(len(w) // 4, len(w))]
    return [Position(*place) for place in _spread(places, count)]


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


@dataclass(frozen=True)
class StockAnswers:
    """What stock said, for a later run of either server to be held against."""

    positions: Sequence[Position]
    likeliest: Sequence[Logprobs]
    prompts: Sequence[Sequence[int]]
    answers: Sequence[list[int]]

    @classmethod
    def of(cls, server: LocalServer, positions: Sequence[Position]) -> Self:
        likeliest = _each(lambda p: _logprobs(server, p), positions, "reference", server)
        length = min(ANSWER_TOKENS, len(positions), len(positions[0].sequence) // 2)
        prompts = [
            position.sequence[: min(position.index, len(position.sequence) - length)]
            for position in _spread(positions, max(1, len(positions) // _POSITIONS_AN_ANSWER))
        ]
        answers = _each(lambda p: _greedy(server, p, length), prompts, "reference", server)
        return cls(positions, likeliest, prompts, answers)

    def figures(self, server: LocalServer) -> dict[str, float]:
        scores = _scores(server, self.positions, self.likeliest, "scoring")
        divergences = [score.kl for score in scores]
        loss, length = -statistics.fmean(score.logprob for score in scores), len(self.answers[0])
        answers = _each(lambda p: _greedy(server, p, length), self.prompts, "answering", server)
        return {
            "kl": statistics.fmean(divergences),
            "kl_error": statistics.pstdev(divergences) / math.sqrt(len(scores)),
            "kl_largest": max(divergences),
            "top1_agreement": statistics.fmean(score.agrees for score in scores),
            "perplexity": math.exp(min(loss, 700)),  # Or it overflows.
            "same_greedy_tokens": statistics.fmean(map(_same_start, self.answers, answers)),
        }

    def describe(self) -> dict[str, float]:
        contexts = [position.index for position in self.positions]
        return {
            "positions": len(contexts),
            "shortest_context": min(contexts),
            "longest_context": max(contexts),
            "likeliest": TOP_LOGPROBS,
            "covered": 1 - statistics.fmean(map(_rest, self.likeliest)),
            "answers": len(self.answers),
            "answer_tokens": len(self.answers[0]),
        }


@dataclass(frozen=True)
class StockRecall:
    """The same for the items of a text of far recall. Each has the true text before it."""

    items: Sequence[Sequence[Position]]
    likeliest: Sequence[Logprobs]

    @classmethod
    def of(cls, server: LocalServer, text: RecallText, positions: int) -> Self:
        # Whole entries, so that the kinds stay in balance.
        entries = [text.items[at : at + len(KINDS)] for at in range(0, len(text.items), len(KINDS))]
        chosen = _spread(entries, math.ceil(positions / _POSITIONS_AN_ITEM / len(KINDS)))
        items = [[Position(text.tokens, i) for i in item.places] for item in chain(*chosen)]
        return cls(items, _each(lambda p: _logprobs(server, p), [*chain(*items)], "recall", server))

    def figures(self, server: LocalServer) -> dict[str, float]:
        scores = _scores(server, [*chain(*self.items)], self.likeliest, "recalling")
        right = (score.is_right for score in scores)
        recalled = [sum(islice(right, len(item))) == len(item) for item in self.items]
        return {
            "recall_kl": statistics.fmean(score.kl for score in scores),
            "recalled": statistics.fmean(recalled),
        }

    def describe(self) -> dict[str, int]:
        return {"items": len(self.items), "context": len(self.items[0][0].sequence)}


class _Score(NamedTuple):
    kl: float
    agrees: bool  # Whether the likeliest token is stock's.
    is_right: bool  # And whether it is the text's.
    logprob: float  # Of the text's token.


def _scores(
    server: LocalServer, positions: Sequence[Position], likeliest: Sequence[Logprobs], stage: str
) -> list[_Score]:
    def score(pair: tuple[Position, Logprobs]) -> _Score:
        position, wanted = pair
        found = _logprobs(server, position, sorted({*wanted, position.token}))
        # Another token can be the likeliest only if enough probability is left for it.
        is_open = _rest(found) >= math.exp(max(found.values()))
        best = _best(_logprobs(server, position) if is_open else found)
        kl = kl_divergence(wanted, found)
        return _Score(kl, best == _best(wanted), best == position.token, found[position.token])

    return _each(score, list(zip(positions, likeliest, strict=True)), stage, server)


def kl_divergence(wanted: Logprobs, found: Logprobs) -> float:
    """The KL over the tokens of `wanted`, and all others as one. It is at most the whole KL."""
    found = {token: found[token] for token in wanted}
    listed = sum(math.exp(value) * (value - found[token]) for token, value in wanted.items())
    return max(0.0, listed + _rest(wanted) * math.log(_rest(wanted) / _rest(found)))


def _same_start(one: Sequence[int], other: Sequence[int]) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=True)) if a != b), len(one))


def _rest(logprobs: Logprobs) -> float:
    return max(_SMALLEST, 1 - sum(map(math.exp, logprobs.values())))


def _best(logprobs: Logprobs) -> int:
    """The likeliest token. Logits in bf16 often tie; the lowest then wins, as in greedy."""
    return min(logprobs, key=lambda token: (-logprobs[token], token))


def _logprobs(server: LocalServer, position: Position, tokens: Sequence[int] = ()) -> Logprobs:
    """The logprobs of these tokens, or else the top ones. They are raw, so forcing is unseen."""
    *prompt, forced = position.sequence[: position.index]
    body: dict[str, Any] = {"allowed_token_ids": [forced], "logprobs": TOP_LOGPROBS}
    body |= {"logprob_token_ids": list(tokens) or None, "return_tokens_as_token_ids": True}
    top = _complete(server, prompt, 2, body)["logprobs"]["top_logprobs"][1]
    logprobs = {int(name.removeprefix("token_id:")): value for name, value in top.items()}
    # The forced token is listed as well.
    kept = tokens or sorted(logprobs, key=lambda token: (-logprobs[token], token))[:TOP_LOGPROBS]
    return {token: logprobs[token] for token in kept}


def _greedy(server: LocalServer, prompt: Sequence[int], length: int) -> list[int]:
    return _complete(server, prompt, length, {"return_token_ids": True})["token_ids"]


def _complete(
    server: LocalServer, prompt: Sequence[int], length: int, body: dict[str, Any]
) -> dict[str, Any]:
    body = body | {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    try:
        return server.post("/v1/completions", body)["choices"][0]
    except requests.RequestException as error:
        if (response := error.response) is not None:
            raise server.refusal(response.status_code, response.text) from None
        raise server.failure(f"stopped answering ({error!r})") from None


def _each(
    ask: Callable[[_Item], _Result], items: Sequence[_Item], stage: str, server: LocalServer
) -> list[_Result]:
    pool, results = ThreadPoolExecutor(_AT_ONCE), []
    try:
        with server.progress(stage, len(items)) as bar:
            for result in pool.map(ask, items):
                results.append(result)
                bar.update()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # A server that hangs must not hold Ctrl-C.
    return results
