"""Mixed traffic for a `Server`: any length, shared prefixes, random sampling and cancellations."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from harness.decoding import Answer, random_prompts
from harness.server import Server


@dataclass(frozen=True)
class MixedRequest:
    body: dict[str, Any]
    cancelled: bool  # The client hangs up after the first token.


@dataclass(frozen=True)
class MixedTraffic:
    clients: int
    vocabulary: int
    block_size: int  # The server's.
    longest_answer: int
    system_prompt: int = 0  # Tokens that three requests in four start with.

    def requests(self, count: int, seed: int) -> list[MixedRequest]:
        """After the system prompt, each takes up to three blocks and `longest_answer` tokens."""
        draw, block = random.Random(seed), self.block_size
        # A drafter computes the last cached block again, so a hit takes two.
        prefixes = random_prompts([2 * block] * (1 + count // 100), -1, self.vocabulary)
        lengths = [1 + int((block - 1) * draw.random() ** 2) for _ in range(count)]
        # These soon need another block, and preempt others if the cache is full.
        lengths[::2] = [block - draw.randint(1, 4) for _ in lengths[::2]]
        (system_prompt,) = random_prompts([self.system_prompt], -2, self.vocabulary)
        requests = []
        for index, prompt in enumerate(random_prompts(lengths, seed, self.vocabulary)):
            cancelled = index % 8 == 5
            tokens = self.longest_answer if cancelled else draw.randint(1, self.longest_answer)
            start = system_prompt * (index % 4 > 0)
            body = {"prompt": start + (draw.choice(prefixes) if index % 3 == 0 else []) + prompt}
            # vLLM warms up for 5 logprobs, and compiles again for each power of two.
            options = {"max_tokens": tokens, "temperature": float(index % 4 == 3), "logprobs": 5}
            requests.append(MixedRequest(body | options | {"ignore_eos": True}, cancelled))
        return requests

    def send(
        self, server: Server, requests: Sequence[MixedRequest]
    ) -> list[tuple[MixedRequest, Answer]]:
        """Returns those that were not cancelled. Raises if any got an error."""

        def send_one(request: MixedRequest) -> Answer | None:
            if not request.cancelled:
                return server.complete(request.body)[0]
            server.abandon(request.body)
            return None

        with ThreadPoolExecutor(self.clients) as pool:
            pairs = zip(requests, pool.map(send_one, requests), strict=True)
            return [(request, answer) for request, answer in pairs if answer]
