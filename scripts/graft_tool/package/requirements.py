"""Requirement lines, compared without `packaging`, which a build must not need."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from graft_tool.errors import GraftError
from graft_tool.files import decode_file
from graft_tool.series.applying import SourceFile

# Upstream's setup.py reads one of these, by the platform that it builds for.
PLATFORM_FILES = tuple(
    f"requirements/{name}.txt" for name in ("cuda", "rocm", "cpu", "xpu", "tpu", "common")
)
_SPECIFIER = (
    r"(?:[=!~<>]=|[<>]|===)\s*v?(?:\d+!)?\d+(?:\.\d+)*"
    r"(?:\.\*|(?:[._-]?(?:a|b|rc|alpha|beta|post|dev)[._-]?\d*)*(?:\+[\w.]+)?)"
)
_OPERAND = r"""(?:(?:python|platform|sys|os|implementation)_[a-z_]+|extra|"[^"]*"|'[^']*')"""
_COMPARISON = rf"[(\s]*{_OPERAND}\s*(?:[=!~<>]=|[<>]|(?:not\s+)?in)\s*{_OPERAND}[)\s]*"
_REQUIREMENT = re.compile(
    r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?:\[(?P<extras>[\w.,\s-]*)\])?\s*"
    rf"(?:@\s*(?P<url>\S+)|(?P<specifiers>{_SPECIFIER}(?:\s*,\s*{_SPECIFIER})*)?)\s*"
    rf"(?:;(?P<marker>{_COMPARISON}(?:(?:and|or){_COMPARISON})*))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Requirement:
    """Equal to another that is only spelt otherwise."""

    name: str
    extras: str
    versions: str
    condition: str
    marker: str = field(compare=False)  # The condition as it was written.

    @classmethod
    def parse(cls, line: str) -> Self | None:
        match = _REQUIREMENT.fullmatch(line.strip())
        if not match or line.count("(") != line.count(")"):
            return None
        marker = (match["marker"] or "").strip()
        return cls(
            _canonical(match["name"]),
            _in_order(_canonical(match["extras"] or "")),
            f" @ {match['url']} " if match["url"] else _in_order(match["specifiers"] or ""),
            re.sub(r"\s", "", marker).replace("'", '"'),
            marker,
        )

    def __str__(self) -> str:
        text = self.name + (f"[{self.extras}]" if self.extras else "") + self.versions
        return f"{text}; {self.marker}" if self.marker else text.rstrip()


def require_valid(line: str, place: str) -> Requirement:
    if requirement := Requirement.parse(line):
        return requirement
    raise GraftError(f"{place} holds {line!r}. Write a requirement, as in 'name>=1.2'.")


def listed_in(
    files: Mapping[str, SourceFile], path: str, above: tuple[str, ...] = ()
) -> Iterator[tuple[str, str]]:
    """Each line that upstream's setup.py takes from this file, with the file that holds it."""
    if path in above or path not in files:
        raise GraftError(f"{above[-1]} includes {path}, which is missing or a circle. Correct it.")
    for text in decode_file(files[path].data, path).splitlines():
        line = re.split(r"(?:^|\s)#", text)[0].strip()
        if line.startswith("-r "):
            included = posixpath.normpath(f"requirements/{line.split()[1]}")
            yield from listed_in(files, included, (*above, path))
        elif line and not line.startswith("--"):
            yield path, line


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _in_order(items: str) -> str:
    return ",".join(sorted(re.sub(r"\s", "", items).split(",")))
