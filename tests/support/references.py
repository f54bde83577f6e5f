"""A judge of answers: the prefill of an engine with one rank, no graphs and every feature off."""

import threading

from harness.decoding import Answer, distance, random_prompts, rescore
from harness.engine import Engine

# The end of a prompt that its control keeps.
_KEPT = 3
_CONTROL_SEED = 10**6  # Unlike any test's.


class Reference:
    def __init__(self, model, **arguments):
        self.engine, self._turn = Engine(model, enforce_eager=True, **arguments), threading.Lock()

    def warm_up(self, prompts):
        """Afterwards it has all the GPU memory that it needs for such prompts."""
        self.engine.call(rescore, prompts, [Answer([2] * 100, [])] * len(prompts))

    def check(self, what, prompts, answers, limit, vocabulary=4096):
        """The mean logprob gap is under `limit`, and no single answer has lost its context.

        A long context moves the logprobs of untrained weights by little more than a lossy cache
        does. So each answer's gap must be under a quarter of its gap given another prompt.
        """
        others = random_prompts(
            [len(prompt) - _KEPT for prompt in prompts], _CONTROL_SEED, vocabulary
        )
        controls = [other + prompt[-_KEPT:] for other, prompt in zip(others, prompts, strict=True)]
        with self._turn:
            right, wrong = (self.engine.call(rescore, p, answers) for p in (prompts, controls))
        shares = [
            distance([near], [answer]).mean / distance([far], [answer]).mean
            for near, far, answer in zip(right, wrong, answers, strict=True)
        ]
        gap = distance(right, answers).mean
        print(f"{what}: gap {gap:.4f}; at most {max(shares):.2f} of a control's", flush=True)
        assert gap < limit, f"{what}: the gap is {gap}"
        assert all(share < 0.25 for share in shares), f"{what}: the controls' shares are {shares}"
