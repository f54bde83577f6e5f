"""Accounting for every line of a unified diff.

git applies the hunks, but it skips in silence whatever lies between and after them. So it is given
only what has been read here, and a line that belongs to nothing is an error.

Reading takes linear time: no pattern may scan the same lines again from each of many starts.
"""

import re
from dataclasses import dataclass

# What quilt, Subversion, CVS, JetBrains' editors and diff -r put above a file's header.
_LEAD_IN = (
    rb"(Index: .*\n((IDEA additional info:|Subsystem: |<\+>).*\n)*)?"
    rb"(=+\n((RCS file: |retrieving revision ).*\n)*)?(diff -(?!-git ).*\n)?"
)
_NAMES = re.compile(rb"--- .*\n\+\+\+ ")
_FILE_START = re.compile(
    rb"^%b(?P<header>diff --git |%b)" % (_LEAD_IN, _NAMES.pattern), re.MULTILINE
)
_DIVIDER = re.compile(rb"^---\r?\n", re.MULTILINE)
_TOTALS = re.compile(
    rb"^ (\d{1,9}) files? changed(?:, (\d{1,9}) insertions?\(\+\))?(?:, (\d{1,9}) deletion)?",
    re.MULTILINE,
)
_COLOURED = re.compile(rb"^(\x1b\[[\d;]*m)+(diff -|--- |@@ -)", re.MULTILINE)
# Changes in a form that git would skip.
_STRAY = re.compile(
    rb"^(@@ -\d|\*{15}$|Only in \S+: |Binary files .* differ$|diff -.*\n[\d,]+[acd][\d,]+$"
    rb"|(Files|Symbolic links) \S+ and \S+ differ$|Index: .*\n(=+$|IDEA additional info:))",
    re.MULTILINE,
)
_CHANGE = re.compile(
    b"|".join(each.pattern for each in (_FILE_START, _STRAY, _COLOURED)), re.MULTILINE
)
_GIT_HEADER = re.compile(
    rb"(old|new|new file|deleted file) mode |(copy|rename) (from|to|old|new) "
    rb"|(dis)?similarity index |index [0-9a-f]"
)
# Headers that promise a change of content. The hashes are those of the empty file.
_NEEDS_HUNK = re.compile(rb"^index (?!.*(e69de29|473a0f4))|^similarity index \d\d?%", re.MULTILINE)
_BINARY = re.compile(rb"GIT binary patch$|Binary files .* differ$")
_BINARY_DATA = re.compile(rb"(literal|delta) \d+$|[A-Za-z][!-~]{5,}$|$")
_HUNK = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_NO_NEWLINE = re.compile(rb"\\ ")
# Blank lines, and the footnotes of git format-patch.
_GAP = re.compile(rb"\s*$|(base-commit|prerequisite-patch-id): [0-9a-f]+$")
_SIGNATURE = re.compile(rb"--[^\S\n]*\n([^\S\n]*\n)*\S")
_NO_SIGNATURE = re.compile(rb"^([-+]|@@|diff |Subject: )|" + _STRAY.pattern, re.MULTILINE)
_PREFIX = re.compile(rb'(?:^--- |^\+\+\+ |^diff --git )"?([^/\s]+)/', re.MULTILINE)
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
        return set(_PREFIX.findall(self.header))


def starts_diff(text: bytes, offset: int) -> bool:
    """Whether the line that begins there would not be read as text in a description."""
    return bool(_CHANGE.match(text, offset) or _DIVIDER.match(text, offset))


def first_change(text: bytes) -> int | None:
    """The offset of the first line that is like a diff's, of whatever form."""
    found = _CHANGE.search(text)
    return found.start() if found else None


