"""One release's Python source as the name check reads it: stock, and with our changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Self

from graft_tool.names.release import Release
from graft_tool.names.words import Words
from graft_tool.series.applying import SourceFile, apply_series, python_text
from graft_tool.series.contents import HOST_COPY_TABLE, Contents


@dataclass(frozen=True)
class PatchedSource:
    stock: Release
    patched: Mapping[str, str]  # With the overlay, and any tests.
    words: Words  # Of upstream's files with the hooks.
    hooks: Mapping[str, Mapping[int, str]]  # Path, then line, to the patch that adds that line.
    host_copy_table: bytes | None = None

    @classmethod
    def of(cls, stock: Release, contents: Contents) -> Self:
        files, patched = dict(stock.files), dict(stock.sources)
        hooks: dict[str, dict[int, str]] = {}
        for patch in contents.patches:
            for path, change in apply_series(files, [patch]).items():
                earlier = hooks.pop(path, {})
                if change.after is None:
                    files.pop(path, None)
                    patched.pop(path, None)
                    continue
                files[path] = change.after
                if path.endswith(".py"):
                    hooks[path] = _owners(change.before, change.after, earlier, patch.name)
        ours = {path: files[path].data for path in hooks} | {**contents.overlay}
        patched |= {p: python_text(p, data) for p, data in ours.items() if p.endswith(".py")}
        words = stock.words | Words.of({path: patched[path] for path in hooks})
        return cls(stock, patched, words, hooks, contents.overlay.get(HOST_COPY_TABLE))


def _owners(
    before: SourceFile | None, after: SourceFile, earlier: Mapping[int, str], patch: str
) -> dict[int, str]:
    lines = after.data.splitlines()
    owners = dict.fromkeys(range(1, len(lines) + 1), patch)
    matcher = SequenceMatcher(None, before.data.splitlines() if before else [], lines)
    for old_start, new_start, size in matcher.get_matching_blocks():
        for offset in range(1, size + 1):
            del owners[new_start + offset]
            if owner := earlier.get(old_start + offset):
                owners[new_start + offset] = owner
    return owners
