"""Carrying one commit onto another release, by git's three-way merge."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from graft_tool.errors import GraftError, say
from graft_tool.files import digest_of, is_litter
from graft_tool.git import Git, GitError
from graft_tool.series.areas import is_left_out
from graft_tool.series.messages import trailers
from graft_tool.series.patch import STATUS_TRAILER, Patch
from graft_tool.worktree.commits import IDENTITY
from graft_tool.worktree.journal import restore
from graft_tool.worktree.user_work import (
    WORK_BRANCH,
    changed,
    keep,
    require_no_loose_commit,
    snapshot,
    staged,
)

RESOLUTIONS = "refs/graft/resolved"
_CONFLICT = re.compile(
    rb"^<{7} .*\n((?:.*\n)*?)(?:\|{7} .*\n(?:.*\n)*?)?={7}\n((?:.*\n)*?)>{7} .*\n", re.MULTILINE
)
_MARKER = re.compile(rb"^(<{7}|>{7})( |\r?$)", re.MULTILINE)
_MERGE_SETTINGS = (
    *("-c", "merge.renameLimit=0"),
    *("-c", "merge.directoryRenames=true"),
    *("-c", "merge.conflictStyle=diff3"),
    *("-c", "rerere.enabled=false"),
)


class Status(StrEnum):
    CLEAN = "clean"
    MERGED = "merged"
    CONFLICTING = "conflicting"
    UPSTREAM = "upstream"
    RESOLVED = "resolved"
    DROPPED = "dropped"


@dataclass(frozen=True)
class Conflict:
    path: str
    # First and last line in the new release's file, once the patches before this one are in it.
    # There are none if the whole file is in question: one side deleted it.
    lines: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Outcome:
    patch: str
    status: Status
    conflicts: Sequence[Conflict] = ()
    renamed: Sequence[Sequence[str]] = ()  # Each old path that it no longer changes, and the new.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        conflicts = [Conflict(**conflict) for conflict in fields["conflicts"]]
        return cls(fields["patch"], Status(fields["status"]), conflicts, fields["renamed"])


class Merge:
    """One patch on its way onto HEAD of a clean work tree."""

    def __init__(self, git: Git, commit: str, patch: Patch) -> None:
        self.git = Git(git.folder, IDENTITY)
        self.commit = commit
        self.patch = patch

    def attempt(self, *, remembered: bool) -> tuple[Outcome, str | None]:
        """Commit it, or leave its conflicts in the tree and return a key that stands for them."""
        status = Status.CLEAN if self.patch.applies_whole(self.git, "--cached") else Status.MERGED
        if conflicts := self._pick(self.commit):
            key = self._key(conflicts)
            if not (remembered and self._replay(key)):
                return Outcome(self.patch.name, Status.CONFLICTING, conflicts), key
            status = Status.RESOLVED
        renamed = self._renames()
        if not self._commit():
            status = Status.DROPPED if conflicts else Status.UPSTREAM
        return Outcome(self.patch.name, status, conflicts, renamed), None

    def accept_resolution(self, conflicts: Sequence[Conflict], key: str, parent: str) -> Outcome:
        """Commit and remember what the user made of the conflicts, committed or not."""
        self._require_resolved(conflicts)
        if not self.git.is_ancestor(parent, "HEAD"):
            raise GraftError(
                f"HEAD in {self.git.folder} has left {parent[:10]}, the patches carried so far. "
                "Go back there and resolve the conflict, or run scripts/graft rebase --abort."
            )
        # The user may have made a branch of their own here, which must not move.
        require_no_loose_commit(self.git, [work := f"refs/heads/{WORK_BRANCH}"], "HEAD")
        self.git.run("update-ref", work, "HEAD")
        self.git.run("symbolic-ref", "HEAD", work)
        self.git.run("add", "--update")
        self._require_no_other_work(conflicts, parent)
        self.git.run("reset", "--quiet", "--soft", parent)
        tree = self.git.text("write-tree")
        resolution = self.git.text("commit-tree", tree, "-p", parent, "-m", self.patch.name)
        self.git.run("update-ref", f"{RESOLUTIONS}/{key}", resolution)
        status = Status.RESOLVED if self._commit() else Status.DROPPED
        return Outcome(self.patch.name, status, conflicts)

    def keep_what_merged(self, conflicts: Sequence[Conflict]) -> None:
        """For a dry run, which must go on: upstream's side wins each conflict."""
        for conflict in conflicts:
            path = self.git.folder / conflict.path
            text = _CONFLICT.sub(rb"\1", path.read_bytes()) if conflict.lines else None
            if text is not None and (path.suffix != ".py" or _parses(text)):
                path.write_bytes(text)
                self.git.run("add", "--force", "--", conflict.path)
            else:
                self._take_upstreams(conflict.path)
        self._commit()

    def _pick(self, commit: str) -> list[Conflict]:
        try:
            self.git.run(*_MERGE_SETTINGS, "cherry-pick", "--no-commit", commit)
        except GitError:
            if not _unmerged(self.git):
                raise
        conflicts = []
        for path in _unmerged(self.git):
            if not is_left_out(path):
                conflicts.append(Conflict(path, _conflict_lines(self._read(path))))
            else:
                say(f"{self.patch}: leaving out {path}, which conflicts and is not in the wheel")
                self._take_upstreams(path)
        return conflicts

    def _replay(self, key: str) -> bool:
        if not (resolution := self.git.resolve(f"{RESOLUTIONS}/{key}")):
            return False
        # Not a hard reset: the user may be editing other files.
        restore(self.git, "HEAD", staged(self.git))
        if not self._pick(resolution):
            return True
        restore(self.git, "HEAD", staged(self.git))
        self._pick(self.commit)
        return False

    def _key(self, conflicts: Sequence[Conflict]) -> str:
        """The same for the same conflict of the same patch, in whichever release it comes up."""
        changes = re.findall(rb"^[-+].*\n", self.patch.diff, re.MULTILINE)
        parts = [(self.patch.name, b"".join(changes))]
        for conflict in conflicts:
            sides = _CONFLICT.findall(self._read(conflict.path))
            parts.append((conflict.path, b"\0".join(side for both in sides for side in both)))
        return digest_of(parts)

    def _require_resolved(self, conflicts: Sequence[Conflict]) -> None:
        unmerged = _unmerged(self.git)
        for conflict in conflicts:
            path = self.git.folder / conflict.path
            if marker := _MARKER.search(text := self._read(conflict.path)):
                line = text.count(b"\n", 0, marker.start()) + 1
                raise GraftError(f"{path}:{line} still has a conflict marker. Resolve it.")
            if not conflict.lines and conflict.path in unmerged:
                raise GraftError(
                    f"{path} was deleted by upstream or by the patch. Make the change where it now "
                    "belongs and git rm this file, or keep the file with git add."
                )
            if path.suffix == ".py" and not _parses(text):
                raise GraftError(
                    f"{path} is no longer valid Python. Correct it, or set PYTHON to a newer one."
                )
        for name in self.git.paths("ls-files", "--others", "--exclude-standard"):
            path = self.git.folder / name
            if not is_litter(path.relative_to(self.git.folder)):
                raise GraftError(
                    f"{path} is new. Make it part of the patch with git add, or remove it."
                )

    def _require_no_other_work(self, conflicts: Sequence[Conflict], parent: str) -> None:
        """The resolution may be one commit, which has the patch's message or none worth keeping."""
        commits = self.git.text("log", "--reverse", "--format=  %h %s", f"{parent}..HEAD")
        if not commits:
            return
        if "\n" not in commits:
            message, own = (self._message(commit) for commit in ("HEAD", self.commit))
            if _without_comments(message) == _without_comments(own):
                return
            paths = self.git.paths("diff", "--name-only", "--no-renames", parent, "HEAD")
            resolves = any(conflict.path in paths for conflict in conflicts)
            if resolves and not trailers(message, STATUS_TRAILER):
                say(f"folding {commits!r} into {self.patch}, which keeps its own message")
                return
        raise GraftError(
            f"these commits in {self.git.folder} may be more than the resolution of {self.patch}:\n"
            f"  {commits}\n"
            f"To make them all part of that patch: git reset --soft {parent[:10]}. "
            "To keep other work apart: git branch NAME HEAD, drop it here with "
            f"git rebase -i --autostash {parent[:10]}, and cherry-pick it after the rebase. "
            "Then run scripts/graft rebase --continue."
        )

    def _message(self, commit: str) -> str:
        return self.git.text("log", "-1", "--format=%B", commit)

    def _renames(self) -> list[tuple[str, str]]:
        if staged(self.git) <= set(self.patch.paths):
            return []
        fields = self.git.paths(
            "diff", "-M", "-l0", "--diff-filter=R", "--name-status", f"{self.commit}^", "HEAD"
        )
        pairs = zip(fields[1::3], fields[2::3], strict=True)
        return [(old, new) for old, new in pairs if old in self.patch.paths]

    def _commit(self) -> bool:
        """With the patch's own message. False if there is nothing to commit."""
        if self.git.succeeds("diff", "--cached", "--quiet"):
            return False
        self.git.run("commit", "--quiet", "--no-verify", "--cleanup=verbatim", "-C", self.commit)
        return True

    def _take_upstreams(self, path: str) -> None:
        if self.git.resolve(f"HEAD:{path}"):
            self.git.run("checkout", "HEAD", "--", path)
        else:
            self.git.run("rm", "--quiet", "--force", "--", path)

    def _read(self, path: str) -> bytes:
        file = self.git.folder / path
        return file.read_bytes() if file.is_file() else b""


