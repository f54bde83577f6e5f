"""Applying patches to upstream's source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from graft_tool.errors import GraftError, say, writing
from graft_tool.git import scratch_git
from graft_tool.series.areas import in_wheel, is_left_out
from graft_tool.series.patch import Patch


@dataclass(frozen=True)
class SourceFile:
    data: bytes
    executable: bool = False


@dataclass(frozen=True)
class Change:
    """What the series does to one path. None stands for no file."""

    before: SourceFile | None
    after: SourceFile | None


def touched_by(patches: Sequence[Patch]) -> set[str]:
    return {path for patch in patches for path in patch.paths}


def apply_series(stock: Mapping[str, SourceFile], patches: Sequence[Patch]) -> dict[str, Change]:
    """What the patches do to the wheel's files."""
    return {path: change for path, change in apply_all(stock, patches).items() if in_wheel(path)}


def apply_all(
    stock: Mapping[str, SourceFile], patches: Sequence[Patch], *, with_left_out: bool = False
) -> dict[str, Change]:
    """What they do to the whole source. Laying out only the files that they touch is fast."""
    touched = touched_by(patches)
    with scratch_git() as git:
        write_tree(git.folder, {path: stock[path] for path in touched & stock.keys()})
        for patch in patches:
            whole = with_left_out and patch.applies_whole(git)
            patch.apply(git, whole=whole)
            if with_left_out and not whole:
                say_left_out(patch, "do not all apply")
        paths = [path for path in sorted(touched) if with_left_out or not is_left_out(path)]
        return {path: Change(stock.get(path), _read(git.folder / path)) for path in paths}


def say_left_out(patch: Patch, why: str = "are not in the wheel") -> None:
    if paths := list(filter(is_left_out, patch.paths)):
        say(f"{patch}: leaving out the parts that {why}: {', '.join(paths)}")


def write_tree(folder: Path, files: Mapping[str, SourceFile]) -> None:
    for path, file in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with writing(folder / path):
            (folder / path).write_bytes(file.data)
        (folder / path).chmod(0o755 if file.executable else 0o644)


def require_readable(changes: Mapping[str, Change]) -> None:
    """A patch may be saved in another encoding than the Python that it changes."""
    for path, change in changes.items():
        if change.after and path.endswith(".py"):
            python_text(path, change.after.data)


def python_text(path: str, data: bytes) -> str:
    """As Python would read the file."""
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeDecodeError) as error:
        raise GraftError(
            f"Python cannot read {path} ({error}). Save it, or the patch that changes it, as UTF-8."
        ) from None


def _read(path: Path) -> SourceFile | None:
    if not path.is_file():
        return None
    return SourceFile(path.read_bytes(), bool(path.stat().st_mode & 0o100))
