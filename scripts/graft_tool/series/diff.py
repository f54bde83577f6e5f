"""Accounting for every line of a unified diff.

git applies the hunks, but it skips in silence whatever lies between and after them. So it is given
only what has been read here, and a line that belongs to nothing is an error.
"""

import re
from dataclasses import dataclass

_FILE_START = re.compile(
    rb"^(diff --git |(Index: .*\n)?(=+\n)?(diff -.*\n)?--- .*\n\+\+\+ )", re.MULTILINE
)
_DIVIDER = re.compile(rb"^---\r?\n", re.MULTILINE)
# In a mail, a diff above this is one that the message quotes.
_DIFFSTAT = re.compile(
    rb"^---\n(?:(?!---$|diff --git ).*\n)*? \d+ files? changed.*\n(?: .*\n)*\n(?=diff -)",
    re.MULTILINE,
)
# Changes in a form that git would skip.
_STRAY = re.compile(
    rb"^(@@ -\d|\*{15}$|Only in \S+: |Binary files .* differ$|diff -.*\n[\d,]+[acd][\d,]+$)",
    re.MULTILINE,
)
_LEAD_IN = re.compile(rb"Index: |=+$|diff -(?!-git )")
_GIT_HEADER = re.compile(
    rb"(old|new|new file|deleted file) mode |(copy|rename) (from|to|old|new) "
    rb"|(dis)?similarity index |index [0-9a-f]"
)
# Headers that promise a change of content. The hashes are those of the empty file.
_NEEDS_HUNK = re.compile(rb"^index (?!.*(e69de29|473a0f4))|^similarity index \d\d?%", re.MULTILINE)
_BINARY = re.compile(rb"GIT binary patch$|Binary files .* differ$")
_BINARY_DATA = re.compile(rb"(literal|delta) \d+$|[A-Za-z][!-~]{5,}$|$")
_HUNK = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_FOOTNOTE = re.compile(rb"(base-commit|prerequisite-patch-id): [0-9a-f]+$")
_NAME = re.compile(rb'(?:^--- |^\+\+\+ |^diff --git )"?([^/\s]+)/', re.MULTILINE)
_CONTEXT_LINES = 3
_RECOUNT = "Correct the counts in the hunk's @@ line, or write the patch again."


class DiffError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass(frozen=True)
class FileDiff:
    line: int
    header: bytes
    body: bytes
    # Editors trim blank lines at the end of a file. These many were put back, as context.
    restored: int = 0

    @property
    def text(self) -> bytes:
        return self.header + self.body

    @property
    def prefixes(self) -> set[bytes]:
        """What -p1 takes off its paths."""
        return set(_NAME.findall(self.header))


def starts_diff(text: bytes) -> bool:
    """Whether this, at the start of a line in a description, would not be read as text."""
    return any(pattern.match(text) for pattern in (_FILE_START, _DIVIDER, _STRAY))


def read_diff(
    text: bytes, first_line: int = 1, *, mail: bool = False
) -> tuple[bytes, list[FileDiff]]:
    """The description, and each file's part. Notes below a `---` line are in neither."""
    stat = _DIFFSTAT.search(text) if mail else None
    quoted = stat.start() if stat else 0
    found = _FILE_START.search(text, quoted)
    start = found.start() if found else len(text)
    if stray := _STRAY.search(text, quoted, start):
        raise DiffError(
            first_line + text.count(b"\n", 0, stray.start()),
            "this is a change that no unified diff holds. Write the patch with git diff or "
            "diff -Nru. If it is only quoted, begin its lines with '> '.",
        )
    divider = stat or _DIVIDER.search(text, 0, start)
    reader = _Reader(text[start:], first_line + text.count(b"\n", 0, start))
    # With no `---` line, only a blank line tells a mail's own diff from one that it quotes.
    parts = reader.files(allow_gaps=bool(divider) or not mail)
    return text[: divider.start() if divider else start], parts


