"""Reading files that people edit, and writing files whole or not at all."""

import fcntl
import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from graft_tool.errors import GraftError


def read_lines(path: Path) -> list[str]:
    """The lines of a text file, whatever its line ends and byte-order mark."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return data.decode("utf-16" if utf16 else "utf-8-sig").splitlines()
    except FileNotFoundError:
        raise GraftError(f"{path} is missing. Restore it from git.") from None
    except UnicodeDecodeError as error:
        raise GraftError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def without_comment(line: str) -> str:
    return line.partition("#")[0].strip()


def replacing_entries(path: Path, entries: Iterable[str]) -> bytes:
    """A new text for a file that people edit: its comment lines, then these entries."""
    comments = [line for line in read_lines(path) if line.lstrip().startswith("#")]
    return "".join(f"{line}\n" for line in (*comments, *entries)).encode()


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
        digest.update(f"{name}\0{len(data)}\0".encode() + data)
    return digest.hexdigest()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for other processes that hold this folder. The lock ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A place for a file that takes its name only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file
