"""The clients: that of `vllm bench serve` for listed requests, and our own for conversations.

The wheel's `vllm-rs bench serve --multi-turn` cannot replace ours. It reports no steady state for
conversations, starts each at its first turn, and refuses token ids, so it needs a chat template.
"""

import asyncio
import contextlib
import io
import json
import math
import os
import random
import time
import urllib.request
import warnings
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import aiohttp
import numpy
from vllm.benchmarks import serve
from vllm.benchmarks.datasets import SampleRequest

from vllm_overlay.cli.serving.schedule import Turn
from vllm_overlay.cli.serving.server import LocalServer
from vllm_overlay.cli.serving.steady import RequestTiming
from vllm_overlay.cli.serving.traffic import Conversations, Histories, Listed

_MAX_LINE_BYTES = 2**26  # A first output repeats its prompt's tokens.
_Item = TypeVar("_Item")


async def send_listed(
    server: LocalServer, traffic: Listed, requests: Sequence[tuple[SampleRequest, bool]], seed: int
) -> list[RequestTiming]:
    if not urllib.request.proxy_bypass("127.0.0.1"):  # That client obeys http_proxy.
        os.environ["no_proxy"] = f"{urllib.request.getproxies().get('no', '')},127.0.0.1"
    model = server.model()["id"]
    numpy.random.seed(seed)  # That client draws its arrivals from it.
    salt = {"cache_salt": f"run-{seed}"} if seed else {}  # A dataset's prompts come again.
    # Its own summary counts the start and the end of the run too.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        result = await serve.benchmark(
            task_type=serve.TaskType.GENERATION,
            endpoint_type="openai-chat" if traffic.chat else "openai",
            api_url=f"{server.url}/v1/{'chat/' * traffic.chat}completions",
            base_url=server.url,
            model_id=model,
            model_name=model,
            tokenizer=None,
            input_requests=[request for request, _ in requests],
            logprobs=None,
            request_rate=traffic.arrivals.rate if traffic.arrivals else math.inf,
            burstiness=1,
            disable_tqdm=True,
            num_warmups=0,
            profile=False,
            selected_percentile_metrics=[],
            selected_percentiles=[],
            ignore_eos=True,
            goodput_config_dict={},
            max_concurrency=None if traffic.arrivals else traffic.clients,
            lora_modules=None,
            extra_headers=None,
            extra_body={"temperature": traffic.temperature, **salt},
            ready_check_timeout_sec=0,
        )
    if result["failed"]:
        reason = next(filter(None, result["errors"]), "no reason").strip().splitlines()[-1]
        if reason == "Bad Request":  # That client drops the server's explanation.
            reason += ": check --max-model-len, the chat template and the limits on media"
        raise server.failure(f"failed {result['failed']} of {len(requests)} requests ({reason})")
    columns = (result[key] for key in ("start_times", "ttfts", "itls", "input_lens", "output_lens"))
    return [
        RequestTiming(sent, [*accumulate([sent + ttft, *itls])], prompt, answer, closes)
        for (_, closes), sent, ttft, itls, prompt, answer in zip(requests, *columns, strict=True)
    ]


async def send_earlier_turns(
    server: LocalServer, traffic: Conversations, histories: Histories
) -> None:
    """Sends each history once, to fill the cache as its turns would have."""
    begun = [history.tokens for history in histories.idle if history.turns]
    async with _session(server) as session:
        await _share(traffic.clients, begun, lambda h: _ask(server, session, h, Turn(1), 0))


async def send_turns(
    server: LocalServer,
    traffic: Conversations,
    histories: Histories,
    turns: Sequence[Turn],
    seed: int,
) -> list[RequestTiming]:
    """Sends the turns. At a rate, one that finds no conversation idle waits, and that counts."""
    timings: list[RequestTiming] = []
    rate, draw = traffic.arrivals.rate if traffic.arrivals else math.inf, random.Random(seed)
    arrivals = accumulate((draw.expovariate(rate) for _ in turns), initial=time.perf_counter())

    async def take(item: tuple[Turn, float]) -> None:
        turn, due = item
        await asyncio.sleep(due - time.perf_counter())
        asked = histories.ask(turn)
        timing, tokens = await _ask(server, session, asked.tokens, turn, traffic.temperature)
        histories.answer(asked, tokens)
        timings.append(replace(timing, sent=due) if traffic.arrivals else timing)

    clients = traffic.conversations if traffic.arrivals else traffic.clients
    async with _session(server) as session:
        await _share(clients, zip(turns, arrivals, strict=False), take)
    return sorted(timings, key=lambda timing: timing.sent)


def _session(server: LocalServer) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        server.url,
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        timeout=aiohttp.ClientTimeout(sock_read=server.timeout_s),
        read_bufsize=_MAX_LINE_BYTES,
    )


async def _share(
    clients: int, items: Iterable[_Item], send: Callable[[_Item], Awaitable[object]]
) -> None:
    """Sends the items. A client that comes free takes the next."""
    remaining = iter(items)

    async def client() -> None:
        for item in remaining:
            await send(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(client())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _ask(
    server: LocalServer,
    session: aiohttp.ClientSession,
    prompt: list[int],
    turn: Turn,
    temperature: float,
) -> tuple[RequestTiming, list[int]]:
    body = {"prompt": prompt, "max_tokens": turn.answer, "temperature": temperature}
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
    sent, outputs, tokens = time.perf_counter(), [], []
    try:
        async with session.post("/v1/completions", json=body) as response:
            if not response.ok:
                raise server.refusal(response.status, await response.text())
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (output := json.loads(line.removeprefix(b"data: "))):
                    raise server.failure(f"failed a request ({output['error']})")
                for choice in output["choices"]:
                    outputs.append(time.perf_counter())
                    tokens += choice["token_ids"]
    except (aiohttp.ClientError, TimeoutError) as error:
        raise server.failure(f"stopped answering ({error!r})") from None
    if len(tokens) < turn.answer:
        raise server.failure(f"ended an answer of {turn.answer} tokens after {len(tokens)}")
    return RequestTiming(sent, outputs, len(prompt), len(tokens), turn.closes), tokens
