"""The way from a worker to /metrics. Samples ride on each step's output.

Upstream's core imports this module, so it imports nothing heavy.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from vllm import envs
from vllm.logger import init_logger

if TYPE_CHECKING:
    from vllm.v1.metrics.loggers import PrometheusStatLogger
    from vllm.v1.metrics.stats import SchedulerStats
    from vllm.v1.metrics.utils import PromMetric

logger = init_logger(f"vllm.{__name__}")

ADDRESS_VARIABLE = "GRAFT_METRICS_ADDRESS"  # See `metrics_endpoint.py`.


class Sample(NamedTuple):
    name: str
    description: str
    # "counter": the value is an increase. "gauge": it is the level. "cache_share": it is the level
    # of a full KV cache, and the gauge shows the part in use, which only the scheduler knows.
    # "cache_peak": the same, for the fullest that the cache has been.
    kind: str
    labels: dict[str, str]
    value: float


_sources: list[Callable[[], Iterable[Sample]]] = []


def add_source(source: Callable[[], Iterable[Sample]]) -> None:
    """The worker calls it after each step. It must not wait for the GPU."""
    may_use_rust = envs.VLLM_USE_RUST_FRONTEND is not False  # None leaves the choice to vLLM.
    if may_use_rust and not os.environ.get(ADDRESS_VARIABLE):
        logger.warning_once(
            "vLLM's Rust front end does not show Graft's metrics, since it has a fixed list. "
            f"For them, set {ADDRESS_VARIABLE}=HOST:PORT, or VLLM_USE_RUST_FRONTEND=0."
        )
    if source not in _sources:
        _sources.append(source)


def remove_source(source: Callable[[], Iterable[Sample]]) -> None:
    if source in _sources:
        _sources.remove(source)


def collect() -> list[Sample] | None:
    return [sample for source in tuple(_sources) for sample in source()] or None


class Counter:
    """Counts on the host, by the values of its labels. It appears with its first increase."""

    def __init__(self, name: str, description: str, *label_names: str) -> None:
        self._name, self._description, self._label_names = name, description, label_names
        self._totals: dict[tuple[str, ...], int] = {}
        self._exported: dict[tuple[str, ...], int] = {}

    def add(self, amount: int, *labels: str) -> None:
        if not self._totals:
            add_source(self._samples)
        self._totals[labels] = self._totals.get(labels, 0) + amount

    def totals(self) -> dict[tuple[str, ...], int]:
        return self._totals.copy()  # A step's output may be finished in another thread.

    def _samples(self) -> Iterator[Sample]:
        before, self._exported = self._exported, self.totals()
        for values, total in self._exported.items():
            if increase := total - before.get(values, 0):
                labels = dict(zip(self._label_names, values, strict=True))
                yield Sample(self._name, self._description, "counter", labels, increase)


class Recorder(ABC):
    """The receiving side. A metric appears with its first sample."""

    def __init__(self) -> None:
        self._peaks: dict[int, float] = {}

    def record(self, stats: "SchedulerStats", engine: int) -> None:
        """From the scheduler's statistics, in which a sample may arrive as a plain list."""
        usage = stats.kv_cache_usage
        self._peaks[engine] = max(usage, self._peaks.get(engine, 0.0))
        shares = {"cache_share": usage, "cache_peak": self._peaks[engine]}
        for sample in map(Sample._make, stats.overlay_samples or ()):
            self.update(sample._replace(value=sample.value * shares.get(sample.kind, 1)), engine)

    @abstractmethod
    def update(self, sample: Sample, engine: int) -> None:
        """Add to a counter, or set a gauge."""


class Exporter(Recorder):
    """Part of vLLM's Prometheus logger."""

    def __init__(self, logger: "PrometheusStatLogger") -> None:
        super().__init__()
        self._logger = logger
        self._metrics: dict[str, PromMetric] = {}

    def update(self, sample: Sample, engine: int) -> None:
        engine_labels = self._logger.per_engine_labelvalues[engine]
        series = self._metric(sample).labels(*engine_labels, *sample.labels.values())
        (series.inc if sample.kind == "counter" else series.set)(sample.value)

    def _metric(self, sample: Sample) -> "PromMetric":
        if sample.name not in self._metrics:
            options: dict[str, object] = {"name": sample.name, "documentation": sample.description}
            options["labelnames"] = ["model_name", "engine", *sample.labels]
            if sample.kind == "counter":
                metric = self._logger._counter_cls(**options)
            else:
                metric = self._logger._gauge_cls(multiprocess_mode="mostrecent", **options)
            self._metrics[sample.name] = metric
        return self._metrics[sample.name]
