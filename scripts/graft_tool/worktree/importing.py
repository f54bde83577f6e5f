"""Adding a patch file from elsewhere to the series, in the form that export writes."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from graft_tool.errors import GraftError, say
from graft_tool.files import read_input
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.applying import apply_series, require_readable, touched_by
from graft_tool.series.areas import is_left_out
from graft_tool.series.messages import as_header, with_trailer, without_trailer
from graft_tool.series.patch import STATUS_TRAILER, STATUSES, Patch
from graft_tool.worktree.commits import (
    OWN_FOLDER,
    commit_patches,
    import_release,
    name_from,
    patches_between,
)
from graft_tool.worktree.tree import init_repository


def import_patches(
    project: Project, downloads: Downloads, files: Sequence[Path], status: str | None = None
) -> list[Patch]:
    """Append each commit in these files to the series, or none if one does not apply."""
    if status is not None and re.split(r"\W", status)[0] not in STATUSES:
        raise GraftError(f"--status is {status!r}. Begin it with one of {', '.join(STATUSES)}.")
    series = project.contents().patches
    others = project.patches_besides(series)
    incoming: list[Patch] = []
    for file in files:
        for patch in _commits_in(file, status):
            taken = {*others, *(other.name for other in (*series, *incoming))}
            incoming.append(Patch(_free_name(patch.name, taken), patch.data, patch.origin))
    if not incoming:
        raise GraftError(
            "nothing there changes a file under vllm/, a requirement or compiled code. "
            "Tests, docs and the like are left out."
        )

    with tempfile.TemporaryDirectory() as scratch:
        git = init_repository(Path(scratch))
        paths = {path for path in touched_by(incoming) if not is_left_out(path)} | touched_by(
            series
        )
        pins = project.pins()
        stock = dict(read_sdist(downloads.fetch(pins.sdist()), paths))
        before = commit_patches(git, import_release(git, pins.release, stock.items()), series)
        after = commit_patches(git, before, incoming, wheel_only=True)
        added = patches_between(git, before, after)
    try:
        for patch in added:
            patch.check_paths()
        require_readable(apply_series(stock, [*series, *added]))
    except GraftError as error:
        raise GraftError(f"nothing is added, as no build would take the result: {error}") from None
    project.write([*series, *added], untouched=others)
    for fault in (fault for patch in added for fault in patch.description_faults()):
        say(f"warning: {fault}")
    return added


def _commits_in(file: Path, status: str | None) -> Iterator[Patch]:
    whole = Patch(file.name, read_input(file), str(file))
    if whole.is_empty:
        raise GraftError(f"{file} holds no diff. Give the output of git format-patch or git diff.")
    whole.check_paths()
    whole.say_quotations()
    for message in whole.messages:
        description = message.description or file.stem
        subject = description.partition("\n")[0]
        diff = b"".join(part.text for part in message.diffs)
        found = Patch(file.name, as_header(description) + diff, str(file))
        if outside := list(filter(is_left_out, found.paths)):
            say(f"'{subject}': leaving out what is not in the wheel: {', '.join(outside)}")
        if len(outside) == len(found.paths):
            continue
        if status or not found.status:
            description = without_trailer(description, STATUS_TRAILER)
            description = with_trailer(description, f"{STATUS_TRAILER}: {status or 'Pending'}")
        yield Patch(name_from(subject, OWN_FOLDER), as_header(description) + diff, str(file))


def _free_name(name: str, taken: set[str]) -> str:
    stem, dot, suffix = name.rpartition(".")
    names = (name, *(f"{stem}-{number}{dot}{suffix}" for number in range(2, len(taken) + 3)))
    return next(name for name in names if name not in taken)
