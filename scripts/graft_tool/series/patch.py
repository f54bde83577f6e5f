"""One patch file: its description, the paths it touches, and what it may not do."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from graft_tool.errors import GraftError, say
from graft_tool.files import decode, decode_file, encode
from graft_tool.git import Git, GitError, scratch_git
from graft_tool.series.areas import SHIPPED_FOLDERS, Area, area_of, is_left_out, why_forbidden
from graft_tool.series.diff import DiffError, FileDiff
from graft_tool.series.messages import TRAILER, Message, read_messages, trailers

STATUSES = ("Pending", "Submitted", "Backport", "Denied", "Inappropriate")
STATUS_TRAILER = "Upstream-Status"

_STATUS_LINE = re.compile(rf"^{STATUS_TRAILER}: *(.*)", re.MULTILINE)
_HEADER_LINE = re.compile(rb"^(?:@@ -|diff --git ).*\n", re.MULTILINE)
_MOVE = re.compile(rb"^(?:rename|copy) (?:from|old) (.*)", re.MULTILINE)
_LINK_MODE = re.compile(rb"^new (file )?mode 1[26]0000", re.MULTILINE)
_FIX = "Correct the hunk, take the patch out of patches/, or leave out its feature with --only."
_FIX_IMPORT = (
    "If it was made for another release: run scripts/graft checkout, apply it there with "
    "git apply --reject, finish it by hand, commit and export."
)


@dataclass(frozen=True)
class FileEdit:
    path: str
    added: int
    removed: int


@dataclass(frozen=True)
class _Part:
    """One file's diff, as git understands it."""

    diff: FileDiff
    message: int  # Which of the file's messages holds it.
    edit: FileEdit
    source: str  # Another path than the edit's, for a rename or a copy.
    binary: bool

    @property
    def paths(self) -> tuple[str, str]:
        return self.edit.path, self.source

    @property
    def left_out(self) -> bool:
        return all(map(is_left_out, self.paths))


