"""The lengths of a run's answers, chosen so that little of the run is wasted.

A server that has run for hours holds answers at every stage. The first requests are cut to look
so, and the load is then steady as soon as the server has filled. The last are cut to end together.
"""

import heapq
import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Turn:
    answer: int
    closes: bool = (
        False  # The end of the run cuts it short, so its end ends the steady-state window.
    )
    left: int = 0  # If it starts under way: what its answer has yet to write.


def evenly(choices: range, step: float) -> Iterator[int]:
    """Draws from `choices`. With an irrational step, any short run has about their mean."""
    return (choices[int((0.5 + n * step) % 1 * len(choices))] for n in itertools.count())


def tokens_left(answers: Sequence[int], count: int) -> list[int]:
    """What `count` running requests have yet to write, in a steady stream of these answers.

    Each answer passes through every stage once, so long ones are met more often.
    """

    def stages_up_to(left: int) -> int:
        return sum(min(left, answer) for answer in answers)

    stages, lengths = sum(answers), range(max(answers) + 1)
    ranks = sorted(range(count), key=lambda rank: rank * (5**0.5 - 1) / 2 % 1)  # Well mixed.
    return [bisect_left(lengths, (r + 0.5) / count * stages, key=stages_up_to) for r in ranks]


def schedule(answers: range, running: int, tokens: int) -> list[Turn]:
    """The turns in order, for a server that runs `running` at once. They sum to `tokens`."""
    steps, later = max(1, tokens // running), evenly(answers, 3**0.5)
    ends = tokens_left(answers, running)
    turns = [Turn(min(left, steps), left >= steps, left) for left in ends]
    heapq.heapify(ends)
    while (start := ends[0]) < steps:
        end = start + next(later)
        heapq.heapreplace(ends, end)
        turns.append(Turn(min(end, steps) - start, end >= steps))
    return turns