def undo_merge(git: Git, paths: Sequence[str]) -> None:
    """After a kill, nothing tells git's half-made changes to these paths from the user's."""
    touched = {*paths, *_unmerged(git)}
    files = snapshot(git, touched | changed(git))
    if touched & {*git.paths("diff-tree", "-r", "--name-only", "HEAD", files)}:
        keep(git, "HEAD", files, "the files of a merge that was cut short, with any edit of yours,")
    restore(git, "HEAD", touched)


def _without_comments(message: str) -> list[str]:
    """As git commit offers it at a conflict, a message has more of these, and saved, none."""
    return [line.rstrip() for line in message.split("\n") if line.strip() and line[0] != "#"]


def _unmerged(git: Git) -> list[str]:
    return sorted({entry.partition("\t")[2] for entry in git.paths("ls-files", "-u")})


def _conflict_lines(text: bytes) -> list[tuple[int, int]]:
    spans, surplus = [], 0
    for match in _CONFLICT.finditer(text):
        first = text.count(b"\n", 0, match.start()) + 1 - surplus
        upstreams = match[1].count(b"\n")
        spans.append((first, first + max(upstreams - 1, 0)))
        surplus += match[0].count(b"\n") - upstreams
    return spans


def _parses(text: bytes) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError):
        return False
    return True
