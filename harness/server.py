"""`vllm serve` on loopback, with the same models and defaults as `Engine`."""

import json
import socket
import time
import urllib.request
from collections.abc import Mapping
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from harness import MODELS
from harness.decoding import Answer
from harness.engine import DEFAULT_ARGUMENTS, TIMEOUT_S, EngineError, child_environment
from harness.processes import ProcessGroup


def as_flags(arguments: Mapping[str, object]) -> list[str]:
    flags = []
    for key, value in arguments.items():
        name = key.replace("_", "-")
        if value is True:
            flags.append(f"--{name}")
        elif value is False:
            if name.startswith("enable-"):
                flags.append(f"--disable-{name.removeprefix('enable-')}")
            elif not name.startswith("disable-"):
                flags.append(f"--no-{name}")
        elif key == "device_ids" and isinstance(value, list):
            flags += [f"--{name}", ",".join(map(str, value))]
        else:
            flags += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return flags


class Server:
    """Returns at once; the first request waits for start-up."""

    def __init__(
        self,
        model: str | Path,
        *,
        environment: Mapping[str, str] | None = None,
        **arguments: object,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._ready = False
        flags = as_flags(DEFAULT_ARGUMENTS | arguments | {"host": "127.0.0.1", "port": port})
        command = ["-m", "vllm.entrypoints.cli.main", "serve", str(MODELS / model), *flags]
        self._group = ProcessGroup(
            f"serve-{Path(model).name}", command, child_environment(environment)
        )
        self.log = self._group.log

    def get(self, path: str) -> str:
        self._wait_until_ready()
        return self._request(path)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        self._wait_until_ready()
        return json.loads(self._request(path, json.dumps(body).encode()))

    def complete(self, request: dict[str, Any]) -> list[Answer]:
        """/v1/completions, with the logprob of each chosen token and any others asked for."""
        options = {"logprobs": 1, "return_tokens_as_token_ids": True, "return_token_ids": True}
        answers = []
        for choice in self.post("/v1/completions", options | request)["choices"]:
            tops = [
                {int(token.removeprefix("token_id:")): value for token, value in top.items()}
                for top in choice["logprobs"]["top_logprobs"]
            ]
            answers.append(Answer(choice["token_ids"], tops))
        return answers

    def abandon(self, request: dict[str, Any]) -> None:
        """Start a completion, and hang up at its first token."""
        self._wait_until_ready()
        options = {"stream": True, "logprobs": None, "return_token_ids": True}
        with self._open("/v1/completions", json.dumps(request | options).encode()) as response:
            if b'"choices"' not in (line := response.readline()):
                raise EngineError(f"the server answered {line!r}")

    def samples(self, name: str) -> list[Sample]:
        """Raises if /metrics has none of that name."""
        families = text_string_to_metric_families(self.get("/metrics"))
        if not (samples := [s for family in families for s in family.samples if s.name == name]):
            raise EngineError(f"/metrics has no {name}")
        return samples

    def metric(self, name: str) -> float:
        return sum(sample.value for sample in self.samples(name))

    def resident_bytes(self) -> int:
        """Host memory of all the server's processes."""
        return sum(process.memory_info().rss for process in self._group.members())

    def close(self) -> None:
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, path: str, data: bytes | None = None) -> str:
        with self._open(path, data) as response:
            return response.read().decode()

    def _open(self, path: str, data: bytes | None) -> HTTPResponse:
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(request, timeout=TIMEOUT_S)

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while not self._ready:
            try:
                self._request("/health")
                self._ready = True
            except OSError:
                if self._group.root.poll() is not None or time.monotonic() > deadline:
                    log = self._group.end_of_log()
                    raise EngineError(f"the server did not start. {log}") from None
                time.sleep(0.5)
