"""Reading upstream's source archive."""

import tarfile
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.files import leaves_tree
from graft_tool.series.applying import SourceFile, touched_by
from graft_tool.series.patch import Patch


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


def read_touched(sdist: Path, patches: Sequence[Patch]) -> dict[str, SourceFile]:
    return dict(read_sdist(sdist, touched_by(patches)))
