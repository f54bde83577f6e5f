"""The engine's own /metrics, on loopback."""

import socket
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def scrape(port):
    """Each family's samples, by its name."""
    connection = HTTPConnection("127.0.0.1", int(port), timeout=10)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    return {family.name: family.samples for family in text_string_to_metric_families(text)}
