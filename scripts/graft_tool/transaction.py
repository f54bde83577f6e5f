"""Changing several of the project's files together, or none of them.

Signals wait until the change is whole. For the one that cannot wait, SIGKILL, a journal lets the
next command put the old files back.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from graft_tool.errors import GraftError, say, writing
from graft_tool.files import (
    atomic_write,
    decode,
    encode,
    locked,
    partial_file,
    read_input,
    remove_partial_files,
    signals_deferred,
)

_JOURNAL = ".graft-undo"
_BYTES_AS_TEXT = "latin-1"


@contextmanager
def reading(root: Path) -> Iterator[None]:
    """No change is half made during the block, not even one whose process has died."""
    with locked(root):
        _recover(root)
        yield


def replace_files(root: Path, seen: dict[str, bytes], files: Mapping[str, bytes | None]) -> None:
    """Paths are relative to root, and None deletes. A file that needs no change is not touched.

    `seen` has the files as the command read them, and is brought up to date. Nothing is written if
    one of them has changed, or if another file has taken a new one's name.
    """
    steps = [(name, seen.get(name), new) for name, new in files.items() if seen.get(name) != new]
    with reading(root), signals_deferred():
        for name, data in seen.items():
            if _read(root / name) != data:
                raise _changed(name)
        with atomic_write(root / _JOURNAL) as journal:
            journal.write(encode(json.dumps(steps, default=lambda b: decode(b, _BYTES_AS_TEXT))))
        try:
            for name, old, new in steps:
                if not _swap(root / name, old, new):
                    raise _changed(name)
        except (GraftError, OSError):
            _undo(root)
            raise
        (root / _JOURNAL).unlink()
        for name, _, new in steps:
            if new is None:
                del seen[name]
            else:
                seen[name] = new


def _changed(name: str) -> GraftError:
    return GraftError(
        f"{name} changed while this command ran, so nothing is written. "
        "Run the command again; for a rebase, scripts/graft rebase --continue."
    )


def _recover(root: Path) -> None:
    remove_partial_files(root)
    if (root / _JOURNAL).exists():
        _undo(root)
        say("a command was killed while it wrote patches/; the old files are back")


def _undo(root: Path) -> None:
    for name, *texts in json.loads((root / _JOURNAL).read_bytes()):
        old, new = (None if text is None else text.encode(_BYTES_AS_TEXT) for text in texts)
        _put_back(path := root / name)
        # Any other content is the user's, written since.
        if _read(path) == new:
            _swap(path, new, old)
        remove_partial_files(path.parent)
    (root / _JOURNAL).unlink()


def _read(path: Path) -> bytes | None:
    return read_input(path) if path.is_file() else None


def _swap(path: Path, old: bytes | None, new: bytes | None) -> bool:
    """False if the file is not the old one, and so stays.

    An editor takes no lock. So the file is compared only once it is out of the editor's way.
    """
    with partial_file(path.parent) as partial, writing(path):
        partial.write_bytes(new or b"")
        if old is not None:
            with suppress(FileNotFoundError):
                path.rename(_aside(path))
            if _read(_aside(path)) != old:
                _put_back(path)
                return False
        done = new is None or _link_if_free(partial, path)
        _aside(path).unlink(missing_ok=True)
    with suppress(OSError):
        path.parent.rmdir()
    return done


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.graft-old")


def _put_back(path: Path) -> None:
    if os.path.lexists(aside := _aside(path)):
        _link_if_free(aside, path)
        aside.unlink(missing_ok=True)


def _link_if_free(source: Path, path: Path) -> bool:
    try:
        os.link(source, path)
    except OSError:
        if os.path.lexists(path):
            return False
        source.rename(path)  # Some file systems have no hard links.
    return True
