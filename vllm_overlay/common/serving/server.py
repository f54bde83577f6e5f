"""`vllm serve` on loopback."""

import json
import math
import re
import socket
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_overlay.common.serving.processes import ProcessGroup
from vllm_overlay.common.serving.redaction import Redact
from vllm_overlay.common.serving.secret_flags import VARIABLE, VLLM

# Takes a few words on how far the work has come. It may be called many times a second.
Progress = Callable[[str], object]


def silent(_: str) -> None:
    pass


class ServerError(RuntimeError):
    pass


def errors_in(log: str) -> list[str]:
    """The messages of a log's last exceptions, each once, without vLLM's prefixes."""
    plain = re.sub(r"(?m)^(\(.*? pid=\d+\) ?)?(ERROR \S+ \S+ \[\S+\] ?)?", "", log)
    pattern = r"(?m)^[\w.]*(?:Error|Exception): .*(?:\n(?:\w+\n)?  \S.*)*"
    return list(dict.fromkeys(re.findall(pattern, plain)))[-4:]


class Server:
    """Returns at once; the first request waits for start-up."""

    error: type[Exception] = ServerError
    timeout_s: float | None = None  # None by default: a start may include a download.
    grace_s: float = 10

    def __init__(
        self,
        model: str,
        flags: Sequence[str],
        log: Path,
        environment: Mapping[str, str],
        *,
        secret_flags: Sequence[str] = (),
        redact: Redact | None = None,
    ) -> None:
        """`secret_flags` stay off the command line, and the log passes through `redact`."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._ready = False
        module = f"{__package__}.secret_flags" if secret_flags else VLLM
        if secret_flags:
            environment = {**environment, VARIABLE: json.dumps(secret_flags)}
        command = ["-m", module, "serve", model, *flags, "--host", "127.0.0.1", "--port", str(port)]
        self._group = ProcessGroup(log, command, environment, redact=redact)

    def wait_until_ready(self, progress: Progress = silent) -> None:
        deadline = time.monotonic() + (self.timeout_s or math.inf)
        while not self._ready:
            progress("starting")
            try:
                self._request("/health")
                self._ready = True
            except OSError:
                if self._group.root.poll() is not None or time.monotonic() > deadline:
                    raise self.failure("did not start") from None
                time.sleep(0.5)

    def failure(self, what: str) -> Exception:
        return self.error(f"the server {what}. {self._causes()}")

    def refusal(self, status: int, text: str) -> Exception:
        """The log explains only the server's own faults."""
        what = f"answered a request with status {status}: {text.strip()}"
        return self.failure(what) if status >= 500 else self.error(f"the server {what}")

    def get(self, path: str) -> str:
        self.wait_until_ready()
        return self._request(path)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        self.wait_until_ready()
        return json.loads(self._request(path, json.dumps(body).encode()))

    def samples(self, name: str) -> list[Sample]:
        """Raises if /metrics has none of that name."""
        # Parsing all of it would hold up a client in this process.
        lines = (line for line in self.get("/metrics").splitlines() if line.startswith(name))
        families = text_string_to_metric_families("\n".join(lines))
        if not (samples := [s for family in families for s in family.samples if s.name == name]):
            raise self.error(f"/metrics has no {name}")
        return samples

    def metric(self, name: str) -> float:
        return sum(sample.value for sample in self.samples(name))

    def model(self) -> dict[str, Any]:
        return json.loads(self.get("/v1/models"))["data"][0]

    def cache_tokens(self) -> int:
        """vLLM's own figure, which counts requests of the longest length, over all engines."""
        engines = self.samples("vllm:cache_config_info")
        return sum(int(engine.labels["kv_cache_size_tokens"]) for engine in engines)

    def close(self) -> None:
        self._group.close(self.grace_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _causes(self) -> str:
        """vLLM's log ends with the front end's traceback, far below the engine's own error."""
        if not (errors := errors_in(self._group.read_log())):
            return self._group.end_of_log()
        return "\n".join([f"The errors in {self.log}:", *errors])

    def _request(self, path: str, data: bytes | None = None) -> str:
        with self._open(path, data) as response:
            return response.read().decode()

    def _open(self, path: str, data: bytes | None) -> HTTPResponse:
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(request, timeout=self.timeout_s)
