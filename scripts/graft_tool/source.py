"""Upstream's source: reading the sdist, and applying patches to it."""

import tarfile
import tempfile
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.files import leaves_tree
from graft_tool.git import Git
from graft_tool.patch import Patch, in_wheel


@dataclass(frozen=True)
class SourceFile:
    data: bytes
    executable: bool = False


@dataclass(frozen=True)
class Change:
    """What the series does to one path. None stands for no file."""

    before: SourceFile | None
    after: SourceFile | None


def read_sdist(sdist: Path, only: Container[str] | None = None) -> Iterator[tuple[str, SourceFile]]:
    """The files by their paths below the archive's top folder."""
    with tarfile.open(sdist) as archive:
        for member in archive:
            if member.isdir():
                continue
            path = member.name.partition("/")[2]
            if leaves_tree(path) or not member.isfile():
                raise GraftError(
                    f"{sdist} holds {member.name}, which is a link or leaves the tree. "
                    "Pin upstream's own sdist."
                )
            if only is None or path in only:
                content = archive.extractfile(member)
                assert content is not None
                yield path, SourceFile(content.read(), bool(member.mode & 0o100))


def touched_by(patches: Sequence[Patch]) -> set[str]:
    return {path for patch in patches for path in patch.paths}


def read_touched(sdist: Path, patches: Sequence[Patch]) -> dict[str, SourceFile]:
    return dict(read_sdist(sdist, touched_by(patches)))


def apply_series(stock: Mapping[str, SourceFile], patches: Sequence[Patch]) -> dict[str, Change]:
    """What the patches do to the wheel. Laying out only the files that they touch is fast."""
    touched = touched_by(patches)
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        for path in touched & stock.keys():
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).write_bytes(stock[path].data)
            (tree / path).chmod(0o755 if stock[path].executable else 0o644)
        for patch in patches:
            patch.apply(Git(tree))
        shipped = sorted(filter(in_wheel, touched))
        return {path: Change(stock.get(path), _read(tree / path)) for path in shipped}


def _read(path: Path) -> SourceFile | None:
    if not path.is_file():
        return None
    return SourceFile(path.read_bytes(), bool(path.stat().st_mode & 0o100))
