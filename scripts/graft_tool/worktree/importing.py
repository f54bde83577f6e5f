"""Adding a patch file from elsewhere to the series, in the form that export writes."""

import codecs
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from graft_tool.errors import GraftError, say
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.applying import touched_by
from graft_tool.series.patch import STATUSES, Patch, in_wheel, with_trailer
from graft_tool.worktree.commits import (
    OWN_FOLDER,
    commit_patches,
    import_release,
    name_from,
    patches_between,
)
from graft_tool.worktree.tree import init_repository

_MAIL_START = re.compile(rb"^(?=From [0-9a-f]{40,} Mon Sep 17 00:00:00 2001$)", re.MULTILINE)
_HAS_DIFF = re.compile(rb"^(diff --git |@@ )", re.MULTILINE)


def import_patches(
    project: Project, downloads: Downloads, files: Sequence[Path], status: str | None = None
) -> list[Patch]:
    """Append each commit in these files to the series, or none if one does not apply."""
    if status is not None and re.split(r"\W", status)[0] not in STATUSES:
        raise GraftError(f"--status is {status!r}. Begin it with one of {', '.join(STATUSES)}.")
    series = project.patches()
    incoming: list[Patch] = []
    for file in files:
        for patch in _commits_in(file, status):
            taken = {other.name for other in (*series, *incoming)}
            incoming.append(Patch(_free_name(patch.name, taken), patch.data, patch.origin))
    if not incoming:
        raise GraftError(
            "nothing there changes a file under vllm/. Paths must be as for patch -p1."
        )

    with tempfile.TemporaryDirectory() as scratch:
        git = init_repository(Path(scratch))
        # Of the new patches' files, only the wheel's: the other parts are left out.
        paths = set(filter(in_wheel, touched_by(incoming))) | touched_by(series)
        pins = project.pins()
        stock = import_release(git, pins.release, read_sdist(downloads.fetch(pins.sdist()), paths))
        before = commit_patches(git, stock, series)
        after = commit_patches(git, before, incoming, wheel_only=True)
        added = patches_between(git, before, after)
    project.write([*series, *added])
    for fault in (fault for patch in added for fault in patch.description_faults()):
        say(f"warning: {fault}")
    return added


def _commits_in(file: Path, status: str | None) -> Iterator[Patch]:
    data = file.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if not _HAS_DIFF.search(data):
        raise GraftError(f"{file} holds no diff. Give the output of git format-patch or git diff.")
    # A cover letter has no diff.
    for mail in filter(_HAS_DIFF.search, _MAIL_START.split(data + b"\n")):
        found = Patch(file.name, mail, str(file))
        found.check_paths()
        description = found.description or file.stem
        subject = description.partition("\n")[0]
        if outside := [path for path in found.paths if not in_wheel(path)]:
            say(f"'{subject}': leaving out what is not in the wheel: {', '.join(outside)}")
        if len(outside) == len(found.paths):
            continue
        if status or not found.status:
            description = re.sub(r"^Upstream-Status:.*\n?", "", description, flags=re.M).strip()
            description = with_trailer(description, f"Upstream-Status: {status or 'Pending'}")
        yield Patch(
            name_from(subject, OWN_FOLDER), f"{description}\n".encode() + found.diff, str(file)
        )


def _free_name(name: str, taken: set[str]) -> str:
    stem, dot, suffix = name.rpartition(".")
    names = (name, *(f"{stem}-{number}{dot}{suffix}" for number in range(2, len(taken) + 3)))
    return next(name for name in names if name not in taken)
