"""Changing several of the project's files together, or none of them.

Signals wait until the change is whole. For the one that cannot wait, SIGKILL, a journal lets the
next command put the old files back.
"""

import json
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from graft_tool.errors import say
from graft_tool.files import atomic_write, locked

_JOURNAL = ".graft-undo"
_BYTES_AS_TEXT = "latin-1"


def replace_files(root: Path, files: Mapping[str, bytes | None]) -> None:
    """Paths are relative to root, and None deletes. A file that needs no change is not touched."""
    wanted = {
        name: None if data is None else data.decode(_BYTES_AS_TEXT) for name, data in files.items()
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with locked(root):
            steps = [(name, _read(root / name), new) for name, new in wanted.items()]
            steps = [(name, old, new) for name, old, new in steps if old != new]
            with atomic_write(root / _JOURNAL) as journal:
                journal.write(json.dumps(steps).encode())
            try:
                for name, _, new in steps:
                    _write(root / name, new)
            except OSError:
                _undo(root)
                raise
            (root / _JOURNAL).unlink()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def recover(root: Path) -> None:
    """Undo a change whose process died half way."""
    if (root / _JOURNAL).exists():
        with locked(root), suppress(FileNotFoundError):  # Its writer was alive, and has finished.
            _undo(root)
            say("a command was killed while it wrote patches/; the old files are back")


def _undo(root: Path) -> None:
    for name, old, new in json.loads((root / _JOURNAL).read_bytes()):
        # Any other content is the user's, written since.
        if _read(root / name) == new:
            _write(root / name, old)
        for partial in (root / name).parent.glob(".*.partial"):
            partial.unlink()
    (root / _JOURNAL).unlink()


def _read(path: Path) -> str | None:
    return path.read_bytes().decode(_BYTES_AS_TEXT) if path.is_file() else None


def _write(path: Path, content: str | None) -> None:
    if content is None:
        path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
    else:
        with atomic_write(path) as file:
            file.write(content.encode(_BYTES_AS_TEXT))
