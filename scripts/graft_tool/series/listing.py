"""The quilt series in patches/: reading it, and the files for a changed one."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from graft_tool.errors import GraftError
from graft_tool.files import (
    digest_of,
    encode,
    is_litter,
    leaves_tree,
    lines_of,
    read_lines,
    without_comment,
)
from graft_tool.series.diff import first_change
from graft_tool.series.patch import Patch

PATCH_SUFFIXES = (".patch", ".diff")
SERIES_FILE = "patches/series"


def series_paths(root: Path) -> list[str]:
    """From the root: what the series lists, and all else in its folder."""
    found = (path.relative_to(root) for path in (root / "patches").rglob("*"))
    listed = (f"patches/{name}" for name in _listed_names(read_lines(root, SERIES_FILE)))
    return sorted({*listed, *(str(path) for path in found if not is_litter(path))})


def read_series(inputs: Mapping[str, bytes]) -> list[Patch]:
    """The patches in order. The series and the folder must name the same files."""
    names = _listed_names(lines_of(inputs, SERIES_FILE))
    for name in names:
        if f"patches/{name}" not in inputs:
            raise GraftError(
                f"patches/series lists {name}, but patches/{name} is missing. "
                "Restore the file, or remove the line."
            )
    for path in sorted(inputs.keys() - {f"patches/{name}" for name in names}):
        _require_no_patch(path, inputs[path])
    patches = [Patch(name, inputs[f"patches/{name}"]) for name in names]
    for patch in patches:
        patch.check_paths()
    return patches


def series_files(
    folder: Path, lines: Sequence[str], patches: Sequence[Patch], untouched: Collection[str]
) -> dict[str, bytes | None]:
    """What to write, and what to delete (None), for the folder to hold these patches.

    `lines` are those of its series. The untouched ones stay too, in their places in the series.
    """
    old_names = _listed_names(lines)
    if clashes := [patch for patch in patches if patch.name in untouched]:
        raise GraftError(
            f"a commit would overwrite {clashes[0]}, which is not in this tree. Reword it."
        )
    for patch in patches:
        if patch.name not in old_names and (folder / patch.name).exists():
            raise GraftError(f"{patch} exists, and is not in patches/series. Move it away.")
    names = names_after(old_names, patches, untouched)
    files: dict[str, bytes | None] = {name: None for name in old_names if name not in untouched}
    files |= {patch.name: patch.data for patch in patches}
    if names != old_names:
        files["series"] = encode(_series_text(lines, names))
    return files


def names_after(
    old_names: Sequence[str], patches: Sequence[Patch], untouched: Collection[str]
) -> list[str]:
    """The series with these patches in the places of all but the untouched ones."""
    coming = (patch.name for patch in patches)
    places = [name if name in untouched else next(coming, None) for name in old_names]
    return [*filter(None, places), *coming]


def series_digest(patches: Sequence[Patch]) -> str:
    return digest_of((patch.name, patch.data) for patch in patches)


def _require_no_patch(path: str, data: bytes) -> None:
    unlisted = f"{path} is not in patches/series"
    if path.lower().endswith(PATCH_SUFFIXES):
        raise GraftError(f"{unlisted}. List it there, or move it away.")
    text = b""
    with suppress(GraftError):  # Then it is no text, or too large for a patch.
        text = Patch(path, data).text
    if (start := first_change(text)) is not None:
        line = text.count(b"\n", 0, start) + 1
        raise GraftError(
            f"{unlisted}, and has a diff at line {line}. List it there, or move it away. "
            "If the diff is only quoted, begin its lines with '> '."
        )


def _name_in(line: str) -> str | None:
    words = without_comment(line).split()
    return str(PurePosixPath(words[0])) if words else None


def _listed_names(lines: Sequence[str]) -> list[str]:
    names: list[str] = []
    for number, line in enumerate(lines, 1):
        if (name := _name_in(line)) is None:
            continue
        place = f"patches/series:{number}"
        if (options := without_comment(line).split()[1:]) not in ([], ["-p1"]):
            raise GraftError(
                f"{place} gives {name} the options {' '.join(options)!r}. Only -p1 is supported."
            )
        if leaves_tree(name):
            raise GraftError(f"{place} names {name}, which leaves patches/. Move the patch there.")
        if name in names:
            raise GraftError(f"{place} lists {name} a second time. Remove the line.")
        names.append(name)
    return names


def _series_text(old_lines: Sequence[str], names: Sequence[str]) -> str:
    """Comments at the top stay there; each other comment moves with the patch below it.

    A patch that leaves the series and has a comment stays too, commented out.
    """
    top: list[str] | None = None
    blocks: dict[str, list[str]] = {}
    dropped: list[str] = []
    comments: list[str] = []
    for line in old_lines:
        if (name := _name_in(line)) is None:
            comments.append(line)
            continue
        if top is None:
            top, comments = comments, []
        if name in names:
            blocks[name], dropped = [*dropped, *comments, line], []
        elif "#" in "".join([*comments, line]):
            dropped += [*comments, f"# {line}"]
        comments = []
    if top is None:
        top, comments = comments, []
    entries = [line for name in names for line in blocks.get(name, [name])]
    return "".join(f"{line}\n" for line in (*top, *entries, *dropped, *comments))
