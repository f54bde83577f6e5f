"""A /metrics of the engine's own, for the overlay's metrics alone.

vLLM's Rust front end is a binary with a fixed list of metrics, and drops our samples. Upstream's
core imports this module, so it imports nothing heavy.
"""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from vllm.logger import init_logger

from vllm_overlay.common.metrics import ADDRESS_VARIABLE, Recorder, Sample

if TYPE_CHECKING:
    from prometheus_client import Metric
    from vllm.config import VllmConfig
    from vllm.v1.metrics.stats import SchedulerStats

logger = init_logger(f"vllm.{__name__}")


class _Collector(Recorder):
    """It keeps plain numbers. Prometheus's own metrics would join a multiprocess front end's."""

    def __init__(self, model: str, engine: int) -> None:
        super().__init__()
        self.engine, self._labels = engine, {"model_name": model, "engine": str(engine)}
        self._series: dict[tuple[str, ...], Sample] = {}

    def update(self, sample: Sample, engine: int) -> None:
        key = sample.name, *sample.labels.values()
        if sample.kind == "counter" and key in self._series:
            sample = sample._replace(value=self._series[key].value + sample.value)
        self._series[key] = sample

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for sample in self._series.copy().values():  # This runs in the server's thread.
            labels = self._labels | sample.labels
            kind = CounterMetricFamily if sample.kind == "counter" else GaugeMetricFamily
            new = kind(sample.name, sample.description, labels=[*labels])
            families.setdefault(sample.name, new).add_metric([*labels.values()], sample.value)
        yield from families.values()


_collector: _Collector | None = None


def start(vllm_config: "VllmConfig", collects_stats: bool) -> None:
    """Listen if the user has given an address. A machine's engines take consecutive ports."""
    global _collector
    if not (address := os.environ.get(ADDRESS_VARIABLE)):
        return
    if not collects_stats:
        raise ValueError(
            f"{ADDRESS_VARIABLE} is set, but this engine collects no statistics. Unset it, or "
            "leave out --disable-log-stats."
        )
    from prometheus_client import CollectorRegistry, start_http_server

    parallel, (host, port) = vllm_config.parallel_config, _host_and_port(address)
    port += parallel.data_parallel_rank_local or 0
    collector = _Collector(vllm_config.model_config.served_model_name, parallel.data_parallel_index)
    (registry := CollectorRegistry()).register(collector)
    try:
        start_http_server(port, host, registry)
    except (OSError, OverflowError) as error:
        raise ValueError(
            f"Cannot listen on port {port} of {host}: {error}. Change {ADDRESS_VARIABLE}."
        ) from None
    _collector = collector
    logger.info("Graft's metrics are at /metrics on port %d of %s.", port, host)


def record(stats: "SchedulerStats") -> None:
    if _collector is not None:
        _collector.record(stats, _collector.engine)


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"{ADDRESS_VARIABLE} is {address!r}. Give HOST:PORT, such as 0.0.0.0:9400.")
