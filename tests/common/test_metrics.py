"""Samples through vLLM's real serialiser and Prometheus logger."""

from prometheus_client import REGISTRY
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from support.configs import vllm_config
from vllm_overlay.common import metrics
from vllm_overlay.common.metrics import Sample


def test_samples_reach_prometheus():
    config = vllm_config("qwen3", served_model_name="m")
    logger = PrometheusStatLogger(config)
    samples = [
        Sample("vllm:graft_count", "", "counter", {"path": "short"}, 3),
        Sample("vllm:graft_level", "", "gauge", {}, 8),
        Sample("vllm:graft_used", "", "cache_share", {}, 8),
        Sample("vllm:graft_peak", "", "cache_peak", {}, 8),
    ]
    sent = SchedulerStats(kv_cache_usage=0.25, overlay_samples=samples)
    for stats in (sent, SchedulerStats(kv_cache_usage=0.5), sent):
        wire = MsgpackEncoder().encode(EngineCoreOutputs(scheduler_stats=stats))
        logger.record(MsgpackDecoder(EngineCoreOutputs).decode(wire).scheduler_stats, None)
    labels = {"model_name": "m", "engine": "0"}
    assert REGISTRY.get_sample_value("vllm:graft_count_total", labels | {"path": "short"}) == 6
    assert REGISTRY.get_sample_value("vllm:graft_level", labels) == 8
    assert REGISTRY.get_sample_value("vllm:graft_used", labels) == 2
    assert REGISTRY.get_sample_value("vllm:graft_peak", labels) == 4


def test_a_counter_sends_each_increase_once(monkeypatch):
    monkeypatch.setattr(metrics, "_sources", [])
    counter = metrics.Counter("vllm:graft_updates", "", "outcome")
    assert metrics.collect() is None
    counter.add(1, "good"), counter.add(2, "good"), counter.add(1, "bad")
    increases = [(sample.labels["outcome"], sample.value) for sample in metrics.collect()]
    assert increases == [("good", 3), ("bad", 1)]
    assert metrics.collect() is None
    counter.add(1, "good")
    assert metrics.collect() == [
        Sample("vllm:graft_updates", "", "counter", {"outcome": "good"}, 1)
    ]
