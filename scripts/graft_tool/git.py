"""Running git so that the user's settings cannot change a result."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from graft_tool.errors import GraftError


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
        return inherited | {
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_CEILING_DIRECTORIES": str(self.folder.resolve().parent),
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
            )
        except FileNotFoundError:
            raise GraftError("git is not on PATH. Install it.") from None
        if result.returncode:
            command = next(word for word in arguments if word != "-c" and "=" not in word)
            raise GitError(command, result.stderr.decode(errors="replace").strip())
        return result.stdout

    def text(self, *arguments: str, stdin: bytes = b"") -> str:
        return self.run(*arguments, stdin=stdin).decode(errors="replace").strip()

    def succeeds(self, *arguments: str, stdin: bytes = b"") -> bool:
        try:
            self.run(*arguments, stdin=stdin)
        except GitError:
            return False
        return True

    def paths(self, *arguments: str) -> list[str]:
        """The output of a command that lists paths."""
        return [os.fsdecode(path) for path in self.run(*arguments, "-z").split(b"\0") if path]

    def resolve(self, revision: str) -> str | None:
        try:
            return self.text("rev-parse", "--verify", "--quiet", revision)
        except GitError:
            return None
