"""Steady traffic on a `Server`, sent by upstream's `vllm bench serve`.

Each client asks again as soon as it is answered, so prefills and decodes mix. A client's first and
last answers are cut short, so that the load is steady from the last client's first token until the
first client is done. The figures count only that spell.
"""

import argparse
import contextlib
import io
import json
import random
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import MODELS
from harness.server import Server

# Prompts hold only these tokens, which every model of the harness has.
_PROMPT_TOKENS = range(2, 4096)


@dataclass(frozen=True)
class Load:
    clients: int
    prompt: int  # Mean tokens, after the shared ones.
    answer: int
    tokens_per_client: int  # Of all its answers together. This sets the length of the run.
    shared: int = 0  # Tokens that every prompt starts with.
    spread: float = 0.5  # Lengths vary uniformly by this share of their mean.

    @property
    def name(self) -> str:
        clients = f"{self.clients} client{'s' * (self.clients > 1)}"
        shared = f", after {self.shared:,} shared" * bool(self.shared)
        return f"{clients}, {self.prompt}/{self.answer}{shared}"

    def requests(self, seed: int) -> list[tuple[list[int], int]]:
        """Prompts with their answers' lengths, in the order in which the clients come free."""
        draw = random.Random(f"{self} {seed}")
        shared = random.Random(self.shared).choices(_PROMPT_TOKENS, k=self.shared)

        def around(mean: int) -> int:
            return max(1, round(mean * draw.uniform(1 - self.spread, 1 + self.spread)))

        timed = []
        for client in range(self.clients):
            start, part = 0, (client + 1) / self.clients
            while start < self.tokens_per_client:
                answer = min(
                    max(1, int(part * around(self.answer))), self.tokens_per_client - start
                )
                prompt = shared + draw.choices(_PROMPT_TOKENS, k=around(self.prompt))
                timed.append((start, prompt, answer))
                start, part = start + answer, 1
        return [(prompt, answer) for _, prompt, answer in sorted(timed)]


def with_tokenizer(model: str | Path, folder: Path) -> Path:
    """A copy of a model's folder, with a tokenizer in which token n is the word "tn"."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    copy = Path(shutil.copytree(MODELS / model, folder / Path(model).name))
    size = json.loads((copy / "config.json").read_bytes())["vocab_size"]
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(size)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(copy / "tokenizer.json"))
    (copy / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return copy


def measure(server: Server, tokenizer: Path, load: Load, seed: int = 0) -> dict[str, float]:
    """The server needs a tokenizer from `with_tokenizer`. A new seed avoids its prefix cache."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    requests = load.requests(seed)
    served = json.loads(server.get("/v1/models"))["data"][0]["id"]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as dataset:
        for prompt, answer in requests:
            text = " ".join(f"t{token}" for token in prompt)
            print(json.dumps({"prompt": text, "output_tokens": answer}), file=dataset, flush=True)
        flags = ["--base-url", server.url, "--model", served, "--tokenizer", tokenizer]
        flags += ["--dataset-name", "custom", "--dataset-path", dataset.name, "--disable-shuffle"]
        flags += ["--custom-output-len", -1, "--skip-chat-template", "--num-prompts", len(requests)]
        flags += ["--max-concurrency", load.clients, "--ignore-eos", "--temperature", 0]
        parser: argparse.ArgumentParser = FlexibleArgumentParser()
        serve.add_cli_args(parser)
        args = parser.parse_args([*map(str, flags), "--save-detailed", "--disable-tqdm"])
        with _gpu_samples() as samples, contextlib.redirect_stdout(io.StringIO()):
            result = serve.main(args)
    if result["failed"]:
        raise RuntimeError(f"{result['failed']} requests failed: {max(result['errors'])}")
    return steady_figures(result, load.clients, samples)


def steady_figures(
    result: dict[str, Any], clients: int, busy: list[tuple[float, int]]
) -> dict[str, float]:
    """From the client's detailed result. A gap lies between two messages of one answer."""
    sent, waits, gaps = result["start_times"], result["ttfts"], result["itls"]
    firsts = [start + wait for start, wait in zip(sent, waits, strict=True)]
    ends = [first + sum(own) for first, own in zip(firsts, gaps, strict=True)]
    begin, end = max(firsts[:clients]), sorted(ends)[-clients]
    tokens, steady_gaps = 0.0, []
    for clock, own, length in zip(firsts, gaps, result["output_lens"], strict=True):
        tokens += begin < clock <= end
        for gap in own:
            clock += gap
            if begin < clock <= end:
                tokens += (length - 1) / len(own)  # With drafts, a message has several.
                steady_gaps += [gap] * (clock - gap >= begin)
    if not (steady_waits := [w for s, w in zip(sent, waits, strict=True) if begin <= s < end]):
        raise ValueError("The load was never steady. Give each client more tokens.")
    figures = {
        "steady_s": end - begin,
        "tokens_per_s": tokens / (end - begin),
        "first_token_ms": 1e3 * statistics.median(steady_waits),
    }
    if len(steady_gaps) > 1:
        figures["mean_gap_ms"] = 1e3 * statistics.fmean(steady_gaps)
        figures["p99_gap_ms"] = 1e3 * statistics.quantiles(steady_gaps, n=100)[-1]
    # The driver reports on the last fifth of a second.
    if shares := [percent for clock, percent in busy if begin + 0.2 <= clock <= end]:
        figures["gpu_busy"] = statistics.fmean(shares) / 100
    return {name: round(value, 2) for name, value in figures.items()}


@contextlib.contextmanager
def _gpu_samples() -> Iterator[list[tuple[float, int]]]:
    """The share of time in which a kernel runs on the first visible GPU, by the client's clock."""
    import torch
    from vllm.platforms import current_platform
    from vllm.third_party import pynvml

    samples: list[tuple[float, int]] = []
    if not torch.cuda.is_available():
        yield samples
        return
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(current_platform.device_id_to_physical_device_id(0))
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            samples.append((time.perf_counter(), pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu))

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()
