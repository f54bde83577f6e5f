"""Changing several of the project's files together, or none of them.

Signals wait until the change is whole. For the one that cannot wait, SIGKILL, a journal lets the
next command put the old files back.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from graft_tool.errors import say
from graft_tool.files import (
    atomic_write,
    decode,
    encode,
    locked,
    remove_partial_files,
    signals_deferred,
)

_JOURNAL = ".graft-undo"
_BYTES_AS_TEXT = "latin-1"


def replace_files(root: Path, files: Mapping[str, bytes | None]) -> None:
    """Paths are relative to root, and None deletes. A file that needs no change is not touched."""
    wanted = {
        name: None if data is None else decode(data, _BYTES_AS_TEXT) for name, data in files.items()
    }
    with locked(root), signals_deferred():
        steps = [(name, _read(root / name), new) for name, new in wanted.items()]
        steps = [(name, old, new) for name, old, new in steps if old != new]
        with atomic_write(root / _JOURNAL) as journal:
            journal.write(encode(json.dumps(steps)))
        try:
            for name, _, new in steps:
                _write(root / name, new)
        except OSError:
            _undo(root)
            raise
        (root / _JOURNAL).unlink()


def recover(root: Path) -> None:
    """Undo a change whose process died half way."""
    remove_partial_files(root)
    if (root / _JOURNAL).exists():
        with locked(root), suppress(FileNotFoundError):  # Its writer was alive, and has finished.
            _undo(root)
            say("a command was killed while it wrote patches/; the old files are back")


def _undo(root: Path) -> None:
    for name, old, new in json.loads((root / _JOURNAL).read_bytes()):
        # Any other content is the user's, written since.
        if _read(root / name) == new:
            _write(root / name, old)
        remove_partial_files((root / name).parent)
    (root / _JOURNAL).unlink()


def _read(path: Path) -> str | None:
    return decode(path.read_bytes(), _BYTES_AS_TEXT) if path.is_file() else None


def _write(path: Path, content: str | None) -> None:
    if content is None:
        path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
    else:
        with atomic_write(path) as file:
            file.write(content.encode(_BYTES_AS_TEXT))
