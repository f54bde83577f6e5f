"""What became of the lines that the patches change: moved by upstream, or lost in a resolution."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from graft_tool.names.findings import Finding, Kind, Place
from graft_tool.names.patched_source import PatchedSource
from graft_tool.series.patch import Patch

_ALIKE = 0.88  # As difflib measures it. A line that moves often has a variable renamed.
_DISTINCT = 30  # Characters. A shorter line has twins by chance.
_OTHER_PLATFORM = re.compile(r"/(amd|rocm|xpu|tpu|cpu)/")


def moved_lines(
    patches: Sequence[Patch], conflicting: Collection[str], old: PatchedSource, new: PatchedSource
) -> Iterator[Finding]:
    """Where upstream has moved or copied a line that a patch hooks, if no patch hooks it there."""
    fresh: dict[str, list[str]] = {}
    for path, text in new.stock.sources.items():
        if text != (before := old.stock.sources.get(path, "")) and path in new.patched:
            for line in {*text.split("\n")} - {*before.split("\n")}:
                fresh.setdefault(line.strip(), []).append(path)
    for patch in patches:
        twins: dict[Place, tuple[str, str]] = {}
        for home, line, replaced in _hooked_lines(patch):
            was, now = (
                _lines(source.stock.sources.get(home, "")).count(line) for source in (old, new)
            )
            if patch.name in conflicting and now < was and (replaced or _is_unique(line, old)):
                word = max(re.findall(r"\w+", line), key=len, default="")
                candidates = [other for other in fresh if word in other]
                like = difflib.get_close_matches(line, candidates, cutoff=_ALIKE)
            else:
                like = [line] if replaced and line in fresh else []
            for twin, path in [(text, path) for text in like for path in fresh[text]]:
                lines = _lines(new.patched[path])
                is_new = twin not in _lines(old.stock.sources.get(path, ""))
                if is_new and twin in lines and _platform(path) in (None, _platform(home)):
                    twins[Place(path, lines.index(twin) + 1)] = f"-{line}", f"+{twin}"
        if twins:
            detail = "upstream has moved or copied a line that it hooks, and that one has no hook"
            diff = tuple(dict.fromkeys(line for pair in twins.values() for line in pair))
            yield Finding(Kind.MOVED_LINE, patch.name, detail, False, (), tuple(twins), diff)


def lost_lines(
    patches: Sequence[Patch],
    carried: Sequence[Patch],
    resolved: Collection[str],
    new: PatchedSource,
) -> Iterator[Finding]:
    """A line that went to another patch, was reworded or is now upstream's is not lost."""
    before, after = _added(patches), _added(carried)
    missing, rewordings = before - after, [*(after - before).elements()]
    for patch in (patch for patch in patches if patch.name in resolved):
        upstreams = _lines("\n".join(new.stock.sources.get(path, "") for path in patch.paths))
        lost = []
        for line in (_added([patch]) & missing).elements():
            if like := difflib.get_close_matches(line, rewordings, n=1):
                rewordings.remove(like[0])
            elif line not in upstreams:
                lost.append(f"-{line}")
        if lost:
            detail = "its resolution lacks these lines of ours"
            yield Finding(Kind.LOST_LINE, patch.name, detail, False, diff=tuple(lost))


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n")]


def _is_unique(line: str, source: PatchedSource) -> bool:
    return sum(line in text for text in source.stock.sources.values()) == 1


def _platform(path: str) -> str | None:
    match = _OTHER_PLATFORM.search(path)
    return match[1] if match else None


def _added(patches: Iterable[Patch]) -> Counter[str]:
    lines = (line for patch in patches for _, hunks in patch.hunk_lines() for line in hunks)
    return Counter(filter(None, (line[1:].strip() for line in lines if line.startswith("+"))))


def _hooked_lines(patch: Patch) -> Iterator[tuple[str, str, bool]]:
    """The path and text of each line that it replaces (True), or that it only inserts beside."""
    for path, lines in patch.hunk_lines():
        signs = "".join(line[:1] or " " for line in lines)
        beside = {
            i for run in re.finditer(r"(?<= )\++", signs) for i in (run.start() - 1, run.end())
        }
        for index, line in enumerate(lines):
            text, replaced = line[1:].strip(), signs[index] == "-"
            is_code = not text.startswith(("from ", "import ", "#"))
            if (replaced or index in beside) and is_code and len(text) >= _DISTINCT:
                yield path, text, replaced
