"""What a check of our code against a release reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from graft_tool.series.contents import TEST_FOLDERS


class Kind(StrEnum):
    """The likeliest to do harm comes first."""

    SYNTAX = "syntax"
    LOST_LINE = "lost-line"
    MOVED_LINE = "moved-line"
    FIELD = "field"
    NEW_FIELD = "new-field"
    GONE = "gone"
    MOVED = "moved"
    ABSTRACT = "abstract"
    SIGNATURE = "signature"
    HOST_COPY = "host-copy"
    TOOLCHAIN = "toolchain"
    SHADOWED = "shadowed"
    BODY = "body"
    REQUIREMENTS = "requirements"
    OBSOLETE = "obsolete"


@dataclass(frozen=True)
class Place:
    path: str
    line: int
    patch: str | None = None  # For a line of a hook, the patch that adds it.

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" + (f" ({self.patch})" if self.patch else "")

    @property
    def ships(self) -> bool:
        return self.path.partition("/")[0] not in TEST_FOLDERS

    @property
    def serves(self) -> bool:
        """Whether this code runs in a server."""
        return self.ships and not self.path.startswith("vllm_overlay/cli/")


@dataclass(frozen=True)
class Finding:
    kind: Kind
    name: str
    detail: str
    breaks: bool  # If not, our code may still be right, and someone must read it to know.
    moved_to: tuple[str, ...] = ()
    places: tuple[Place, ...] = ()
    diff: tuple[str, ...] = ()  # The lines that changed, each after its - or +.


def by_harm(findings: Iterable[Finding]) -> list[Finding]:
    """Breaks first. Then what a server runs comes before the commands and the tests."""

    def rank(finding: Finding) -> tuple[bool, bool, int, str]:
        serves = any(place.serves for place in finding.places)
        serves |= finding.kind in (Kind.LOST_LINE, Kind.TOOLCHAIN)
        return not finding.breaks, not serves, [*Kind].index(finding.kind), finding.name

    return sorted(findings, key=rank)
