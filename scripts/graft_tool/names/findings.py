"""What the name check reports."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    GONE = "gone"
    MOVED = "moved"
    SIGNATURE = "signature"
    BODY = "body"
    ABSTRACT = "abstract"
    SHADOWED = "shadowed"
    HOST_COPY = "host-copy"
    SYNTAX = "syntax"


@dataclass(frozen=True)
class Place:
    path: str
    line: int
    patch: str | None = None  # For a line of a hook, the patch that adds it.

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" + (f" ({self.patch})" if self.patch else "")


@dataclass(frozen=True)
class Finding:
    kind: Kind
    name: str
    detail: str
    breaks: bool  # If not, our code may still be right, and someone must read it to know.
    moved_to: tuple[str, ...] = ()
    places: tuple[Place, ...] = ()
