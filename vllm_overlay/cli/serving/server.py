"""`vllm serve` on loopback."""

import json
import math
import re
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import requests
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from tqdm import tqdm

from vllm_overlay.cli.serving.processes import ProcessGroup
from vllm_overlay.cli.serving.redaction import Redact
from vllm_overlay.cli.serving.secret_flags import VARIABLE, VLLM

_IN_A_LOG_S = 10  # Between two lines of progress.


class ServerError(RuntimeError):
    pass


def errors_in(log: str) -> list[str]:
    """The messages of a log's last exceptions, each once, without vLLM's prefixes."""
    plain = re.sub(r"(?m)^(\(.*? pid=\d+\) ?)?(ERROR \S+ \S+ \[\S+\] ?)?", "", log)
    pattern = r"(?m)^[\w.]*(?:Error|Exception): .*(?:\n(?:\w+\n)?  \S.*)*"
    return list(dict.fromkeys(re.findall(pattern, plain)))[-4:]


class LocalServer:
    """A `vllm serve` process. The first request waits for its start-up."""

    error: type[Exception] = ServerError
    timeout_s: float | None = None  # None by default: a start may include a download.
    grace_s: float = 10
    label = ""  # Of its progress bars.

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

    def progress(self, stage: str, total: int | None = None) -> tqdm:
        """A progress bar on standard error, if the server has a label."""
        form = None if total else "{desc} [{elapsed}]"
        return tqdm(
            desc=f"{self.label}, {stage}", total=total, disable=not self.label, bar_format=form,
            mininterval=0.2 if sys.stderr.isatty() else _IN_A_LOG_S, miniters=0,
        )  # fmt: skip

    def wait_until_ready(self) -> None:
        if self._ready:
            return
        deadline = time.monotonic() + (self.timeout_s or math.inf)
        with self.progress("starting") as bar:
            while not self._ready:
                try:
                    self._request("GET", "/health")
                    self._ready = True
                except OSError:
                    if self._group.root.poll() is not None or time.monotonic() > deadline:
                        raise self.failure("did not start") from None
                    time.sleep(0.5)
                    bar.update(0)

    def failure(self, what: str) -> Exception:
        return self.error(f"the server {what}. {self._causes()}")

    def refusal(self, status: int, text: str) -> Exception:
        """The error for a status. The log explains only the server's own faults."""
        what = f"answered a request with status {status}: {text.strip()}"
        return self.failure(what) if status >= 500 else self.error(f"the server {what}")

    def get(self, path: str) -> str:
        self.wait_until_ready()
        return self._request("GET", path).text

    def post(self, path: str, body: dict[str, Any]) -> Any:
        self.wait_until_ready()
        return self._request("POST", path, json=body).json()

    def samples(self, name: str) -> list[Sample]:
        """The samples of that name on /metrics. Raises if there is none."""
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
        """The log's errors. It ends with the front end's traceback, far below the engine's."""
        if not (errors := errors_in(self._group.read_log())):
            return self._group.end_of_log()
        return "\n".join([f"The errors in {self.log}:", *errors])

    def _request(self, method: str, path: str, **options: Any) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False  # A proxy cannot reach the loopback.
            response = session.request(method, self.url + path, timeout=self.timeout_s, **options)
        response.raise_for_status()
        return response
