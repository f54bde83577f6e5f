"""A program that runs each test file in a fork: vLLM is imported once, and a crash costs one file.

It reads one JSON job a line, and answers each with a line of outcomes by test.
"""

import gc
import importlib
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from typing import IO, Any

import pytest

_TEST_TIMEOUT_S = 120


class _Recorder:
    def __init__(self, wanted: list[str] | None, record: IO[str]) -> None:
        self._wanted, self._record = wanted, record

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self._wanted is not None:
            wanted = set(self._wanted)
            items[:] = [item for item in items if item.nodeid in wanted]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            print(json.dumps([report.nodeid, report.outcome]), file=self._record, flush=True)


def _run(file: str, wanted: list[str] | None, seconds: float) -> dict[str, str]:
    with tempfile.TemporaryFile("w+") as record:
        if (child := os.fork()) == 0:
            try:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                options = ["-q", "--tb=short", f"--timeout={_TEST_TIMEOUT_S}", "--rootdir=."]
                pytest.main([file, *options], [_Recorder(wanted, record)])
                sys.stdout.flush()
            finally:
                os._exit(0)
        try:
            deadline = time.monotonic() + seconds
            while not os.waitpid(child, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            with suppress(ProcessLookupError):  # With any server that a test has left.
                os.killpg(child, signal.SIGKILL)
        record.seek(0)
        return dict(json.loads(line) for line in record if line.endswith("\n"))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with suppress(ImportError):  # Then each file fails by itself, with the reason.
        importlib.import_module("vllm.entrypoints.llm")
    gc.freeze()  # Upstream collects garbage after every test.
    for line in sys.stdin:
        print(json.dumps(_run(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
