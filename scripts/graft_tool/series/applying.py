"""Applying patches to upstream's source."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graft_tool.git import Git
from graft_tool.series.patch import Patch, in_wheel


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
