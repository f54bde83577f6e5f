"""The git tree in which patches are edited: checkout and export.

The repository is never deleted or made anew, so stashes, branches and the reflog always survive.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.git import Git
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

BRANCH = "graft"
# The commit that patches/ equalled at the last checkout or export.
_SYNCED = "refs/graft/synced"
_UNFINISHED = ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
_KEEP_WORK = (
    "Keep your commits on a branch (git branch NAME), run scripts/graft checkout, "
    "and cherry-pick them."
)


def init_repository(folder: Path) -> Git:
    git = Git(folder)
    git.run("init", "--quiet", f"--initial-branch={BRANCH}")
    # Files keep upstream's bytes, whatever the user's autocrlf.
    (folder / ".git/info").mkdir(exist_ok=True)
    (folder / ".git/info/attributes").write_text("* -text -filter -ident\n")
    return git


class Tree:
    def __init__(self, project: Project, folder: Path) -> None:
        self.project = project
        self.folder = folder
        self.git = Git(folder)
        # Marks the repository as ours, and holds the state of the project at the last sync.
        self._stamp = folder / ".git" / "graft-synced"
        self.rebase_state = folder / ".git" / "graft-rebase.json"

    def checkout(
        self, downloads: Downloads, only: Collection[str] | None = None
    ) -> Sequence[Patch]:
        patches, pins = self.project.contents(only).patches, self.project.pins()
        sdist = downloads.fetch(pins.sdist())
        self.prepare()
        base = import_release(self.git, pins.release, read_sdist(sdist))
        self.sync(
            commit_patches(self.git, base, patches), patches, self.project.patches_besides(patches)
        )
        return patches

    def prepare(self) -> None:
        """Make the repository, or make sure that it holds no work that could be lost."""
        if self._stamp.exists():
            self._require_exported()
        else:
            self._create()

    def switch(self, branch: str, tip: str, release: str) -> None:
        self.git.run("checkout", "--quiet", "--no-overwrite-ignore", "-B", branch, tip)
        # So that a bare git rebase -i covers exactly the patches.
        self.git.run("config", f"branch.{branch}.remote", ".")
        self.git.run("config", f"branch.{branch}.merge", f"refs/tags/{upstream_tag(release)}")

    def sync(self, tip: str, patches: Sequence[Patch], left_out: Sequence[str]) -> None:
        """Check out the commit that equals these patches on the pinned release."""
        self.switch(BRANCH, tip, self.project.version().upstream)
        self._mark_synced(patches, left_out)

    def export(self, *, force: bool = False) -> list[Patch]:
        self._require_no_rebase()
        if not (self._stamp.exists() and self.git.resolve(_SYNCED)):
            raise GraftError(f"{self.folder} is not a Graft tree. Run scripts/graft checkout.")
        self.require_committed()
        release = self.project.version().upstream
        synced_release, synced_digest, *left_out = self._stamp.read_text().split()
        if release != synced_release:
            raise GraftError(
                f"{self.folder} is on vLLM {synced_release}, but VERSION names {release}. "
                f"{_KEEP_WORK}"
            )
        base = upstream_tag(release)
        kept = {} if force else self._unedited_files(base, synced_digest, left_out)
        patches = []
        for patch in patches_between(self.git, base, "HEAD"):
            if patch not in kept:
                patch.check_paths()
                if faults := patch.description_faults():
                    raise GraftError("\n".join([*faults, "Reword its commit, then export again."]))
            patches.append(kept.get(patch, patch))
        self.project.write(patches, untouched=left_out)
        self._mark_synced(patches, left_out)
        return patches

    def _unedited_files(
        self, base: str, synced_digest: str, left_out: Sequence[str]
    ) -> dict[Patch, Patch]:
        """The files on disk by their exported form: an unedited commit keeps its file's bytes."""
        on_disk = [patch for patch in self.project.patches() if patch.name not in left_out]
        if series_digest(on_disk) != synced_digest:
            raise GraftError(
                f"patches/ has changed since {self.folder} was made, and export would undo that. "
                f"{_KEEP_WORK} Or pass --force to overwrite patches/."
            )
        return dict(zip(patches_between(self.git, base, _SYNCED), on_disk, strict=True))

    def _create(self) -> None:
        if self.folder.exists() and (self.folder.is_file() or any(self.folder.iterdir())):
            raise GraftError(
                f"{self.folder} exists and is not a Graft tree. Move it away, or pass --tree."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        init_repository(self.folder)
        self._stamp.touch()

    def _require_no_rebase(self) -> None:
        if self.rebase_state.exists():
            raise GraftError(
                f"a rebase is under way in {self.folder}. "
                "Run scripts/graft rebase --continue or scripts/graft rebase --abort."
            )

    def require_committed(self) -> None:
        if any((self.folder / ".git" / marker).exists() for marker in _UNFINISHED):
            raise GraftError(f"{self.folder} is in a rebase or a merge. Finish or abort it first.")
        if status := self.git.text("status", "--short", "--untracked-files=all"):
            raise GraftError(
                f"{self.folder} has uncommitted changes. Commit or stash them first:\n{status}"
            )

    def _require_exported(self) -> None:
        self._require_no_rebase()
        self.require_committed()
        synced, branch = self.git.resolve(_SYNCED), f"refs/heads/{BRANCH}"
        refs = self.git.text("for-each-ref", "--format=%(objectname) %(refname)", "refs/heads")
        # What another branch points at is safe there.
        safe = {
            synced,
            None,
            *(ref.split()[0] for ref in refs.splitlines() if ref.split()[1] != branch),
        }
        for tip in (branch, "HEAD"):
            if self.git.resolve(tip) not in safe:
                raise GraftError(
                    f"{self.folder} has work that is not exported, up to "
                    f"{self.git.text('log', '-1', '--oneline', tip)!r}. "
                    "Run scripts/graft export, or keep it on a branch: git branch NAME."
                )

    def _mark_synced(self, patches: Sequence[Patch], left_out: Sequence[str]) -> None:
        self.git.run("update-ref", _SYNCED, "HEAD")
        release = self.project.version().upstream
        self._stamp.write_text(" ".join([release, series_digest(patches), *left_out]))
