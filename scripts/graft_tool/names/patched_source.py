"""One release's Python source as the name check reads it: stock, and with our changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Self

from graft_tool.series.applying import SourceFile, apply_series, python_text
from graft_tool.series.areas import in_wheel
from graft_tool.series.contents import HOST_COPY_TABLE, Contents


@dataclass(frozen=True)
class PatchedSource:
    stock: Mapping[str, str]
    patched: Mapping[str, str]  # With the overlay.
    hooks: Mapping[str, Mapping[int, str]]  # Path, then line, to the patch that adds that line.
    host_copy_table: bytes | None = None

    @classmethod
    def of(cls, stock: Mapping[str, SourceFile], contents: Contents) -> Self:
        files = dict(stock)
        hooks: dict[str, dict[int, str]] = {}
        for patch in contents.patches:
            for path, change in apply_series(files, [patch]).items():
                earlier = hooks.pop(path, {})
                if change.after is None:
                    files.pop(path, None)
                    continue
                files[path] = change.after
                if path.endswith(".py"):
                    hooks[path] = _owners(change.before, change.after, earlier, patch.name)
        files |= {path: SourceFile(data) for path, data in contents.overlay.items()}
        table = contents.overlay.get(HOST_COPY_TABLE)
        return cls(_python_text(stock), _python_text(files), hooks, table)


def _owners(
    before: SourceFile | None, after: SourceFile, earlier: Mapping[int, str], patch: str
) -> dict[int, str]:
    lines = after.data.splitlines()
    owners = dict.fromkeys(range(1, len(lines) + 1), patch)
    matcher = SequenceMatcher(None, before.data.splitlines() if before else [], lines, False)
    for old_start, new_start, size in matcher.get_matching_blocks():
        for offset in range(1, size + 1):
            del owners[new_start + offset]
            if owner := earlier.get(old_start + offset):
                owners[new_start + offset] = owner
    return owners


def _python_text(files: Mapping[str, SourceFile]) -> dict[str, str]:
    return {
        path: python_text(path, file.data)
        for path, file in files.items()
        if path.endswith(".py") and (in_wheel(path) or path.startswith("vllm_overlay/"))
    }
