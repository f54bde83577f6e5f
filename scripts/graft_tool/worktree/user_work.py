"""Telling the user's work in the tree from the tool's, so that none of it is lost."""

import shutil
import tempfile
from collections.abc import Collection, Iterable
from itertools import count

from graft_tool.errors import GraftError, say
from graft_tool.files import encode
from graft_tool.git import Git
from graft_tool.worktree.commits import IDENTITY

BRANCH, WORK_BRANCH = "graft", "graft-rebase"  # The tool moves these two, and no other.
# The commit that patches/ equalled at the last checkout or export.
SYNCED = "refs/graft/synced"


def loose_commit(git: Git, ref: str, *holders: str) -> str | None:
    """The newest commit of the user's that would be lost with this ref, as a line of the log."""
    if not git.resolve(ref):
        return None
    others = (f"--exclude={BRANCH}", f"--exclude={WORK_BRANCH}", "--branches", "--tags")
    kept = filter(git.resolve, (SYNCED, *holders))
    log = git.text("log", "--format=<%ce> %h %s", ref, "--not", *kept, *others, "--")
    ours = f"<{IDENTITY['GIT_COMMITTER_EMAIL']}>"
    lines = (line for line in log.split("\n") if line and not line.startswith(ours))
    return next((line.partition("> ")[2] for line in lines), None)


def require_no_loose_commit(git: Git, refs: Iterable[str], *holders: str) -> None:
    for ref in refs:
        if commit := loose_commit(git, ref, *holders):
            raise GraftError(
                f"{git.folder} has a commit of yours that would be lost: {commit!r}. "
                f"Keep it on a branch: git branch NAME {ref.removeprefix('refs/heads/')}. "
                "Then run this command again."
            )


def staged(git: Git) -> set[str]:
    """The paths that a merge has changed, with those in conflict."""
    return {*git.paths("diff", "--cached", "--name-only", "--no-renames")}


def changed(git: Git) -> set[str]:
    """The tracked paths that differ from HEAD's, in the index or in the folder."""
    return staged(git) | {*git.paths("diff", "--name-only", "--no-renames", "HEAD")}


def snapshot(git: Git, paths: Collection[str]) -> str:
    """The index as a tree, with these paths as they lie in the folder. Nothing changes."""
    with tempfile.TemporaryDirectory() as scratch:
        index = shutil.copy2(git.folder / ".git/index", scratch)
        staging = Git(git.folder, {"GIT_INDEX_FILE": str(index)})
        listing = encode("".join(f"{name}\0" for name in paths))
        staging.run(
            "update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=listing
        )
        return staging.text("write-tree")


def keep(git: Git, ref: str, tree: str | None, what: str) -> None:
    """Put the ref on a new branch, with the tree as one more commit."""
    if tree:
        message = "Keep uncommitted changes"
        ref = Git(git.folder, IDENTITY).text("commit-tree", tree, "-p", ref, "-m", message)
    name = next(n for n in map("graft-kept-{}".format, count(1)) if not git.resolve(n))
    git.run("branch", "--no-track", name, ref)
    say(f"kept {what} on the branch {name} in {git.folder}")
