"""The time to a chat's next token, on a history that is in the prefix cache: bf16 beside k4v4.

Both engines are in process, with vLLM's defaults and seeded weights. They take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.decoding import random_prompts
from harness.engine import Engine
from harness.results import RESULTS, save
from tables import _measured, table

if TYPE_CHECKING:
    from vllm import LLM

MODEL = "qwen3_4b"
# Requests, and the cached and the new tokens of each.
CASES = {
    "16 x (6,000 + 60)": (16, 6000, 60),
    "1 x (60,000 + 60)": (1, 60000, 60),
    "1 x (6,000 + 2,048)": (1, 6000, 2048),
    "1 x (0 + 32,768)": (1, 0, 32768),
}
COMMON: dict[str, Any] = {
    "max_model_len": 65536,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 8192,
}
# Each holds about 110,000 tokens.
CACHES: dict[str, dict[str, Any]] = {
    "bf16": {"kv_cache_memory_bytes": 15 * 2**30},
    "k4v4": {"kv_cache_memory_bytes": 4 * 2**30, "kv_cache_dtype": "dotcache_k4v4"},
}


def turn_times_ms(llm: "LLM", requests: int, cached: int, new: int, repeats: int) -> list[float]:
    """From the call until every request has one token. An untimed turn caches the histories."""
    from vllm import SamplingParams

    histories, times = random_prompts([cached] * requests), []
    one_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    untimed, block = int(cached > 0), llm.llm_engine.vllm_config.cache_config.block_size
    hit = cached // block * block
    for repeat in range(untimed + repeats):
        turns = random_prompts([new] * requests, seed=time.monotonic_ns())
        prompts = [{"prompt_token_ids": a + b} for a, b in zip(histories, turns, strict=True)]
        start = time.perf_counter()
        outputs = llm.generate(prompts, one_token, use_tqdm=False)
        times.append((time.perf_counter() - start) * 1e3)
        if repeat >= untimed and any(output.num_cached_tokens < hit for output in outputs):
            raise RuntimeError("A history was not in the prefix cache: enlarge the cache.")
    return times[untimed:]


def measure(
    engines: Mapping[str, Engine], rounds: int = 2, started: Callable[[], object] = lambda: None
) -> dict[str, dict[str, float]]:
    """Medians in ms. Calls `started` once all are warm, before anything is timed."""
    for engine in engines.values():
        engine.submit(turn_times_ms, *next(iter(CASES.values())), 1)
    for engine in engines.values():
        engine.result()
    started()
    medians = {}
    for case, (requests, cached, new) in CASES.items():
        times: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(rounds):
            for name, engine in engines.items():
                times[name] += engine.call(turn_times_ms, requests, cached, new, 5 if cached else 1)
        medians[case] = {name: round(statistics.median(ms), 1) for name, ms in times.items()}
        print(case, medians[case], flush=True)
    return medians


def dotcache_turns() -> str:
    """For the docs."""
    data, where = _measured("dotcache_turns", "turns")
    rows = [[case, *ms.values(), f"{ms['k4v4'] / ms['bf16']:.2f}x"] for case, ms in data.items()]
    heading = ["Requests x (cached + new tokens)", "bf16, ms", "`k4v4`, ms", "Times bf16's"]
    return f"{table(heading, rows)}\n\n`{MODEL}`. {where}"


BLOCKS = (dotcache_turns,)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="DIR")
    path = parser.parse_args().out / "dotcache_turns.json"
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(Engine(MODEL, **COMMON | arguments))
            for name, arguments in CACHES.items()
        }
        save(path, "turns", measure(engines))


if __name__ == "__main__":
    main()
