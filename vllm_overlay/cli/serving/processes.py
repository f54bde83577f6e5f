"""Child processes that keep a log, and that end together with all they have started."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from vllm_overlay.cli.serving.redaction import Redact, RedactingPipe

# Input ends when the parent does, however it ends. In a group of its own, a child would live on.
_WATCHER = ["sh", "-c", "read _; kill -9 0"]


class ProcessGroup:
    """Runs Python with these arguments. What it starts, such as vLLM's workers, joins its group."""

    def __init__(
        self,
        log: Path,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        redact: Redact | None = None,
    ) -> None:
        self._watcher = subprocess.Popen(_WATCHER, stdin=subprocess.PIPE, process_group=0)
        self.log = log
        with log.open("wb") as file:
            self._pipe = RedactingPipe(file.fileno(), redact) if redact else None
            try:
                self.root = subprocess.Popen(
                    [sys.executable, "-P", *arguments],
                    pass_fds=pass_fds,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=self._pipe.descriptor if self._pipe else file,
                    stderr=subprocess.STDOUT,
                    process_group=self._watcher.pid,
                )
            finally:
                if self._pipe:
                    os.close(self._pipe.descriptor)

    def members(self) -> list[psutil.Process]:
        """The processes that still run, even if their parent has died."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.NoSuchProcess):
                ours = os.getpgid(process.pid) == self._watcher.pid != process.pid
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def read_log(self) -> str:
        if self._pipe:
            self._pipe.drain()
        return self.log.read_text(errors="replace")

    def end_of_log(self) -> str:
        return f"The end of {self.log}:\n{self.read_log()[-4000:]}"

    def close(self, grace_s: float = 0) -> None:
        """Ends all its processes, and waits until they have given their memory back.

        The root gets `grace_s` seconds to clean up, such as to remove its shared memory.
        """
        if self._watcher.returncode is not None:
            return
        try:
            if grace_s:
                self.root.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self.root.wait(grace_s)
        finally:
            os.killpg(self._watcher.pid, signal.SIGKILL)
            self.root.wait()
            while self.members():
                time.sleep(0.05)
            self._watcher.communicate()
            if self._pipe:
                self._pipe.drain()
