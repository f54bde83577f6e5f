"""Child processes that keep a log, and that end together with all they have started."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

# Input ends when the parent does, however it ends. In a group of its own, a child would live on.
_WATCHER = ["sh", "-c", "read _; kill -9 0"]


def open_log(name: str) -> IO[bytes]:
    """A log file that outlives the run, in GRAFT_ENGINE_LOGS or the temporary folder."""
    if folder := os.environ.get("GRAFT_ENGINE_LOGS"):
        os.makedirs(folder, exist_ok=True)
    return tempfile.NamedTemporaryFile(prefix=f"{name}-", suffix=".log", dir=folder, delete=False)


class ProcessGroup:
    """Runs Python with these arguments. What it starts, such as vLLM's workers, joins its group."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._watcher = subprocess.Popen(_WATCHER, stdin=subprocess.PIPE, process_group=0)
        with open_log(name) as log:
            self.log = Path(log.name)
            self.root = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                pass_fds=pass_fds,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=self._watcher.pid,
            )

    def members(self) -> list[psutil.Process]:
        """Those that still run, even if their parent has died."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.NoSuchProcess):
                ours = os.getpgid(process.pid) == self._watcher.pid != process.pid
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def end_of_log(self) -> str:
        return f"The end of {self.log}:\n{self.log.read_text(errors='replace')[-4000:]}"

    def close(self) -> None:
        """Returns when all have ended, and so have given their memory back."""
        if self._watcher.returncode is None:
            os.killpg(self._watcher.pid, signal.SIGKILL)
            self.root.wait()
            while self.members():
                time.sleep(0.05)
            self._watcher.communicate()
