"""One run of a traffic on a server, and its figures."""

import asyncio
import gc
import statistics
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vllm_overlay.common.serving import clients
from vllm_overlay.common.serving.server import Progress, Server, silent
from vllm_overlay.common.serving.steady import steady_figures, steady_spell
from vllm_overlay.common.serving.traffic import Conversations, Histories, Listed, Load, Traffic

Gauges = Mapping[str, Callable[[], float]]
_COUNTERS = ("num_preemptions", "prefix_cache_queries", "prefix_cache_hits")
_LAG_S = 0.2  # A GPU's driver reports on the time just past.
_ENDED = "vllm:request_success_total"
_Result = TypeVar("_Result")


def measure(
    server: Server,
    traffic: Traffic,
    seed: int = 0,
    progress: Progress = silent,
    gauges: Gauges | None = None,
) -> dict[str, float]:
    """Each of `gauges` adds its mean over the spell. A new seed avoids the prefix cache.

    Preemptions and prefix hits are those of the whole run.
    """
    running, began = traffic.running(server.cache_tokens()), time.perf_counter()
    watch = _Watch(server, progress, gauges or {})
    gc.freeze()  # Or a collection over all of vLLM would count as a gap.
    if isinstance(traffic, Conversations):
        histories, turns = Histories(traffic, seed), traffic.schedule(running)
        earlier = clients.send_earlier_turns(server, traffic, histories)
        watch.run("sending earlier turns", sum(bool(h.turns) for h in histories.idle), earlier)
        count, sending = len(turns), clients.send_turns(server, traffic, histories, turns)
    else:
        assert isinstance(traffic, Listed)
        requests = traffic.requests(running, seed)
        count, sending = len(requests), clients.send_listed(server, traffic, requests)
    before = _counts(server)
    exchanges = watch.run("measuring", count, sending)
    preemptions, queries, hits = (b - a for a, b in zip(before, _counts(server), strict=True))

    begin, end = steady_spell(exchanges, traffic.clients, running)
    figures = steady_figures(exchanges, begin, end)
    figures |= {"run_s": time.perf_counter() - began, "preemptions": preemptions}
    if queries:
        figures["prefix_hit_rate"] = hits / queries
    for name in watch.gauges:
        if values := [read[name] for at, read in watch.readings if begin + _LAG_S <= at <= end]:
            figures[name] = statistics.fmean(values)
    return {name: round(value, 3) for name, value in figures.items()}


def warm_up(server: Server, most_clients: int = 16, progress: Progress = silent) -> None:
    """vLLM compiles some kernels for its first requests."""
    longest = server.model()["max_model_len"]
    answer = max(1, min(24, longest // 64))
    mixed = Load(min(16, most_clients), min(700, longest // 3), answer, 2 * answer)
    for load in (mixed, Load(1, min(6000, longest // 2), 1, 2)):
        sending = clients.send_listed(server, load, requests := load.requests(load.clients, 0))
        _Watch(server, progress, {}).run("warming up", len(requests), sending)


def _counts(server: Server) -> list[float]:
    return [server.metric(f"vllm:{name}_total") for name in _COUNTERS]


@dataclass
class _Watch:
    """Reads the gauges and shows progress while requests are being sent."""

    server: Server
    progress: Progress
    gauges: Gauges
    readings: list[tuple[float, dict[str, float]]] = field(default_factory=list)

    def run(self, stage: str, count: int, sending: Coroutine[Any, Any, _Result]) -> _Result:
        async def watched() -> _Result:
            tasks = [asyncio.create_task(job) for job in (self._read(), self._show(stage, count))]
            try:
                return await sending
            except asyncio.CancelledError:
                # Ctrl-C. Upstream's client leaves its session open, which would be logged.
                asyncio.get_running_loop().set_exception_handler(lambda *_: None)
                raise
            finally:
                for task in tasks:
                    task.cancel()

        return asyncio.run(watched())

    async def _read(self) -> None:
        while self.gauges:
            values = {name: await asyncio.to_thread(read) for name, read in self.gauges.items()}
            self.readings.append((time.perf_counter(), values))
            await asyncio.sleep(0.1)

    async def _show(self, stage: str, count: int) -> None:
        if self.progress is silent:
            return
        with suppress(OSError):  # The client reports a server that has died.
            first = ended = self.server.metric(_ENDED)
            while True:
                self.progress(f"{stage}, {ended - first:.0f} of {count} requests")
                await asyncio.sleep(2)
                ended = await asyncio.to_thread(self.server.metric, _ENDED)
