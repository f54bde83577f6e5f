"""Child processes' logs, which outlive the run, in GRAFT_ENGINE_LOGS or the temporary folder."""

import os
import tempfile
from pathlib import Path


def new_log(name: str) -> Path:
    if folder := os.environ.get("GRAFT_ENGINE_LOGS"):
        os.makedirs(folder, exist_ok=True)
    descriptor, path = tempfile.mkstemp(".log", f"{name}-", folder)
    os.close(descriptor)
    return Path(path)
