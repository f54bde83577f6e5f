"""Steps in the tree that are never left half done.

Ctrl-C waits for the end of a step. After a kill, the next command finishes the step from its
record, and overwrites only what the step itself was replacing.
"""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from graft_tool.errors import say
from graft_tool.files import atomic_write, decode, encode, signals_deferred
from graft_tool.git import Git
from graft_tool.worktree.user_work import SYNCED

# Marks a repository as ours. It is empty until the first checkout is whole.
STAMP = ".git/graft-synced"
_ABSENT = f"0 {'0' * 40}"


@dataclass(frozen=True)
class SyncPoint:
    """A commit, and the state of the project that it equals."""

    commit: str
    base: str
    digest: str
    left_out: Sequence[str]  # The patches of the series that are not in the tree.

    @classmethod
    def read(cls, git: Git) -> Self | None:
        words = decode((git.folder / STAMP).read_bytes(), "utf-8").split()
        commit = words and git.resolve(SYNCED)
        return cls(commit, words[0], words[1], words[2:]) if commit else None

    def write(self, git: Git) -> None:
        git.run("update-ref", SYNCED, self.commit)
        with atomic_write(git.folder / STAMP) as file:
            file.write(encode(" ".join([self.base, self.digest, *self.left_out])))


@dataclass(frozen=True)
class Switch:
    """Checking out `goal` as `branch`. None is no commit, as in a new repository."""

    branch: str
    goal: str | None
    head_was: str | None
    branch_was: str | None


class Journal:
    def __init__(self, git: Git) -> None:
        self._git, self._path = git, git.folder / ".git/graft-step.json"

    @contextmanager
    def step(self, switch: Switch | None, sync: SyncPoint | None) -> Iterator[None]:
        """The block makes the switch, or with none, writes patches/."""
        with signals_deferred():
            record = {"switch": switch and asdict(switch), "sync": sync and asdict(sync)}
            with atomic_write(self._path) as file:
                file.write(encode(json.dumps(record)))
            yield
            self._close(sync)

    def cancel(self) -> None:
        """For a step that was refused before it changed anything."""
        self._close(None)

    def recover(self, is_written: Callable[[SyncPoint], bool]) -> None:
        if not self._path.exists():
            return
        record: dict[str, Any] = json.loads(self._path.read_bytes())
        sync = record["sync"] and SyncPoint(**record["sync"])
        with signals_deferred():
            if record["switch"]:
                done = finish_switch(self._git, Switch(**record["switch"]))
            else:
                done = is_written(sync)
            self._close(sync if done else None)
        if done:
            say(f"finished a step in {self._git.folder} that an earlier command had begun")

    def _close(self, sync: SyncPoint | None) -> None:
        if sync:
            sync.write(self._git)
        self._path.unlink()


def finish_switch(git: Git, switch: Switch) -> bool:
    """False if the user has committed on the old side since. An edited file stays as it is."""
    goal, was, ref = switch.goal, switch.head_was, f"refs/heads/{switch.branch}"
    head = git.resolve("HEAD")
    if head not in (was, goal) or git.resolve(ref) not in (switch.branch_was, goal):
        if not (goal and head and git.is_ancestor(goal, head)):
            return False
        return not was or git.is_ancestor(was, goal) or not git.is_ancestor(was, head)
    old, new = _entries(git, was), _entries(git, goal)
    paths = [path for path in old | new if old.get(path) != new.get(path)]
    edited = [
        path
        for path, blob in _blobs_on_disk(git, paths).items()
        if blob not in (old.get(path, _ABSENT).split()[1], new.get(path, _ABSENT).split()[1])
    ]
    _restore(git, new, paths, edited)
    if goal:
        git.run("update-ref", ref, goal)
    git.run("symbolic-ref", "HEAD", ref)
    return True


def restore(git: Git, commit: str, paths: Collection[str]) -> None:
    """Make these paths as they are in the commit, in the index and in the folder."""
    _restore(git, _entries(git, commit), paths, ())


def _restore(
    git: Git, entries: Mapping[str, str], paths: Collection[str], spared: Collection[str]
) -> None:
    listing = "".join(f"{entries.get(path, _ABSENT)}\t{path}\0" for path in paths)
    git.run("update-index", "--replace", "-z", "--index-info", stdin=encode(listing))
    ours = set(paths) - set(spared)
    for file in (git.folder / path for path in ours):
        if file.is_file():
            file.unlink()
            with suppress(OSError):
                os.removedirs(file.parent)
    # Without --force, so that a folder of the user's in a file's place stays.
    wanted = "".join(f"{path}\0" for path in ours if path in entries)
    git.succeeds("checkout-index", "--index", "-z", "--stdin", stdin=encode(wanted))


def _entries(git: Git, commit: str | None) -> dict[str, str]:
    """Each path's mode and blob."""
    rows = git.text("ls-tree", "-r", "-z", commit).split("\0") if commit else []
    pairs = (row.split("\t", 1) for row in rows if row)
    return {path: entry.replace(" blob ", " ") for entry, path in pairs}


def _blobs_on_disk(git: Git, paths: Collection[str]) -> dict[str, str]:
    """An empty file counts as none: git was killed as it wrote it."""
    there = [p for p in paths if (git.folder / p).is_file() and (git.folder / p).stat().st_size]
    listing = encode("".join(f"{path}\n" for path in there))
    blobs = git.text("hash-object", "--no-filters", "--stdin-paths", stdin=listing).split()
    return dict(zip(there, blobs, strict=True))