@dataclass(frozen=True)
class Patch:
    name: str  # As in the series: feature/purpose.patch
    data: bytes
    origin: str | None = None  # The file that it comes from, while it is not in patches/.

    def __str__(self) -> str:
        return self.origin or f"patches/{self.name}"

    @property
    def folder(self) -> str:
        return self.name.partition("/")[0] if "/" in self.name else ""

    @cached_property
    def text(self) -> bytes:
        """The same however an editor has saved the file."""
        text = encode(decode_file(self.data, self))
        # A CR after a diff's own headers is the editor's. One in a hunk alone is the file's.
        if (headers := _HEADER_LINE.findall(text)) and headers[-1].endswith(b"\r\n"):
            text = text.replace(b"\r\n", b"\n").removesuffix(b"\r")
        elif not headers and b"\r@@ -" in text:
            raise GraftError(f"{self} has lines that end in CR alone. Save it with LF.")
        return text.removesuffix(b"\n") + b"\n"

    @cached_property
    def messages(self) -> Sequence[Message]:
        try:
            return read_messages(self.text)
        except DiffError as error:
            raise self._invalid(error.line, str(error)) from None

    @cached_property
    def diff(self) -> bytes:
        return b"---\n" + b"".join(diff.text for each in self.messages for diff in each.diffs)

    @cached_property
    def description(self) -> str:
        """The text above the diff, which is the message of the patch's commit."""
        return "\n\n".join(message.description for message in self.messages)

    @cached_property
    def status(self) -> str | None:
        # A status in the midst of the text, as Yocto allows it, counts where there is no trailer.
        values = trailers(self.description, STATUS_TRAILER) or _STATUS_LINE.findall(
            self.description
        )
        return (re.split(r"\W", values[0])[0] or None) if values else None

    def say_quotations(self) -> None:
        for line in filter(None, (message.quotation for message in self.messages)):
            say(f"{self}:{line}: the message quotes this diff, so it is not applied")

    @property
    def edits(self) -> tuple[FileEdit, ...]:
        return tuple(part.edit for part in self._parts)

    def hunk_lines(self) -> Iterator[tuple[str, list[str]]]:
        """Each file that a build takes, and its hunks' lines with their signs."""
        for part in (part for part in self._parts if not (part.left_out or part.binary)):
            yield part.source, decode(part.diff.body, "utf-8").split("\n")

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """Every path that the patch reads or writes, as git understands it."""
        return tuple(sorted({path for part in self._parts for path in part.paths}))

    @property
    def is_empty(self) -> bool:
        return not any(message.diffs for message in self.messages)

    @property
    def ships_binary(self) -> bool:
        return any(part.binary and not part.left_out for part in self._parts)

    def check_paths(self) -> None:
        if self.is_empty:
            raise GraftError(
                f"{self} is not a valid unified diff: it holds no change. "
                "Write it again with git diff, or if it is meant to be empty, drop it."
            )
        # These show if a prefix is a tree's name, as in diff -r vllm.orig vllm.
        shipping = (part for part in self._parts if area_of(part.edit.path) is Area.WHEEL)
        trees = {prefix for part in shipping for prefix in part.diff.prefixes}
        changed: set[tuple[int, str]] = set()
        for part in self._parts:
            for fault in _faults_of(part, trees, changed):
                raise GraftError(f"{self}:{part.diff.line} {fault}")
            changed.add((part.message, part.edit.path))

    def description_faults(self) -> list[str]:
        faults = []
        body = self.description.splitlines()[1:]
        if not any(line.strip() and not TRAILER.match(line) for line in body):
            faults.append(f"{self} does not say why it exists. Add a paragraph below its subject.")
        if self.status not in STATUSES:
            faults.append(
                f"{self} has no valid upstream status. End its description with "
                f"'{STATUS_TRAILER}: ' and one of {', '.join(STATUSES)}."
            )
        return faults

    def applies_whole(self, git: Git, *flags: str) -> bool:
        """Whether it would apply, with the parts that a build leaves out."""
        return git.succeeds("apply", "-p1", "--check", *flags, stdin=self.diff)

    def apply(self, git: Git, *flags: str, whole: bool = False) -> None:
        """Every line of context must match: git knows no fuzz."""
        # One message at a time: within a diff, a rename reads its file as it was before that diff.
        for _, group in groupby(self._parts, lambda part: part.message):
            parts = [part for part in group if whole or not part.left_out]
            try:
                if diff := b"".join(part.diff.text for part in parts):
                    git.run("apply", "-p1", "--whitespace=nowarn", *flags, stdin=diff)
            except GitError as error:
                fix = _FIX_IMPORT if self.origin else _FIX
                if parts[-1].diff.restored:
                    fix = f"It {_cut_short(parts[-1].diff)}"
                raise GraftError(
                    f"{self} does not apply to upstream's source:\n{error.detail}\n{fix}"
                ) from None

    @cached_property
    def _parts(self) -> list[_Part]:
        diffs = [(n, diff) for n, message in enumerate(self.messages) for diff in message.diffs]
        rows = self._count_lines([diff for _, diff in diffs])
        # git lists only the target of a rename, so it is asked for the source as a copy's target.
        moves = [
            FileDiff(diff.line, b"diff --git a/x b/x\ncopy from x\ncopy to %b\n" % move[1], b"")
            for _, diff in diffs
            if (move := _MOVE.search(diff.header))
        ]
        sources = (path for _, _, path in self._count_lines(moves))
        parts = []
        for (number, diff), (added, removed, path) in zip(diffs, rows, strict=True):
            source = next(sources) if _MOVE.search(diff.header) else path
            counts = (0, 0) if added == "-" else (int(added), int(removed))
            parts.append(_Part(diff, number, FileEdit(path, *counts), source, added == "-"))
        return parts

    def _count_lines(self, diffs: Sequence[FileDiff]) -> list[list[str]]:
        """A row of git's for each diff."""
        if not diffs:
            return []
        text, problem = b"".join(diff.text for diff in diffs), "git skips a part"
        try:
            with scratch_git() as git:
                listing = git.text("apply", "-p1", "--numstat", "-z", stdin=text)
            rows = [row.split("\t", 2) for row in listing.split("\0") if row]
            if len(rows) == len(diffs):
                return rows
        except GitError as error:
            problem = re.sub(r"^error: | \(?(at |on )?line \d+\)?", "", error.detail)
        if half := len(diffs) // 2:
            self._count_lines(diffs[:half])
            self._count_lines(diffs[half:])
        raise self._invalid(
            diffs[0].line,
            f"{problem}. Write it again with scripts/graft export, git diff or quilt refresh.",
        )

    def _invalid(self, line: int, problem: str) -> GraftError:
        return GraftError(f"{self}:{line} is not a valid unified diff: {problem}")


def _faults_of(part: _Part, trees: set[bytes], changed: set[tuple[int, str]]) -> Iterator[str]:
    """`changed` has the message and the path of each earlier part."""
    path = part.edit.path
    if area_of(path) in (Area.LEFT_OUT, Area.UNKNOWN):
        for prefix in part.diff.prefixes - trees:
            if (folder := decode(prefix, "utf-8")) in SHIPPED_FOLDERS:
                yield (
                    f"names {folder}/{path} with no prefix, so -p1 makes it {path}. "
                    "Begin its paths with a/ and b/."
                )
    for each in part.paths:
        if reason := why_forbidden(each):
            yield f"changes {each}, {reason}. Correct or remove that part."
    if _LINK_MODE.search(part.diff.header):
        yield "makes a link, which could leave the tree. Remove that part."
    if part.left_out:
        if part.diff.restored:  # It is not applied, so nothing shows that the lines were blank.
            yield _cut_short(part.diff)
    elif part.binary:
        yield f"changes the binary file {path}. Remove that part."
    elif is_left_out(part.source):
        yield f"takes {path} from {part.source}, which is left out. Add it as a new file."
    elif b"\nrename " in part.diff.header and (part.message, part.source) in changed:
        yield f"renames {part.source}, which an earlier part changes. Split the patch there."


def _cut_short(diff: FileDiff) -> str:
    return (
        f"ends {diff.restored} lines before its last hunk does, so it is not a valid unified diff. "
        "Restore those lines, and all that was cut off after them."
    )
