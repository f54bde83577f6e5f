"""A move from one release to another: what a rebase and its dry run share."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.forking import in_a_fork
from graft_tool.git import Git
from graft_tool.names.check import check_names
from graft_tool.names.findings import Finding, by_harm
from graft_tool.names.patched_source import PatchedSource
from graft_tool.names.release import Release
from graft_tool.project import Project
from graft_tool.rebase.dependencies import changed_dependencies
from graft_tool.rebase.merge import RESOLUTIONS, Merge, Outcome, Status
from graft_tool.rebase.patched_lines import lost_lines, moved_lines
from graft_tool.rebase.rebase_range import RebaseRange
from graft_tool.rebase.report import Report
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.left_behind import read_beneath
from graft_tool.releases.pins import Pins
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.applying import SourceFile, apply_all, touched_by
from graft_tool.series.areas import is_left_out
from graft_tool.series.contents import Contents
from graft_tool.series.patch import Patch
from graft_tool.worktree.commits import (
    commit_patches,
    import_release,
    patches_between,
    upstream_tag,
)
from graft_tool.worktree.tree import init_repository


class Upgrade:
    def __init__(
        self,
        project: Project,
        downloads: Downloads,
        rebase_range: RebaseRange,
        parsed: Path | None = None,
    ) -> None:
        """`parsed` is a folder that keeps the parsed releases for later commands."""
        self._project, self._parsed = project, parsed
        self.downloads, self.source, self.target = (
            downloads,
            rebase_range.source,
            rebase_range.target,
        )
        self.contents = rebase_range.contents(project)
        # Features that catch up are carried from the shared patches as they were, to today's.
        late = (rebase_range.only or ()) if rebase_range.catches_up else ()
        self._old_beneath = read_beneath(project.inputs, late)
        self._new_beneath = project.all_contents().beneath(late) if late else []

    @cached_property
    def _stock(self) -> dict[str, dict[str, SourceFile]]:
        """Each release's files."""
        sdists = {p.name: self.downloads.fetch(p.sdist()) for p in (self.source, self.target)}
        with ThreadPoolExecutor() as pool:
            return dict(zip(sdists, pool.map(dict, map(read_sdist, sdists.values())), strict=True))

    def commit_series(self, git: Git, *, whole: bool = True) -> list[str]:
        """Bring both releases into the repository; return the patches' commits on the old one.

        The merge alone does not need them whole: tests and docs matter only if they are patched.
        """
        touched, stock = touched_by([*self.contents.patches, *self._new_beneath]), self._stock

        def bring(pins: Pins) -> str:
            files = stock[pins.name]
            paths = (path for path in files if whole or path in touched or not is_left_out(path))
            return import_release(
                git, pins.name, ((p, files[p]) for p in paths), pins.sdist().sha256
            )

        with ThreadPoolExecutor() as pool:
            base, *_ = pool.map(bring, {p.name: p for p in (self.source, self.target)}.values())
        base = commit_patches(git, base, self._old_beneath, wheel_only=True)
        tip = commit_patches(git, base, self.contents.patches)
        return git.text("rev-list", "--reverse", f"{base}..{tip}").split()

    def onto(self, git: Git) -> str:
        """The commit that the patches are carried onto."""
        return commit_patches(git, upstream_tag(self.target.name), self._new_beneath)

    def carried(self, git: Git, tip: str) -> list[Patch]:
        onto = self.onto(git) if self._new_beneath else upstream_tag(self.target.name)
        return patches_between(git, onto, tip)

    def needed_beneath(self, everything: Contents) -> dict[str, bytes]:
        """For each feature that stays behind and does not apply alone, the diff that it needs."""
        needed = {}
        for feature in set(everything.features) - set(self.contents.features):
            try:
                own = [patch for patch in everything.patches if patch.folder == feature]
                apply_all(self._stock[self.source.name], own)
            except GraftError:
                diffs = (p.diff.removeprefix(b"---\n") for p in everything.beneath([feature]))
                needed[feature] = b"".join(diffs)
        return needed

    def parse(self) -> None:
        """Now, so that no later command of the rebase waits for it."""
        for pins in (self.source, self.target):
            self._release(pins)

    def _release(self, pins: Pins) -> Release:
        if not self._parsed:
            return Release.of(self._stock[pins.name])
        if (path := self._parsed / pins.sdist().sha256).exists():
            return Release.load(path)
        (release := Release.of(self._stock[pins.name])).save(path)
        return release

    def findings(self, carried: Sequence[Patch], outcomes: Sequence[Outcome]) -> list[Finding]:
        def source(pins: Pins, patches: Sequence[Patch]) -> PatchedSource:
            ours = Contents(patches, {**self.contents.overlay, **tests})
            return PatchedSource.of(self._release(pins), ours)

        tests, patches = self._project.tests(), self.contents.patches
        old = source(self.source, [*self._old_beneath, *patches])
        new = source(self.target, [*self._new_beneath, *carried])
        conflicting = {outcome.patch for outcome in outcomes if outcome.conflicts}
        unmerged = {outcome.patch for outcome in outcomes if outcome.status is Status.CONFLICTING}

        def besides_names() -> list[Finding]:
            return [
                *moved_lines(patches, conflicting, old, new),
                *lost_lines(patches, carried, conflicting - unmerged, new),
                *changed_dependencies(old.stock.files, new.stock.files),
            ]

        with in_a_fork(besides_names) as others:
            return by_harm(check_names(self.downloads, old, new, unmerged) + others())

    def dry_run(self, remembered_in: Path | None) -> Report:
        """In a repository of its own, which may read the resolutions that a tree remembers."""
        outcomes = []
        with tempfile.TemporaryDirectory() as scratch:
            git = init_repository(Path(scratch))
            if remembered_in and (remembered_in / ".git/objects").is_dir():
                _borrow_resolutions(git, Git(remembered_in))
            commits = self.commit_series(git, whole=False)
            git.run("checkout", "--quiet", "--detach", self.onto(git))
            for commit, patch in zip(commits, self.contents.patches, strict=True):
                merge = Merge(git, commit, patch)
                outcome, unresolved = merge.attempt(remembered=True)
                if unresolved:
                    merge.keep_what_merged(outcome.conflicts)
                outcomes.append(outcome)
            carried = self.carried(git, "HEAD")
        findings = self.findings(carried, outcomes)
        needs_work = bool(findings) or any(each.status is Status.CONFLICTING for each in outcomes)
        return Report(self.source.name, self.target.name, outcomes, findings, needs_work)


def _borrow_resolutions(git: Git, lender: Git) -> None:
    objects = lender.folder.resolve() / ".git/objects"
    (git.folder / ".git/objects/info/alternates").write_bytes(bytes(objects) + b"\n")
    refs = lender.run("for-each-ref", "--format=create %(refname) %(objectname)", RESOLUTIONS)
    git.run("update-ref", "--stdin", stdin=refs)
