"""One run of a traffic on a server, and its figures."""

import asyncio
import gc
import statistics
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tqdm import tqdm

from vllm_overlay.cli.serving import clients
from vllm_overlay.cli.serving.server import LocalServer
from vllm_overlay.cli.serving.steady import (
    arrival_window,
    latency_figures,
    steady_figures,
    steady_window,
)
from vllm_overlay.cli.serving.traffic import Conversations, Histories, Listed, Load, Traffic

Gauges = Mapping[str, Callable[[], float]]
_COUNTERS = ("num_preemptions", "prefix_cache_queries", "prefix_cache_hits")
_LAG_S = 0.2  # A GPU's driver reports on the time just past.
_ENDED = "vllm:request_success_total"
_Result = TypeVar("_Result")


def measure(
    server: LocalServer,
    traffic: Traffic,
    seed: int = 0,
    gauges: Gauges | None = None,
    slos: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Sends the traffic, and gives its figures. A new seed avoids the prefix cache.

    Each of `gauges` adds its mean over the window. Preemptions and prefix hits are those of the
    whole run.
    """
    running, began = traffic.running(server.cache_tokens()), time.perf_counter()
    monitor = _Monitor(server, gauges or {})
    gc.freeze()  # Or a collection over all of vLLM would count as an ITL.
    if isinstance(traffic, Conversations):
        histories, turns = Histories(traffic, seed), traffic.schedule(running)
        earlier = clients.send_earlier_turns(server, traffic, histories)
        monitor.run("sending earlier turns", sum(bool(h.turns) for h in histories.idle), earlier)
        count, sending = len(turns), clients.send_turns(server, traffic, histories, turns, seed)
    else:
        assert isinstance(traffic, Listed)
        requests = traffic.requests(running, seed)
        count, sending = len(requests), clients.send_listed(server, traffic, requests, seed)
    before = _counts(server)
    timings = monitor.run("measuring", count, sending)
    preemptions, queries, hits = (b - a for a, b in zip(before, _counts(server), strict=True))

    if traffic.arrivals:  # A request counts however late its answer is.
        begin, end = arrival_window(timings)
        counted = [timing for timing in timings if timing.sent > begin]
    else:
        begin, end = steady_window(timings, traffic.clients, running)
        counted = [timing for timing in timings if begin < timing.outputs[0] <= end]
    figures = steady_figures(timings, begin, end)
    figures |= latency_figures(counted, end - begin, slos or {})
    figures |= {"run_s": time.perf_counter() - began, "preemptions": preemptions}
    if queries:
        figures["prefix_hit_rate"] = hits / queries
    for name in monitor.gauges:
        if values := [read[name] for at, read in monitor.readings if begin + _LAG_S <= at <= end]:
            figures[name] = statistics.fmean(values)
    return {name: round(value, 3) for name, value in figures.items()}


def warm_up(server: LocalServer, max_clients: int = 16) -> None:
    """Sends the first requests, for which vLLM compiles some kernels."""
    max_len = server.model()["max_model_len"]
    answer = max(1, min(24, max_len // 64))
    mixed = Load(min(16, max_clients), min(700, max_len // 3), answer, 2 * answer)
    for load in (mixed, Load(1, min(6000, max_len // 2), 1, 2)):
        sending = clients.send_listed(server, load, requests := load.requests(load.clients, 0), 0)
        _Monitor(server, {}).run("warming up", len(requests), sending)


def _counts(server: LocalServer) -> list[float]:
    return [server.metric(f"vllm:{name}_total") for name in _COUNTERS]


@dataclass
class _Monitor:
    """Reads the gauges and shows progress while requests are being sent."""

    server: LocalServer
    gauges: Gauges
    readings: list[tuple[float, dict[str, float]]] = field(default_factory=list)

    def run(self, stage: str, count: int, sending: Coroutine[Any, Any, _Result]) -> _Result:
        async def watched(bar: tqdm) -> _Result:
            tasks = [asyncio.create_task(job) for job in (self._read(), self._show(bar))]
            try:
                return await sending
            except asyncio.CancelledError:
                # Ctrl-C. Upstream's client leaves its session open, which would be logged.
                asyncio.get_running_loop().set_exception_handler(lambda *_: None)
                raise
            finally:
                for task in tasks:
                    task.cancel()

        with self.server.progress(stage, count) as bar:
            result = asyncio.run(watched(bar))
            bar.update(count - bar.n)
        return result

    async def _read(self) -> None:
        while self.gauges:
            values = {name: await asyncio.to_thread(read) for name, read in self.gauges.items()}
            self.readings.append((time.perf_counter(), values))
            await asyncio.sleep(0.1)

    async def _show(self, bar: tqdm) -> None:
        with suppress(OSError):  # The client reports a server that has died.
            first = self.server.metric(_ENDED) if self.server.label else 0
            while self.server.label:
                await asyncio.sleep(2)
                bar.update(int(await asyncio.to_thread(self.server.metric, _ENDED) - first) - bar.n)
