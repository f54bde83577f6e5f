"""Reading files that people edit, and writing files whole or not at all."""

import fcntl
import hashlib
import json
import os
import signal
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from graft_tool.errors import GraftError, writing

ROOT = Path(__file__).resolve().parents[2]
MAX_INPUT_MIB = 64
_PARTIAL = f".{'[0-9a-f]' * 32}.partial"


def decode(data: bytes, encoding: str | None = None) -> str:
    """By default as its byte-order mark says. A byte that is no UTF-8 is kept, for `encode`."""
    return data.decode(encoding or json.detect_encoding(data), "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def read_input(path: Path) -> bytes:
    """Of a file above the limit, only enough for `decode_file` to refuse it."""
    with path.open("rb") as file:
        return file.read((MAX_INPUT_MIB << 20) + 1)


def decode_file(data: bytes, name: object) -> str:
    if len(data) > MAX_INPUT_MIB << 20:
        raise GraftError(f"{name} is larger than the limit of {MAX_INPUT_MIB} MiB. Split it.")
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        raise GraftError(f"{name} is not text ({error}). Save it as UTF-8.") from None


def read_inputs(root: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Those of these files that exist."""
    return {name: read_input(root / name) for name in names if (root / name).is_file()}


def lines_of(files: Mapping[str, bytes], name: str) -> list[str]:
    """The lines of a text file, whatever its line ends and byte-order mark."""
    if name not in files:
        raise GraftError(f"{name} is missing. Restore it from git.")
    return decode_file(files[name], name).splitlines()


def read_lines(root: Path, name: str) -> list[str]:
    return lines_of(read_inputs(root, [name]), name)


def without_comment(line: str) -> str:
    return line.partition("#")[0].strip()


def replacing_entries(
    lines: Sequence[str], entries: Iterable[str], *, entry_mark: str | None = None
) -> bytes:
    """A new text for a file that people edit: its comments, then these entries.

    A comment that begins with entry_mark is part of an old entry.
    """
    comments = [line[line.index("#") :] for line in lines if "#" in line]
    kept = [line for line in comments if not (entry_mark and line.startswith(entry_mark))]
    return encode("".join(f"{line}\n" for line in (*kept, *entries)))


def leaves_tree(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return not parts or parts[0] == "/" or ".." in parts or ".git" in map(str.lower, parts)


def is_litter(relative: Path) -> bool:
    """Whether Python, an editor or a merge left this file behind."""
    if any(part.startswith(".") or part == "__pycache__" for part in relative.parts):
        return True
    return relative.name.endswith(("~", "#", ".pyc", ".orig", ".rej"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(files: Iterable[tuple[str, bytes]]) -> str:
    """One sha256 over names, contents and their order."""
    digest = hashlib.sha256()
    for name, data in files:
        digest.update(encode(f"{name}\0{len(data)}\0") + data)
    return digest.hexdigest()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Ctrl-C waits for the end of the block, in its child processes too."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for other processes that hold this folder. The lock ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # A git that outlives a killed command is still at work, and keeps the lock.
        os.set_inheritable(descriptor, True)
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def remove_partial_files(folder: Path) -> None:
    """Those of killed commands. A writer that is alive holds a lock on its own."""
    for partial in folder.glob(_PARTIAL):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


@contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """A hidden, empty file. It is removed at the end, unless it has been given a name."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_partial_files(folder)
    while True:
        partial = folder / f".{uuid.uuid4().hex}.partial"
        try:
            with writing(folder), partial.open("xb") as file:
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # Or another command removed it before it was locked.
                    yield partial
                    return
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A place for a file that takes its name only if the block ends without an error."""
    with partial_file(path.parent) as partial, writing(path):
        yield partial
        partial.replace(path)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file
