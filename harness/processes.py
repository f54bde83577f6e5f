"""Child processes whose logs outlive the run, in GRAFT_ENGINE_LOGS or the temporary folder."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_overlay.common.serving import processes


def new_log(name: str) -> Path:
    if folder := os.environ.get("GRAFT_ENGINE_LOGS"):
        os.makedirs(folder, exist_ok=True)
    descriptor, path = tempfile.mkstemp(".log", f"{name}-", folder)
    os.close(descriptor)
    return Path(path)


class ProcessGroup(processes.ProcessGroup):
    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        super().__init__(new_log(name), arguments, environment, pass_fds)
