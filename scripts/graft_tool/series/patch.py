"""One patch file: its description, the paths it touches, and what it may not do."""

import email
import email.policy
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.files import leaves_tree
from graft_tool.git import Git, GitError

STATUSES = ("Pending", "Submitted", "Backport", "Denied", "Inappropriate")

_DIFF_START = re.compile(rb"^(---\r?$|diff -|Index: |--- .*\n\+\+\+ )", re.MULTILINE)
_STATUS = re.compile(r"^Upstream-Status: *(\w+)", re.MULTILINE)
_MAIL_HEADER = re.compile(r"From:? .*\n(.+\n)*?Subject: ")
_TRAILER = re.compile(r"[\w-]+: ")
_MOVE = re.compile(rb"^(rename|copy) (from|old) ", re.MULTILINE)
_LINK_MODE = re.compile(rb"^new (file )?mode 1[26]0000", re.MULTILINE)
_FIX = "Correct the hunk, take the patch out of patches/, or leave out its feature with --only."
_FIX_IMPORT = (
    "If it was made for another release: run scripts/graft checkout, apply it there with "
    "git apply --reject, finish it by hand, commit and export."
)

# The wheel reuses upstream's binaries and metadata: a change here would apply and do nothing.
_COMPILED_TREES = ("csrc/", "cmake/", "rust/", "CMakeLists.txt", "rust-toolchain.toml")
_PACKAGING = (
    "requirements/",
    "setup.py",
    "setup.cfg",
    "pyproject.toml",
    "MANIFEST.in",
    "PKG-INFO",
    "vllm.egg-info/",
)


def in_wheel(path: str) -> bool:
    """A patch may also change upstream's tests and docs, which the wheel does not hold."""
    return path.startswith("vllm/")


def with_trailer(description: str, trailer: str) -> str:
    _, *paragraphs = description.split("\n\n")
    ends_in_trailers = paragraphs and all(map(_TRAILER.match, paragraphs[-1].splitlines()))
    return description + ("\n" if ends_in_trailers else "\n\n") + trailer


@dataclass(frozen=True)
class FileEdit:
    path: str
    added: int
    removed: int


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
    def diff(self) -> bytes:
        start = _DIFF_START.search(self.data)
        return self.data[start.start() :] if start else b""

    @cached_property
    def description(self) -> str:
        """The text above the diff, which is the message of the patch's commit."""
        header = self.data.removesuffix(self.diff).decode("utf-8-sig", errors="replace")
        text = header.replace("\r\n", "\n").strip()
        return _from_mail(text) if _MAIL_HEADER.match(text) else text

    @property
    def status(self) -> str | None:
        match = _STATUS.search(self.description)
        return match[1] if match else None

    @cached_property
    def edits(self) -> tuple[FileEdit, ...]:
        return self._count_lines()

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """Every path that the patch reads or writes, as git understands it."""
        # A rename lists only its target, so the reverse gives its source.
        sources = self._count_lines("--reverse") if _MOVE.search(self.diff) else ()
        return tuple(sorted({edit.path for edit in self.edits + sources}))

    def _count_lines(self, *flags: str) -> tuple[FileEdit, ...]:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                listing = Git(Path(scratch)).text(
                    "apply", "--numstat", "-z", *flags, stdin=self.data
                )
            except GitError as error:
                raise GraftError(
                    f"{self} is not a valid unified diff ({error.detail}). "
                    "Write it again with scripts/graft export or quilt refresh."
                ) from None
        edits = []
        for added, removed, path in (row.split("\t", 2) for row in listing.split("\0") if row):
            if added != "-":
                edits.append(FileEdit(path, int(added), int(removed)))
            elif in_wheel(path):
                raise GraftError(f"{self} changes the binary file {path}. Remove that part.")
            else:
                edits.append(FileEdit(path, 0, 0))
        return tuple(edits)

    @property
    def is_empty(self) -> bool:
        return self.diff.strip() in (b"", b"---")

    def check_paths(self) -> None:
        if self.is_empty:
            raise GraftError(f"{self} is not a valid unified diff: it changes nothing. Drop it.")
        for path in self.paths:
            if reason := _why_forbidden(path):
                raise GraftError(f"{self} changes {path}, {reason}. Remove that part.")
        if _LINK_MODE.search(self.data):
            raise GraftError(f"{self} makes a link, which could leave the tree. Remove that part.")

    def description_faults(self) -> list[str]:
        faults = []
        body = self.description.splitlines()[1:]
        if not any(line.strip() and not _TRAILER.match(line) for line in body):
            faults.append(f"{self} does not say why it exists. Add a paragraph below its subject.")
        if self.status not in STATUSES:
            faults.append(
                f"{self} has no valid upstream status. End its description with "
                f"'Upstream-Status: ' and one of {', '.join(STATUSES)}."
            )
        return faults

    def applies_whole(self, git: Git, *flags: str) -> bool:
        """Whether it would apply, with its parts outside the wheel."""
        return git.succeeds("apply", "--check", *flags, stdin=self.data)

    def apply(self, git: Git, *flags: str, whole: bool = False) -> None:
        """Every line of context must match: git knows no fuzz."""
        # With no path under vllm/, it may be made for -p0. Then it must fail, not do nothing.
        lenient = any(map(in_wheel, self.paths)) or all(
            path.startswith(("tests/", "docs/")) for path in self.paths
        )
        scope = ("--include=vllm/*",) if lenient and not whole else ()
        try:
            git.run("apply", "--whitespace=nowarn", *scope, *flags, stdin=self.data)
        except GitError as error:
            hint = " Its lines end in CRLF: save it with LF." if b"\r\n" in self.data else ""
            fix = _FIX_IMPORT if self.origin else _FIX
            raise GraftError(
                f"{self} does not apply to upstream's source:\n{error.detail}\n{fix}{hint}"
            ) from None


def _from_mail(text: str) -> str:
    """The commit message in the header that git format-patch writes."""
    header, _, body = text.partition("\n\n")
    mail = email.message_from_string(header, policy=email.policy.default)
    subject = re.sub(r"^\[[^\]]*PATCH[^\]]*\] *", "", str(mail["Subject"]))
    message = f"{subject}\n\n{body}".strip()
    return with_trailer(message, f"Author: {mail['From']}") if mail["From"] else message


def _why_forbidden(path: str) -> str | None:
    if leaves_tree(path):
        return "a path that leaves the tree"
    if path.startswith(_COMPILED_TREES) or path.endswith(".so"):
        return "which is compiled code, and the wheel reuses upstream's binaries"
    if path.startswith(_PACKAGING):
        return "which sets requirements or packaging, and the wheel reuses upstream's metadata"
    if path == "vllm/_version.py":
        return "which the build writes from VERSION"
    if path.startswith("vllm_overlay/"):
        return "which belongs in the repository's own vllm_overlay/"
    return None
