"""Reading upstream's source archive."""

import tarfile
import zlib
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.files import leaves_tree
from graft_tool.series.applying import SourceFile, touched_by
from graft_tool.series.areas import is_left_out
from graft_tool.series.patch import Patch


def read_sdist(sdist: Path, only: Container[str] | None = None) -> Iterator[tuple[str, SourceFile]]:
    """The files by their paths below the archive's top folder."""
    try:
        with tarfile.open(sdist) as archive:
            for member in archive:
                path = member.name.partition("/")[2]
                # The archive of a commit has links among its docs, which an sdist has as files.
                if member.isdir() or (member.issym() and is_left_out(path)):
                    continue
                if leaves_tree(path) or not member.isfile():
                    raise GraftError(
                        f"{sdist} holds {member.name}, which is a link or outside its top folder. "
                        "Pin an sdist, or the output of git archive --prefix=vllm/."
                    )
                if only is None or path in only:
                    content = archive.extractfile(member)
                    assert content is not None
                    yield path, SourceFile(content.read(), bool(member.mode & 0o100))
    except (tarfile.TarError, EOFError, zlib.error):
        raise GraftError(f"{sdist} is not a whole tar archive. Pin a .tar.gz.") from None


class _Wanted(set[str]):
    def __contains__(self, path: object) -> bool:
        return super().__contains__(path) or str(path).startswith("requirements/")


def read_touched(sdist: Path, patches: Sequence[Patch]) -> dict[str, SourceFile]:
    """The files that the patches touch, and all requirements, since those include one another."""
    return dict(read_sdist(sdist, _Wanted(touched_by(patches))))
