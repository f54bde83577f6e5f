"""What the clients send: at a request rate, or else each as soon as it is answered."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from vllm_overlay.cli.serving.schedule import Turn, evenly, schedule

if TYPE_CHECKING:
    from vllm.benchmarks.datasets import SampleRequest

_PASSAGE = 128


@dataclass(frozen=True)
class Arrivals:
    """Requests that come in a Poisson process, however slow the server is."""

    rate: float  # A second.
    count: int


@dataclass(frozen=True)
class Traffic(ABC):
    clients: int
    arrivals: Arrivals | None = field(default=None, kw_only=True, repr=False)
    temperature: float = field(default=0, kw_only=True)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def footprint(self) -> float:
        """The cache's tokens that a running request holds, on average."""

    def running(self, cache_tokens: int) -> int:
        """How many requests a cache holds at once. The other clients' wait."""
        return max(1, min(self.clients, int(cache_tokens / self.footprint)))

    @property
    def _clients(self) -> str:
        if self.arrivals:
            return f"{self.arrivals.rate:g} request{'s' * (self.arrivals.rate != 1)} a second"
        return f"{self.clients} client{'s' * (self.clients > 1)}"


@dataclass(frozen=True)
class Listed(Traffic):
    """Traffic whose prompts are known beforehand, so that upstream's client can send it."""

    chat: bool = field(default=False, kw_only=True)

    @abstractmethod
    def requests(self, running: int, seed: int) -> list[tuple["SampleRequest", bool]]:
        """The requests, each with whether its end ends the steady-state window."""


@dataclass(frozen=True, kw_only=True)
class Synthetic(Traffic):
    """Traffic whose prompts are passages of `text`, in a random order."""

    text: Sequence[int] = field(default=range(2, 4096), repr=False, compare=False)

    def tokens(self, draw: random.Random, count: int) -> list[int]:
        tokens = draw.choices(self.text, k=8)  # So that no two prompts start alike.
        while len(tokens) < count:
            start = draw.randrange(len(self.text))
            tokens += self.text[start : start + _PASSAGE]
        return tokens[:count]

    def _turns(self, answers: range, running: int, tokens_per_client: int) -> list[Turn]:
        """The run's turns. Requests of one token keep the queue at its length until the end."""
        if self.arrivals:
            return [*map(Turn, islice(evenly(answers, 3**0.5), self.arrivals.count))]
        turns = schedule(answers, running, self.clients * tokens_per_client)
        return turns + [_FILLER] * (self.clients - running)


_FILLER = Turn(1, closes=True)


def _around(mean: int, spread: float) -> range:
    return range(max(1, round(mean * (1 - spread))), round(mean * (1 + spread)) + 1)


def _after(shared: int) -> str:
    return f", after {shared:,} shared" * bool(shared)


@dataclass(frozen=True)
class Load(Synthetic, Listed):
    """Requests that have nothing to do with each other."""

    prompt: int  # Mean tokens, after the shared ones.
    answer: int
    tokens_per_client: int  # Of all its answers together. This sets the length of the run.
    shared: int = 0  # Tokens that every prompt starts with.
    spread: float = 0.5  # Lengths vary uniformly by this share of their mean.

    @property
    def name(self) -> str:
        return f"{self._clients}, {self.prompt}/{self.answer}{_after(self.shared)}"

    @property
    def footprint(self) -> float:
        return self.prompt + self.answer / 2

    @property
    def max_tokens(self) -> int:
        return self.shared + sum(_around(n, self.spread)[-1] for n in (self.prompt, self.answer))

    def requests(self, running: int, seed: int) -> list[tuple["SampleRequest", bool]]:
        from vllm.benchmarks.datasets import SampleRequest

        draw = random.Random(f"{self} {seed}")
        shared = self.tokens(random.Random(self.shared), self.shared)
        lengths = evenly(_around(self.prompt, self.spread), 2**0.5)
        answers = _around(self.answer, self.spread)

        def request(turn: Turn) -> SampleRequest:
            length = 1 if turn is _FILLER else next(lengths)
            if turn.left:  # What it has written so far is in the cache too.
                length += draw.randint(max(turn.left, answers[0]), answers[-1]) - turn.left
            prompt = shared + self.tokens(draw, length)
            return SampleRequest(prompt, len(prompt), turn.answer)

        turns = self._turns(answers, running, self.tokens_per_client)
        return [(request(turn), turn.closes) for turn in turns]


@dataclass(frozen=True)
class Conversations(Synthetic):
    """Chats: a free client takes any idle one, and sends its whole history and a question.

    The server's own answers join the history. A new conversation replaces one that has ended.
    """

    conversations: int
    opening: int  # Mean tokens before the first question, such as a document.
    question: int
    answer: int
    turns: int
    tokens_per_client: int
    shared: int = 0
    spread: float = 0.5

    @property
    def name(self) -> str:
        return (
            f"{self._clients}, {self.conversations} conversations of {self.opening} + "
            f"{self.turns} x {self.question}/{self.answer}{_after(self.shared)}"
        )

    @property
    def footprint(self) -> float:
        return self.opening + (self.turns * (self.question + self.answer) + self.question) / 2

    @property
    def max_tokens(self) -> int:
        opening, *turn = (
            _around(mean, self.spread)[-1] for mean in (self.opening, self.question, self.answer)
        )
        return self.shared + opening + self.turns * sum(turn)

    def schedule(self, running: int) -> list[Turn]:
        return self._turns(_around(self.answer, self.spread), running, self.tokens_per_client)


@dataclass(frozen=True)
class History:
    tokens: list[int]
    turns: int  # The questions in it.


class Histories:
    """The idle conversations of one run. At first they are at every stage."""

    def __init__(self, traffic: Conversations, seed: int) -> None:
        self._traffic, self._draw = traffic, random.Random(f"{traffic} {seed}")
        self._shared = traffic.tokens(random.Random(traffic.shared), traffic.shared)
        self._openings = evenly(_around(traffic.opening, traffic.spread), 2**0.5)
        self._questions = evenly(_around(traffic.question, traffic.spread), 7**0.5)
        count = traffic.conversations
        self.idle = [self._begin(index * traffic.turns // count) for index in range(count)]
        self._draw.shuffle(self.idle)

    def ask(self, turn: Turn) -> History:
        if turn is _FILLER:
            return History(self._traffic.tokens(self._draw, 1), self._traffic.turns)
        history = self.idle.pop(self._draw.randrange(len(self.idle)))
        question = self._traffic.tokens(self._draw, next(self._questions))
        return History(history.tokens + question, history.turns + 1)

    def answer(self, asked: History, tokens: list[int]) -> None:
        is_over = asked.turns == self._traffic.turns
        self.idle.append(self._begin(0) if is_over else History(asked.tokens + tokens, asked.turns))

    def _begin(self, turns: int) -> History:
        length = next(self._openings) + turns * (self._traffic.question + self._traffic.answer)
        return History(self._shared + self._traffic.tokens(self._draw, length), turns)
