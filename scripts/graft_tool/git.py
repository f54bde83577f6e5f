"""Running git so that the user's settings cannot change a result."""

import errno
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.files import decode

# The user's own files of settings are not read. These also overrule a repository's.
_SETTINGS = {
    "apply.ignoreWhitespace": "no",
    "color.ui": "false",
    "commit.gpgSign": "false",
    "core.fsmonitor": "false",
    "core.hooksPath": os.devnull,
    "diff.suppressBlankEmpty": "false",
    "gc.auto": "0",
    "i18n.commitEncoding": "UTF-8",
    "i18n.logOutputEncoding": "UTF-8",
    "log.showSignature": "false",
    "maintenance.auto": "false",
}
_NO_SPACE = re.compile(
    r"No space left|quota exceeded|diskspace|write new.(index|config)|couldn't write"
)


class GitError(GraftError):
    def __init__(self, command: str, detail: str) -> None:
        super().__init__(f"git {command} failed: {detail}")
        self.detail = detail


@dataclass(frozen=True)
class Git:
    """Git in one folder. It never finds a repository above that folder."""

    folder: Path
    variables: Mapping[str, str] = field(default_factory=dict)

    def environment(self) -> dict[str, str]:
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
        for number, (key, value) in enumerate(_SETTINGS.items()):
            inherited |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        if ((folder := self.folder.resolve()) / ".git").exists():
            # git refuses a repository of another user's that it finds, but not one that is named.
            inherited |= {"GIT_DIR": str(folder / ".git"), "GIT_WORK_TREE": str(folder)}
        return inherited | {
            "GIT_CONFIG_COUNT": str(len(_SETTINGS)),
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_CEILING_DIRECTORIES": str(folder.parent),
            "XDG_CONFIG_HOME": os.devnull,
            "LC_ALL": "C",
            **self.variables,
        }

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        try:
            result = subprocess.run(
                ["git", *arguments],
                cwd=self.folder,
                env=self.environment(),
                input=stdin,
                capture_output=True,
                close_fds=False,  # See files.locked.
            )
        except FileNotFoundError:
            raise GraftError("git is not on PATH. Install it.") from None
        if result.returncode:
            command = next(word for word in arguments if word != "-c" and "=" not in word)
            if _NO_SPACE.search(detail := decode(result.stderr, "utf-8").strip()):
                # Not a GitError, which callers take for git's answer about a patch or a ref.
                raise OSError(errno.ENOSPC, f"git {command} failed: {detail}", str(self.folder))
            raise GitError(command, detail)
        return result.stdout

    def text(self, *arguments: str, stdin: bytes = b"") -> str:
        return decode(self.run(*arguments, stdin=stdin), "utf-8").strip()

    def succeeds(self, *arguments: str, stdin: bytes = b"") -> bool:
        try:
            self.run(*arguments, stdin=stdin)
        except GitError:
            return False
        return True

    def paths(self, *arguments: str) -> list[str]:
        """The output of a command that lists paths."""
        return [path for path in decode(self.run(*arguments, "-z"), "utf-8").split("\0") if path]

    def resolve(self, revision: str) -> str | None:
        try:
            return self.text("rev-parse", "--verify", "--quiet", revision)
        except GitError:
            return None

    def branch(self) -> str | None:
        """None if HEAD is detached."""
        return self.text("branch", "--show-current") or None

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.succeeds("merge-base", "--is-ancestor", older, newer)


@contextmanager
def scratch_git() -> Iterator[Git]:
    """Git in an empty folder, with no repository."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Git(Path(scratch))
