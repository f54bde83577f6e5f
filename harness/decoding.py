"""Greedy decoding in an `Engine`, and how far two engines' answers are apart."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.engine import Engine

if TYPE_CHECKING:  # Only the engine's process pays for importing vLLM.
    from vllm import LLM, SamplingParams
    from vllm.logprobs import Logprob

VOCABULARY = 4096


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[dict[int, float]]  # The likeliest tokens at each position.
    cached_tokens: int = 0


@dataclass(frozen=True)
class Distance:
    """Each pair of answers counts up to its first different token: the contexts differ after."""

    positions: int
    mean: float  # Of absolute logprob differences.
    largest: float
    widest_tie: float  # The largest logprob gap between two tokens that the engines split over.


def random_prompts(
    lengths: Sequence[int], seed: int = 0, vocabulary: int = VOCABULARY
) -> list[list[int]]:
    draw = random.Random(seed)
    return [[draw.randrange(2, vocabulary) for _ in range(length)] for length in lengths]


def _greedy(tokens: int, **options: int) -> SamplingParams:
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )


def _plain(logprobs: Sequence[dict[int, Logprob]]) -> list[dict[int, float]]:
    return [{token: entry.logprob for token, entry in top.items()} for top in logprobs]


def generate(llm: LLM, prompts: Sequence[list[int]], tokens: int | list[int]) -> list[Answer]:
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    counts = [tokens] * len(prompts) if isinstance(tokens, int) else tokens
    answers = []
    for request in llm.generate(inputs, [_greedy(n, logprobs=8) for n in counts], use_tqdm=False):
        output = request.outputs[0]
        logprobs = _plain(output.logprobs)
        answers.append(Answer(list(output.token_ids), logprobs, request.num_cached_tokens or 0))
    return answers


def rescore(llm: LLM, prompts: Sequence[list[int]], answers: Sequence[Answer]) -> list[Answer]:
    """The same answers with the logprobs of a prefill, which uses no decode kernel."""
    pairs = list(zip(prompts, answers, strict=True))
    inputs = [{"prompt_token_ids": prompt + answer.tokens} for prompt, answer in pairs]
    requests = llm.generate(inputs, _greedy(1, prompt_logprobs=8), use_tqdm=False)
    return [
        Answer(answer.tokens, _plain(request.prompt_logprobs[len(prompt) :]))
        for (prompt, answer), request in zip(pairs, requests, strict=True)
    ]


def counter(llm: LLM, name: str, **labels: str) -> float:
    """A counter of /metrics. The engine needs disable_log_stats=False."""
    named = (metric for metric in llm.get_metrics() if metric.name == name)
    return sum(metric.value for metric in named if labels.items() <= metric.labels.items())


def distance(expected: Sequence[Answer], actual: Sequence[Answer]) -> Distance:
    gaps, ties, positions = [], [0.0], 0
    for ours, theirs in zip(actual, expected, strict=True):
        for i, (token, other) in enumerate(zip(ours.tokens, theirs.tokens, strict=True)):
            top, other_top = ours.logprobs[i], theirs.logprobs[i]
            gaps += [abs(top[shared] - other_top[shared]) for shared in top.keys() & other_top]
            positions += 1
            if token != other:
                ties.append(abs(other_top[other] - other_top.get(token, float("-inf"))))
                break
    gaps = gaps or [float("inf")]
    return Distance(positions, statistics.fmean(gaps), max(gaps), max(ties))


def step_time_ms(llm: LLM, batch: int, length: int, steps: int = 40) -> float:
    """The median engine step, host time included, while the whole batch decodes."""
    engine = llm.llm_engine
    room = engine.vllm_config.model_config.max_model_len - length
    names = [f"timed-{time.monotonic_ns()}-{i}" for i in range(batch)]
    for name, prompt in zip(names, random_prompts([length] * batch), strict=True):
        engine.add_request(name, {"prompt_token_ids": prompt}, _greedy(room))
    decoding: set[str] = set()
    while len(decoding) < batch:
        decoding.update(output.request_id for output in engine.step())
    times = []
    for _ in range(steps + 5):
        start = time.perf_counter()
        outputs = engine.step()
        times.append(time.perf_counter() - start)
    if len(outputs) != batch:
        raise RuntimeError(f"{len(outputs)} of {batch} requests were decoding: enlarge the cache")
    engine.abort_request(names)
    while engine.has_unfinished_requests():
        engine.step()
    return statistics.median(times[5:]) * 1e3


def tokens_per_s(llm: LLM, requests: int, tokens: int) -> float:
    """On short prompts and answers of several lengths, so that prefills join running decodes."""
    prompts = random_prompts([30 + 7 * n % 60 for n in range(requests)], seed=time.monotonic_ns())
    lengths = [tokens + n % tokens for n in range(requests)]
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    start = time.perf_counter()
    llm.generate(inputs, [*map(_greedy, lengths)], use_tqdm=False)
    return sum(lengths) / (time.perf_counter() - start)


def first_token_ms(llm: LLM, length: int, repeats: int = 5) -> float:
    times = []
    for prompt in random_prompts([length] * (repeats + 1), seed=time.monotonic_ns()):
        start = time.perf_counter()
        llm.generate({"prompt_token_ids": prompt}, _greedy(1), use_tqdm=False)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e3


def step_times_in_turns(
    engines: Mapping[str, Engine], batch: int, length: int, turns: int = 5
) -> dict[str, float]:
    """Each engine's median step. They take turns, so a slow spell of the host hits them all."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for engine in engines.values():
        engine.call(step_time_ms, 1, length, 1)  # All have started before any is timed.
    for _ in range(turns):
        for name, engine in engines.items():
            times[name].append(engine.call(step_time_ms, batch, length))
    return {name: round(statistics.median(values), 2) for name, values in times.items()}