class _Reader:
    def __init__(self, text: bytes, first_line: int) -> None:
        self._lines = [line + b"\n" for line in text.split(b"\n")[:-1]]
        self._first_line, self._at, self._restored = first_line, 0, 0

    def files(self, allow_gaps: bool) -> list[FileDiff]:
        parts = []
        while self._peek():
            parts.append(self._file())
            gap = self._take_while(re.compile(rb"\s*$"))
            if self._is_end():
                break
            if gap and not allow_gaps:
                raise self._error(
                    "the diff above this line may be one that the message quotes. "
                    "Put a --- line and a diffstat above the real one, as git format-patch does."
                )
        return parts

    def _file(self) -> FileDiff:
        start = self._at
        self._take_while(_LEAD_IN)
        line = self._first_line + self._at
        header = b""
        if self._peek().startswith(b"diff --git "):
            header = self._take() + self._take_while(_GIT_HEADER)
            if _BINARY.match(self._peek()):
                return FileDiff(line, header, self._take() + self._take_while(_BINARY_DATA))
        if self._peek().startswith(b"--- ") and self._peek(1).startswith(b"+++ "):
            header += self._take() + self._take()
            body = self._hunks()
            return FileDiff(line, header, body, self._restored)
        if not header:
            self._at = start
            raise self._error(
                "this line is neither description nor part of a hunk. If it belongs to the hunk "
                "above, correct the counts in that @@ line. If the diff above is only quoted, "
                "begin its lines with '> '. Otherwise remove the line."
            )
        if header.count(b"\n") == 1 or _NEEDS_HUNK.search(header):
            raise DiffError(line, "this file's hunks are missing. Write the patch again.")
        return FileDiff(line, header, b"")

    def _hunks(self) -> bytes:
        hunks = []
        while match := _HUNK.match(self._peek()):
            hunks.append(self._hunk(int(match[1]), int(match[2] or 1), int(match[3] or 1)))
        if not hunks:
            raise self._error("a hunk's @@ line must stand here. Write the patch again.")
        return b"".join(hunks)

    def _hunk(self, position: int, old: int, new: int) -> bytes:
        if position and not old:
            # git would add its lines at the end of the file.
            raise self._error("this hunk has no context. Write the patch without -U0.")
        line, lines = self._first_line + self._at, [self._take()]
        while old or new:
            if not self._peek() and old == new <= _CONTEXT_LINES:
                self._restored = old
                return b"".join(lines) + b" \n" * old
            sign = self._peek()[:1]
            old -= sign in (b" ", b"\n", b"-")
            new -= sign in (b" ", b"\n", b"+")
            if sign not in (b" ", b"\n", b"-", b"+", b"\\") or min(old, new) < 0:
                raise self._error(f"the hunk of line {line} does not end as it says. {_RECOUNT}")
            lines.append(self._take())
        if _HUNK.match(self._peek()) and _FILE_START.match(b"".join(lines[-2:])):
            raise DiffError(line, f"this hunk runs into the next file's header. {_RECOUNT}")
        return b"".join(lines) + self._take_while(re.compile(rb"\\ "))

    def _is_end(self) -> bool:
        """Whether only what git format-patch puts below a diff is left."""
        rest = [line for line in self._lines[self._at :] if line.strip()]
        while rest and _FOOTNOTE.match(rest[0]):
            del rest[0]
        if not rest:
            return True
        changes = (b"+", b"-", b"@@", b"diff ")
        is_signature = rest[0].rstrip() == b"--" and rest[1:] and not rest[1].startswith(b" ")
        return bool(is_signature) and not any(line.startswith(changes) for line in rest[1:])

    def _peek(self, ahead: int = 0) -> bytes:
        return b"".join(self._lines[self._at + ahead : self._at + ahead + 1])

    def _take(self) -> bytes:
        self._at += 1
        return self._lines[self._at - 1]

    def _take_while(self, pattern: re.Pattern[bytes]) -> bytes:
        taken = []
        while self._peek() and pattern.match(self._peek()):
            taken.append(self._take())
        return b"".join(taken)

    def _error(self, problem: str) -> DiffError:
        return DiffError(self._first_line + self._at, problem)