def read_diff(
    text: bytes, first_line: int = 1, *, mail: bool = False
) -> tuple[bytes, list[FileDiff]]:
    """The description, and each file's part. Notes below a `---` line are in neither."""

    def line_at(offset: int) -> int:
        return first_line + text.count(b"\n", 0, offset)

    if coloured := _COLOURED.search(text):
        raise DiffError(
            line_at(coloured.start()),
            "it holds a terminal's colour codes. Write it again with git diff --no-color.",
        )
    start = found.start() if (found := _CHANGE.search(text)) else len(text)
    if found and not _FILE_START.match(text, start):
        raise DiffError(
            line_at(start),
            "this is a change that no unified diff holds. Write the patch with git diff or "
            "diff -Nru. If it is only quoted, begin its lines with '> '.",
        )
    divider = _DIVIDER.search(text, 0, start)
    # With no `---` line, only a blank line tells a mail's own diff from one that it quotes.
    parts = _Reader(text, start, line_at(start)).files(allow_gaps=bool(divider) or not mail)
    for totals in [*_TOTALS.finditer(text, divider.end() if divider else 0, start)][-1:]:
        files, added, removed = map(int, totals.groups(b"0"))
        lines = sum(part.body.count(b"\n+") + part.body.count(b"\n-") for part in parts)
        if len(parts) < files or lines < added + removed:
            raise DiffError(
                line_at(totals.start()),
                f"this diffstat counts {added + removed} lines in {files} files, but the diff "
                f"changes {lines} in {len(parts)}. Restore what was cut off. "
                "If it was taken out on purpose, remove this line.",
            )
    return text[: divider.start() if divider else start], parts


class _Reader:
    def __init__(self, text: bytes, offset: int, line: int) -> None:
        self._text, self._at, self._line, self._restored = text, offset, line, 0

    def files(self, allow_gaps: bool) -> list[FileDiff]:
        parts = []
        while self._peek():
            parts.append(self._file())
            gap = self._take_while(_GAP)
            if not self._peek() or self._is_signature():
                break
            if gap and not allow_gaps:
                raise self._error(
                    "the diff above this line may be one that the message quotes. "
                    "Put a --- line and a diffstat above the real one, as git format-patch does."
                )
        return parts

    def _file(self) -> FileDiff:
        if not (start := _FILE_START.match(self._text, self._at)):
            raise self._error(
                "this line is neither description nor part of a hunk. If it belongs to the hunk "
                "above, correct the counts in that @@ line. If the diff above is only quoted, "
                "begin its lines with '> '. If another patch follows, give that a file of its own. "
                "Otherwise remove the line."
            )
        while self._at < start.start("header"):
            self._take()
        line = self._line
        header = b""
        if self._peek().startswith(b"diff --git "):
            header = self._take() + self._take_while(_GIT_HEADER)
            if _BINARY.match(self._peek()):
                return FileDiff(line, header, self._take() + self._take_while(_BINARY_DATA))
        if _NAMES.match(self._text, self._at):
            header += self._take() + self._take()
            body = self._hunks()
            return FileDiff(line, header, body, self._restored)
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
        line, lines = self._line, [self._take()]
        while old or new:
            sign = self._text[self._at : self._at + 1]
            if not sign and old == new <= _CONTEXT_LINES:
                self._restored = old
                return b"".join(lines) + b" \n" * old
            old -= sign in (b" ", b"\n", b"-")
            new -= sign in (b" ", b"\n", b"+")
            if sign not in (b" ", b"\n", b"-", b"+", b"\\") or min(old, new) < 0:
                raise self._error(f"the hunk of line {line} does not end as it says. {_RECOUNT}")
            lines.append(self._take())
        if _HUNK.match(self._peek()) and _FILE_START.match(b"".join(lines[-2:])):
            raise DiffError(line, f"this hunk runs into the next file's header. {_RECOUNT}")
        return b"".join(lines) + self._take_while(_NO_NEWLINE)

    def _is_signature(self) -> bool:
        """Whether only what git format-patch puts below a diff is left."""
        found = _SIGNATURE.match(self._text, self._at)
        return bool(found and not _NO_SIGNATURE.search(self._text, found.end() - 1))

    def _peek(self) -> bytes:
        return self._text[self._at : self._text.find(b"\n", self._at) + 1 or None]

    def _take(self) -> bytes:
        line = self._peek()
        self._at, self._line = self._at + len(line), self._line + 1
        return line

    def _take_while(self, pattern: re.Pattern[bytes]) -> bytes:
        taken = []
        while self._peek() and pattern.match(self._peek()):
            taken.append(self._take())
        return b"".join(taken)

    def _error(self, problem: str) -> DiffError:
        return DiffError(self._line, problem)
