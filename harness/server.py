"""`vllm serve` on loopback, with the same models and defaults as `Engine`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness import MODELS
from harness.decoding import Answer
from harness.engine import DEFAULT_ARGUMENTS, TIMEOUT_S, EngineError, child_environment
from harness.processes import new_log
from vllm_overlay.cli.serving.server import LocalServer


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
        elif isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        else:
            flags += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return flags


class Server(LocalServer):
    error, timeout_s, grace_s = EngineError, TIMEOUT_S, 0

    def __init__(
        self,
        model: str | Path,
        *,
        environment: Mapping[str, str] | None = None,
        **arguments: object,
    ) -> None:
        flags, log = as_flags(DEFAULT_ARGUMENTS | arguments), new_log(f"serve-{Path(model).name}")
        super().__init__(str(MODELS / model), flags, log, child_environment(environment))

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
        self.wait_until_ready()
        body = request | {"stream": True, "logprobs": None, "return_token_ids": True}
        with self._request("POST", "/v1/completions", json=body, stream=True) as response:
            if b'"choices"' not in (line := next(response.iter_lines(), b"")):
                raise EngineError(f"the server answered {line!r}")

    def resident_bytes(self) -> int:
        """Host memory of all the server's processes."""
        return sum(process.memory_info().rss for process in self._group.members())

    def _causes(self) -> str:
        return self._group.end_of_log()
