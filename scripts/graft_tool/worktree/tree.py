"""The git tree in which patches are edited: checkout and export.

The repository is never deleted or made anew, so stashes, branches and the reflog always survive.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from graft_tool.errors import GraftError, writing
from graft_tool.files import locked
from graft_tool.git import Git, GitError
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.listing import series_digest
from graft_tool.series.patch import Patch
from graft_tool.worktree.commits import (
    commit_patches,
    import_release,
    patches_between,
    upstream_tag,
)
from graft_tool.worktree.journal import STAMP, Journal, Switch, SyncPoint, finish_switch
from graft_tool.worktree.user_work import BRANCH, require_no_loose_commit

_UNFINISHED = ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
_KEEP_WORK = (
    "Keep your commits on a branch (git branch NAME), run scripts/graft checkout, "
    "and cherry-pick them."
)


def init_repository(folder: Path) -> Git:
    git = Git(folder)
    git.run("init", "--quiet", "--template=", f"--initial-branch={BRANCH}")
    # Files keep upstream's bytes, whatever the user's autocrlf.
    (folder / ".git/info").mkdir(exist_ok=True)
    with writing(attributes := folder / ".git/info/attributes"):
        attributes.write_text("* -text -filter -ident\n")
    return git


class Tree:
    def __init__(self, project: Project, folder: Path) -> None:
        self.project = project
        self.folder = folder
        self.git = Git(folder)
        self.rebase_state = folder / ".git" / "graft-rebase.json"
        self._journal = Journal(self.git)

    @contextmanager
    def working(self, *, create: bool = False) -> Iterator[None]:
        """One command at a time. It first finishes what a killed one left."""
        if create:
            self._claim()
        if not (self.folder / STAMP).exists():
            raise self._not_checked_out()
        with locked(self.folder):
            if (busy := self.folder / ".git/graft-busy").exists():
                for lock in list(busy.parent.rglob("*.lock")):
                    lock.unlink()
            busy.touch()
            try:
                self._journal.recover(self.is_written)
                yield
            finally:
                busy.unlink()

    def checkout(
        self, downloads: Downloads, only: Collection[str] | None = None
    ) -> Sequence[Patch]:
        patches, pins = self.project.contents(only).patches, self.project.pins()
        sdist = downloads.fetch(source := pins.sdist())
        with self.working(create=True):
            self.prepare()
            base = import_release(self.git, pins.name, read_sdist(sdist), source.sha256)
            tip = commit_patches(self.git, base, patches)
            self.sync(tip, patches, self.project.patches_besides(patches))
        return patches

    def prepare(self) -> None:
        """Make the repository, or make sure that it holds no work that could be lost."""
        self._claim()
        self._require_no_rebase()
        if not (synced := SyncPoint.read(self.git)):
            init_repository(self.folder)
        # With no commit, git could stash nothing, and a switch overwrites nothing.
        if not self.git.resolve("HEAD"):
            return
        self.require_committed()
        if synced and self.git.branch() == BRANCH and self.git.resolve("HEAD") != synced.commit:
            others = self.git.text("for-each-ref", "--points-at=HEAD", "refs/heads")
            if "\n" not in others:
                exportable = synced.base == self.project.pins().name and self.is_written(synced)
                advice = "Run scripts/graft export, or keep" if exportable else "Keep"
                raise GraftError(
                    f"{self.folder} has work that is not exported, up to "
                    f"{self.git.text('log', '-1', '--oneline')!r}. "
                    f"{advice} it on a branch: git branch NAME HEAD."
                )
        require_no_loose_commit(self.git, ("HEAD", f"refs/heads/{BRANCH}"))

    def switch(
        self, branch: str, tip: str | None, release: str, sync: SyncPoint | None = None
    ) -> None:
        """Check out the tip as this branch. With no tip, the folder is emptied."""
        git, ref = self.git, f"refs/heads/{branch}"
        goal = tip and git.text("rev-parse", tip)
        require_no_loose_commit(git, ("HEAD", ref), *filter(None, [goal]))
        # So that a bare git rebase -i covers exactly the patches.
        git.run("config", f"branch.{branch}.remote", ".")
        git.run("config", f"branch.{branch}.merge", f"refs/tags/{upstream_tag(release)}")
        switch = Switch(branch, goal, git.resolve("HEAD"), git.resolve(ref))
        with self._journal.step(switch, sync):
            if not (goal and switch.head_was):
                finish_switch(git, switch)
                return
            try:
                git.run("checkout", "--quiet", "--no-overwrite-ignore", "-B", branch, goal)
            except GitError as error:
                if error.detail.endswith("Aborting"):  # It names the user's files in its way.
                    self._journal.cancel()
                raise

    def sync(self, tip: str, patches: Sequence[Patch], left_out: Sequence[str]) -> None:
        """Check out the commit that equals these patches on the pinned release."""
        base = self.project.pins().name
        point = SyncPoint(self.git.text("rev-parse", tip), base, series_digest(patches), left_out)
        self.switch(BRANCH, tip, base, point)

    def export(self, *, force: bool = False) -> list[Patch]:
        with self.working():
            self._require_no_rebase()
            if not (synced := SyncPoint.read(self.git)):
                raise self._not_checked_out()
            self.require_committed()
            if (base := self.project.pins().name) != synced.base:
                raise GraftError(
                    f"{self.folder} is on vLLM {synced.base}, but the pins name {base}. "
                    f"{_KEEP_WORK}"
                )
            kept = {} if force else self._unedited_files(synced)
            head = self.git.text("rev-parse", "HEAD")  # Once: the user may commit meanwhile.
            patches = patches_between(self.git, upstream_tag(base), head)
            self._require_whole_series(synced, patches)
            for patch in (patch for patch in patches if patch not in kept):
                patch.check_paths()
                if faults := patch.description_faults():
                    raise GraftError("\n".join([*faults, "Reword its commit, then export again."]))
            patches = [kept.get(patch, patch) for patch in patches]
            point = SyncPoint(head, base, series_digest(patches), synced.left_out)
            with self._journal.step(None, point):
                self.project.write(patches, untouched=synced.left_out)
        return patches

    def require_committed(self) -> None:
        if any((self.folder / ".git" / marker).exists() for marker in _UNFINISHED):
            raise GraftError(f"{self.folder} is in a rebase or a merge. Finish or abort it first.")
        if status := self.git.text("status", "--short", "--untracked-files=all"):
            raise GraftError(
                f"{self.folder} has uncommitted changes. "
                f"Commit them first, or put them aside with git stash -u:\n{status}"
            )

    def is_written(self, point: SyncPoint) -> bool:
        return series_digest(self._on_disk(point)) == point.digest

    def _on_disk(self, point: SyncPoint) -> list[Patch]:
        return [patch for patch in self.project.patches() if patch.name not in point.left_out]

    def _unedited_files(self, synced: SyncPoint) -> dict[Patch, Patch]:
        """The files on disk by their exported form: an unedited commit keeps its file's bytes."""
        if series_digest(on_disk := self._on_disk(synced)) != synced.digest:
            raise GraftError(
                f"patches/ has changed since {self.folder} was made, and export would undo that. "
                f"{_KEEP_WORK} Or pass --force to overwrite patches/."
            )
        commits = patches_between(self.git, upstream_tag(synced.base), synced.commit)
        return dict(zip(commits, on_disk, strict=True))

    def _require_whole_series(self, synced: SyncPoint, patches: Sequence[Patch]) -> None:
        """Away from the branch, HEAD may be there only to look at an earlier state."""
        branch = self.git.branch()
        if branch == BRANCH or self.git.is_ancestor(synced.commit, "HEAD"):
            return
        before = patches_between(self.git, upstream_tag(synced.base), synced.commit)
        lost = sorted({str(patch) for patch in before} - {str(patch) for patch in patches})
        if lost or not branch:
            place = f"on {branch}" if branch else "detached"
            harm = f"delete {', '.join(lost)}" if lost else "replace patches/ by that state"
            raise GraftError(
                f"HEAD in {self.folder} is {place}, and export would {harm}. "
                f"Go back with git switch {BRANCH}, or if you mean it, git switch -C {BRANCH}."
            )

    def _claim(self) -> None:
        if (self.folder / STAMP).exists():
            return
        # A command that was stopped right here left an empty .git.
        inside = (path for path in self.folder.rglob("*") if path != self.folder / ".git")
        if self.folder.is_file() or any(inside) or (self.folder / ".git").is_file():
            raise GraftError(
                f"{self.folder} exists and is not a Graft tree. Move it away, or pass --tree."
            )
        (self.folder / ".git").mkdir(parents=True, exist_ok=True)
        (self.folder / STAMP).touch()

    def _not_checked_out(self) -> GraftError:
        return GraftError(f"{self.folder} is not a Graft tree yet. Run scripts/graft checkout.")

    def _require_no_rebase(self) -> None:
        if self.rebase_state.exists():
            raise GraftError(
                f"a rebase is under way in {self.folder}. "
                "Run scripts/graft rebase --continue or scripts/graft rebase --abort."
            )
