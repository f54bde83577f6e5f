"""Lays out the tests and both wheels, and finds what passes on stock only."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from graft_tool.errors import GraftError, say
from graft_tool.files import decode
from graft_tool.package.build import base_wheel, build_wheel
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.applying import touched_by
from graft_tool.series.areas import in_wheel
from graft_tool.upstream_tests.selection import select_files

# Many tests want only a model's config. Offline, these two get their architectures' defaults.
_STAND_INS = {
    "facebook/opt-125m": {"model_type": "opt", "architectures": ["OPTForCausalLM"]},
    "Qwen/Qwen3-0.6B": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]},
}


@dataclass(frozen=True)
class FileResult:
    file: str
    ran: int  # On stock.
    passed: int
    regressions: list[str]  # These passed on stock, and twice did not on ours.

    @classmethod
    def total(cls, results: Sequence[Self]) -> Self:
        ran, passed = sum(r.ran for r in results), sum(r.passed for r in results)
        return cls(
            f"{len(results)} files", ran, passed, [t for r in results for t in r.regressions]
        )

    def __str__(self) -> str:
        ours = self.passed - len(self.regressions)
        return (
            f"{self.file}: {self.passed} of {self.ran} pass on stock, and {ours} of those on ours"
        )


class _Side:
    """One wheel, unpacked in front of the environment's own vLLM."""

    def __init__(self, wheel: Path, folder: Path, log: Path, variables: Mapping[str, str]) -> None:
        site = folder / log.stem
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        path = os.pathsep.join(map(str, (site, folder / "source")))
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("runner.py")],
                cwd=folder / "source",
                env={**variables, "PYTHONPATH": path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )

    def run(self, file: str, tests: Sequence[str] | None, seconds: float) -> dict[str, str]:
        assert self._process.stdout is not None
        print(json.dumps([file, tests, seconds]), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise GraftError(f"the test runner stopped at {file}. See {self._log}.")
        return json.loads(answer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()


def compare(
    project: Project,
    downloads: Downloads,
    files: Sequence[str],
    *,
    only: Collection[str] | None,
    seconds: float,
    logs: Path,
) -> Iterator[FileResult]:
    """With no files named, those that concern the patched modules."""
    if not (find_spec("pytest") and find_spec("pytest_timeout")):
        raise GraftError(
            f"{sys.executable} lacks the tests' packages. Run scripts/test-upstream instead."
        )
    pins = project.pins()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        tests = _lay_out_source(downloads.fetch(pins.sdist()), folder / "source")
        if unknown := [file for file in files if file not in tests]:
            raise GraftError(
                f"vLLM {pins.release} has no test file {unknown[0]}. Give its path in the sdist."
            )
        files = files or select_files(tests, touched_by(project.contents(only).patches))
        logs.mkdir(parents=True, exist_ok=True)
        say(f"running {len(files)} of upstream's test files; the logs are in {logs}")
        wheels = {
            "stock": downloads.fetch(base_wheel(pins)),
            "ours": build_wheel(project, downloads, folder, only=only),
        }
        variables = _environment(folder)
        stock, ours = (
            stack.enter_context(_Side(wheel, folder, logs / f"{name}.log", variables))
            for name, wheel in wheels.items()
        )
        for file in files:
            outcomes = stock.run(file, None, seconds)
            left = passed = [test for test, outcome in outcomes.items() if outcome == "passed"]
            for _ in range(2):  # Some of upstream's tests depend on timing.
                again = ours.run(file, left, 2 * seconds) if left else {}
                left = [test for test in left if again.get(test) != "passed"]
            yield FileResult(file, len(outcomes), len(passed), left)


def _lay_out_source(sdist: Path, folder: Path) -> dict[str, str]:
    """All but the package itself, which would hide the wheel's. Returns the test files' texts."""
    tests = {}
    for path, file in read_sdist(sdist):
        if in_wheel(path):
            continue
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(file.data)
        if path.startswith("tests/") and Path(path).match("test_*.py"):
            tests[path] = decode(file.data)
    return tests


def _environment(folder: Path) -> dict[str, str]:
    """The user's own settings win. Without these, the tests would download many models."""
    defaults = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "PYTHONHASHSEED": "0"}
    if os.environ.get("HF_HUB_OFFLINE") != "0":
        for name, config in _STAND_INS.items():
            (folder / name).mkdir(parents=True)
            (folder / name / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
        redirects = folder / "redirects.json"
        redirects.write_text(json.dumps({name: str(folder / name) for name in _STAND_INS}))
        defaults["VLLM_MODEL_REDIRECT_PATH"] = str(redirects)
    if not Path("/dev/nvidiactl").exists():
        # As for our own tests: vLLM's CPU platform, with Triton's interpreter.
        defaults |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "CUDA_VISIBLE_DEVICES": "",
            "TRITON_INTERPRET": "1",
        }
    return defaults | os.environ
