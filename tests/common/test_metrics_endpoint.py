"""The engine's own /metrics, which stands in for the Rust front end's."""

import socket

import pytest
from vllm.v1.metrics.stats import SchedulerStats

from support.configs import vllm_config
from support.scraping import free_port, scrape
from vllm_overlay.common import metrics_endpoint
from vllm_overlay.common.metrics import ADDRESS_VARIABLE, Sample


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setattr(metrics_endpoint, "_collector", None)
    return vllm_config("qwen3", served_model_name="m")


def test_a_second_engine_serves_its_samples_on_the_next_port(config, monkeypatch):
    monkeypatch.setenv(ADDRESS_VARIABLE, f"127.0.0.1:{(port := free_port()) - 1}")
    config.parallel_config.data_parallel_rank_local = 1
    config.parallel_config.data_parallel_index = 5
    metrics_endpoint.start(config, collects_stats=True)
    assert scrape(port) == {}
    samples = [
        Sample("vllm:graft_count", "", "counter", {"path": "short"}, 3),
        Sample("vllm:graft_count", "", "counter", {"path": "long"}, 1),
        Sample("vllm:graft_used", "", "cache_share", {}, 8),
    ]
    for usage, sent in ((0.5, samples), (0.5, None), (0.25, samples)):
        metrics_endpoint.record(SchedulerStats(kv_cache_usage=usage, overlay_samples=sent))
    labels = {"model_name": "m", "engine": "5"}
    assert [sample[:3] for family in scrape(port).values() for sample in family] == [
        ("vllm:graft_count_total", labels | {"path": "short"}, 6),
        ("vllm:graft_count_total", labels | {"path": "long"}, 2),
        ("vllm:graft_used", labels, 2),
    ]


def test_without_an_address_nothing_listens(config, monkeypatch):
    monkeypatch.delenv(ADDRESS_VARIABLE, raising=False)
    metrics_endpoint.start(config, collects_stats=True)
    assert metrics_endpoint._collector is None


@pytest.mark.parametrize(
    "address", ["9400", ":9400", "127.0.0.1", "127.0.0.1:x", "127.0.0.1:70000"]
)
def test_an_address_needs_a_host_and_a_port(config, monkeypatch, address):
    monkeypatch.setenv(ADDRESS_VARIABLE, address)
    with pytest.raises(ValueError, match="Give HOST:PORT"):
        metrics_endpoint.start(config, collects_stats=True)


def test_a_port_in_use_and_missing_statistics_are_refused(config, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv(ADDRESS_VARIABLE, f"127.0.0.1:{taken.getsockname()[1]}")
        with pytest.raises(ValueError, match=f"in use.*Change {ADDRESS_VARIABLE}"):
            metrics_endpoint.start(config, collects_stats=True)
        with pytest.raises(ValueError, match="leave out --disable-log-stats"):
            metrics_endpoint.start(config, collects_stats=False)
