"""A temporary folder that is removed even if the command is killed outright."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Input ends when the parent does. The second try is for a child that wrote as it was being killed.
_REMOVER = ["sh", "-c", 'read _; rm -rf "$0" 2>/dev/null || { sleep 1; rm -rf "$0"; }']


@contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    name = tempfile.mkdtemp(prefix=prefix)
    remover = subprocess.Popen([*_REMOVER, name], stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield Path(name)
    finally:
        remover.communicate(b"\n")
