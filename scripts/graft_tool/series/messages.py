"""Mail and trailers, which git parses, and descriptions that must stay text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from graft_tool.errors import writing
from graft_tool.files import decode, encode
from graft_tool.git import Git, scratch_git
from graft_tool.series.diff import DiffError, FileDiff, first_change, read_diff, starts_diff

TRAILER = re.compile(r"[\w-]+: ")
_MAIL = re.compile(rb"\s*From:? .*\n(.+\n)*?Subject: ")
_NUMBER_ZERO = re.compile(_MAIL.pattern + rb"\[[^\]\n]* 0+/\d+\]")
_INTERDIFF = re.compile(rb"^Interdiff( against \S+)?:$", re.MULTILINE)
_BY_GIT = re.compile(rb"From [0-9a-f]{40,64} ")
_DIFFSTAT = re.compile(
    rb"^---\n(?:(?!---$|diff --git | \d+ files? changed).*\n)*"
    rb" \d+ files? changed.*\n(?: .*\n)*\n(?=diff -)",
    re.MULTILINE,
)
# Signs that a message has ended above a diff, or that a patch ends or begins below it.
_MESSAGE_END = re.compile(rb"^(---$|Signed-off-by: |Upstream-Status: )", re.MULTILINE)
_PATCH_END = re.compile(rb"^(-- ?$|From: |Subject: |commit [0-9a-f]{40})", re.MULTILINE)
# A signature, or the end of the attachments.
_MAIL_END = re.compile(rb"^--( ?\n\S|\S*[^-\s]--$)", re.MULTILINE)


@dataclass(frozen=True)
class Message:
    """A description and its diff. A file has several only if it is a mailbox."""

    description: str
    diffs: tuple[FileDiff, ...]
    quotation: int | None = None  # The line of a diff that the description quotes.


def read_messages(text: bytes) -> list[Message]:
    if _MAIL.match(text):
        return list(_mails(text))
    description, diffs = read_diff(text)
    return [Message(_as_text(description), tuple(diffs))]


def _mails(mailbox: bytes) -> Iterator[Message]:
    with scratch_git() as git:
        count = int(_write_out(git, "mailsplit", "-b", "--keep-cr", "-d9", "-o.", stdin=mailbox))
        lines = mailbox.removesuffix(mailbox.lstrip()).count(b"\n")
        for number in range(1, count + 1):
            mail = (git.folder / f"{number:09}").read_bytes()
            lines += mail.count(b"\n")
            listing = _write_out(git, "mailinfo", "-b", "message", "diff", stdin=mail)
            headers = dict(re.findall(r"^(\w+): (.*)", listing, re.MULTILINE))
            # git ends the message at the first line like a diff's, even at a quoted one.
            body = b"".join((git.folder / name).read_bytes() for name in ("message", "diff"))
            first_line = max(lines - body.count(b"\n"), 0) + 1
            if _NUMBER_ZERO.match(mail) and _is_cover_letter(body, first_line):
                continue
            text, diffs, quotation = _read_body(body, first_line, bool(_BY_GIT.match(mail)))
            if 1 < number == count and not (diffs or _MAIL_END.search(mail)):
                raise DiffError(
                    lines - mail.count(b"\n") + 1,
                    "this last mail has no diff. Restore what was cut off. "
                    "If its commit is empty, remove the mail.",
                )
            description = f"{headers.get('Subject', '')}\n\n{_as_text(text)}".strip()
            if headers.get("Email"):
                author = f"Author: {headers['Author']} <{headers['Email']}>"
                description = with_trailer(description, author)
            if diffs:
                yield Message(description, tuple(diffs), quotation)


def _write_out(git: Git, *arguments: str, stdin: bytes) -> str:
    """On a full disk, git's mail commands cut their files short and report success."""
    output = git.text(*arguments, stdin=stdin)
    with writing(git.folder):
        (git.folder / "probe").write_bytes(b"\n")
    (git.folder / "probe").unlink()
    return output


def _is_cover_letter(body: bytes, first_line: int) -> bool:
    """A commit may have the number 0 too."""
    if (start := first_change(body)) is None:
        return True
    if _DIFFSTAT.search(body):
        return False
    line = first_line + body.count(b"\n", 0, start)
    if not _INTERDIFF.search(body, 0, start):
        raise _in_doubt(line, "the mail's number is 0. Take that out of its subject")
    read_diff(body[start:], line)  # No other patch follows it.
    return True


def _read_body(
    body: bytes, first_line: int, by_git: bool
) -> tuple[bytes, list[FileDiff], int | None]:
    """In one mail as git format-patch writes it, a diff above the diffstat is a quotation."""
    message = body[: stat.start()] if (stat := _DIFFSTAT.search(body)) else b""
    line = None
    if (start := first_change(message)) is not None:
        line = first_line + body.count(b"\n", 0, start)
        if not by_git or _MESSAGE_END.search(body, 0, start) or _PATCH_END.search(message, start):
            raise _in_doubt(line, "a diffstat follows it. Give each patch a file of its own")
    own = body[len(message) :]
    text, diffs = read_diff(own, first_line + message.count(b"\n"), mail=True)
    return message + text, diffs, line


def _in_doubt(line: int, why_and_fix: str) -> DiffError:
    return DiffError(
        line,
        f"this may be a change or a quotation, since {why_and_fix}. "
        "If it is only quoted, begin its lines with '> '.",
    )


def _as_text(description: bytes) -> str:
    return decode(description, "utf-8").replace("\r\n", "\n").strip()


def as_header(description: str) -> bytes:
    """The top of a patch file. Whatever would be read as a diff or a mail is quoted."""
    text = encode(description.replace("\r\n", "\n")) + b"\n"
    lines, offset, quoting = [], 0, bool(_MAIL.match(text))
    for line in text.split(b"\n")[:-1]:
        quoting = starts_diff(text, offset) or (quoting and bool(line))
        offset += len(line) + 1
        is_status = line.startswith(b"Upstream-Status:")
        lines.append(b"> " + line if quoting and not is_status else line)
        quoting &= line.rstrip() != b"---"
    return b"\n".join([*lines, b"---\n"])


def trailers(description: str, key: str) -> list[str]:
    """The values in every block of trailers: squashing commits leaves several blocks."""
    return [value for block in description.split("\n\n")[1:] for value in _values(block, key)]


def without_trailer(description: str, key: str) -> str:
    subject, *blocks = description.split("\n\n")
    line = re.compile(rf"^{key}:.*\n?", re.MULTILINE | re.IGNORECASE)
    kept = (line.sub("", block).rstrip("\n") if _values(block, key) else block for block in blocks)
    return "\n\n".join([subject, *kept]).strip()


def with_trailer(description: str, trailer: str) -> str:
    _, *paragraphs = description.split("\n\n")
    ends_in_trailers = paragraphs and all(map(TRAILER.match, paragraphs[-1].split("\n")))
    return description + ("\n" if ends_in_trailers else "\n\n") + trailer


@cache
def _values(block: str, key: str) -> tuple[str, ...]:
    if f"{key}:".lower() not in block.lower():
        return ()
    with scratch_git() as git:
        # Where git knows the key, it finds it beside some other lines too.
        command = (
            "-c",
            f"trailer.{key}.key={key}",
            "interpret-trailers",
            "--parse",
            "--no-divider",
        )
        listing = git.text(*command, stdin=encode(f"Subject\n\n{block}\n"))
    return tuple(re.findall(rf"^{key}: (.*)", listing, re.MULTILINE | re.IGNORECASE))
