"""A rebase in the git tree: started, stopped for the user, continued or aborted.

All its state is one file in the tree. The project's own files change only in the last step.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from graft_tool.errors import GraftError, say
from graft_tool.files import atomic_write, encode, signals_deferred
from graft_tool.names.findings import Finding
from graft_tool.project import Project
from graft_tool.rebase.merge import Merge, undo_merge
from graft_tool.rebase.rebase_range import RebaseRange
from graft_tool.rebase.report import Report
from graft_tool.rebase.state import State
from graft_tool.rebase.two_releases import Upgrade
from graft_tool.releases.downloads import Downloads
from graft_tool.series.listing import names_after, series_digest
from graft_tool.series.patch import Patch
from graft_tool.worktree.commits import commit_patches, upstream_tag
from graft_tool.worktree.journal import SyncPoint, restore
from graft_tool.worktree.tree import Tree
from graft_tool.worktree.user_work import (
    BRANCH,
    WORK_BRANCH,
    changed,
    keep,
    loose_commit,
    require_no_loose_commit,
    snapshot,
    staged,
)

_THEN = "then run scripts/graft rebase --continue. To give up: scripts/graft rebase --abort."


class Rebase:
    def __init__(self, project: Project, tree: Tree, downloads: Downloads) -> None:
        self.project, self.tree, self.git, self.downloads = project, tree, tree.git, downloads
        self._parsed = tree.rebase_state.with_name("graft-parsed")

    def start(self, rebase_range: RebaseRange, *, remembered: bool) -> Report:
        upgrade = self._upgrade(rebase_range)
        with self._working(create=True):
            self.tree.prepare()
            commits = upgrade.commit_series(self.git)
            tip = upgrade.onto(self.git)
            upgrade.parse()
            state = State(rebase_range, remembered, self._project_digest(), commits, tip)
            self._save(state)
            return self._proceed(state, upgrade, force=False)

    def resume(self, *, force: bool) -> Report:
        self._require_started()
        with self._working():
            state = self._load()
            rebase_range = state.plan
            if self._finish_if_written(state):
                return Report(
                    rebase_range.source.name, rebase_range.target.name, state.outcomes, [], False
                )
            if state.aborting:
                raise GraftError("this rebase is half aborted. Run scripts/graft rebase --abort.")
            if state.project_digest != self._project_digest():
                raise GraftError(
                    "patches/ or VERSION has changed since the rebase began. Run scripts/graft "
                    "rebase --abort and start again; your resolutions are remembered."
                )
            return self._proceed(state, self._upgrade(rebase_range), force)

    def abort(self) -> None:
        self._require_started()
        with self._working(), signals_deferred():
            if self._finish_if_written(state := self._load()):
                return
            state.aborting = True
            self._save(state)
            # Anywhere else, the rebase has not touched the folder yet, or the user has left it.
            if self.git.branch() in (WORK_BRANCH, None):
                self._leave_work_branch(state)
            self._end()
            if state.project_digest == self._project_digest():
                say("aborted; patches/, the pins and VERSION are as they were")
            else:
                say("aborted; the rebase has not changed patches/, the pins or VERSION")

    def _upgrade(self, rebase_range: RebaseRange) -> Upgrade:
        return Upgrade(self.project, self.downloads, rebase_range, self._parsed)

    @contextmanager
    def _working(self, *, create: bool = False) -> Iterator[None]:
        try:
            with self.tree.working(create=create):
                yield
        except KeyboardInterrupt:
            if self.tree.rebase_state.exists():
                say("run scripts/graft rebase --continue to go on, or --abort to give up")
            raise

    def _proceed(self, state: State, upgrade: Upgrade, force: bool) -> Report:
        findings: list[Finding] = []
        needs_work = not self._carry(state, upgrade.contents.patches)
        if needs_work:
            say(f"resolve the conflicts in {self.tree.folder}, {_THEN}")
        else:
            self.tree.require_committed()
            if self.git.branch() != WORK_BRANCH:
                raise GraftError(
                    f"HEAD in {self.tree.folder} has left the carried patches. "
                    f"Go back with git switch {WORK_BRANCH}, {_THEN}"
                )
            tip = self.git.text("rev-parse", "HEAD")  # Once: the user may commit meanwhile.
            carried = [patch for patch in upgrade.carried(self.git, tip) if not patch.is_empty]
            for patch in carried:
                patch.check_paths()
            findings = upgrade.findings(carried, state.outcomes)
            needs_work = not force and self._stops_for(findings, state)
            if not needs_work:
                self._write(state, upgrade, carried, tip)
        source, target = upgrade.source.name, upgrade.target.name
        return Report(source, target, state.outcomes, findings, needs_work)

    def _carry(self, state: State, patches: Sequence[Patch]) -> bool:
        """Merge the remaining patches. False if one of them needs the user."""
        merges = [Merge(self.git, *pair) for pair in zip(state.commits, patches, strict=True)]
        if state.conflict_key:
            merge, conflicts = merges[len(state.outcomes) - 1], state.outcomes[-1].conflicts
            with signals_deferred():
                outcome = merge.accept_resolution(conflicts, state.conflict_key, state.tip)
                state.outcomes[-1] = outcome
                self._step_done(state, None)
        elif not state.with_user:
            if self.git.resolve("HEAD"):
                self.tree.require_committed()
            self.tree.switch(WORK_BRANCH, state.tip, state.plan.target.name)
        for merge in merges[len(state.outcomes) :]:
            with signals_deferred():
                state.merging = merge.patch.paths
                self._save(state)
                outcome, key = merge.attempt(remembered=state.remembered)
                state.outcomes.append(outcome)
                self._step_done(state, key)
            if key:
                return False
        state.with_user = True
        self._save(state)
        return True

    def _step_done(self, state: State, conflict_key: str | None) -> None:
        state.tip, state.merging = self.git.text("rev-parse", "HEAD"), ()
        state.conflict_key, state.with_user = conflict_key, bool(conflict_key)
        state.conflicted_tree = snapshot(self.git, staged(self.git)) if conflict_key else None
        self._save(state)

    def _stops_for(self, findings: Sequence[Finding], state: State) -> bool:
        """A break stops the rebase until it is mended; any other finding stops it once."""
        labels = [f"{finding.kind} {finding.name}" for finding in findings]
        if any(finding.breaks for finding in findings):
            say(
                f"mend the breaks in vllm_overlay/ or in the commits in {self.tree.folder}, {_THEN}"
                " To finish with them, and build and test as you mend: --continue --force."
            )
        elif not set(labels) <= set(state.shown):
            say(f"review the findings, {_THEN}")
        else:
            return False
        state.shown = sorted({*state.shown, *labels})
        self._save(state)
        return True

    def _write(self, state: State, upgrade: Upgrade, carried: Sequence[Patch], tip: str) -> None:
        require_no_loose_commit(self.git, [f"refs/heads/{BRANCH}"], "HEAD")
        rebase_range, untouched = state.plan, self.project.patches_besides(upgrade.contents.patches)
        behind = rebase_range.left_behind(self.project)
        in_tree = carried
        if rebase_range.catches_up:
            # The tree gets the whole series, which also shows that all of it applies together.
            known = {patch.name: patch for patch in self.project.patches()}
            names = names_after([*known], carried, untouched)
            known |= {patch.name: patch for patch in carried}
            in_tree = [known[name] for name in names if known[name].folder not in behind]
            tip = commit_patches(self.git, upstream_tag(rebase_range.target.name), in_tree)
        left_out = sorted({*untouched} - {patch.name for patch in in_tree})
        state.writing = SyncPoint(tip, rebase_range.target.name, series_digest(in_tree), left_out)
        self._save(state)
        self.project.write(
            carried,
            untouched=untouched,
            pins=None if rebase_range.catches_up else rebase_range.target,
            left_behind=behind,
            beneath=None
            if rebase_range.catches_up
            else upgrade.needed_beneath(self.project.contents()),
        )
        self._finish(state.writing)

    def _finish_if_written(self, state: State) -> bool:
        """Once the project's files have moved, there is only the way forward."""
        if not state.writing or state.project_digest == self._project_digest():
            return False
        if not self.project.pins().has_files_of(state.plan.target):
            return False
        if state.plan.catches_up and not self.tree.is_written(state.writing):
            return False  # Its pins were the target's from the start.
        say("the rebase had written its result when it was stopped, so it is finished now")
        self._finish(state.writing)
        return True

    def _finish(self, point: SyncPoint) -> None:
        # What the user has committed on top since comes along, ready for an export.
        tip = "HEAD" if self.git.is_ancestor(point.commit, "HEAD") else point.commit
        with signals_deferred():
            if loose_commit(self.git, "HEAD", tip):
                keep(self.git, "HEAD", None, "your commits")
            self.tree.switch(BRANCH, tip, point.base, point)
            self._end()
            count = len(self.project.contents().patches)
            say(f"{count} patches are now on {self.project.version()}. Run scripts/test.")
            for feature, base in self.project.left_behind().items():
                say(
                    f"builds leave out {feature} until you have run "
                    f"scripts/graft rebase --from {base.release} --only {feature}"
                )

    def _leave_work_branch(self, state: State) -> None:
        for operation in ("rebase", "am", "cherry-pick", "merge"):
            self.git.succeeds(operation, "--quit")
        files = snapshot(self.git, paths := changed(self.git))
        edited = files not in (self.git.resolve("HEAD^{tree}"), state.conflicted_tree)
        if edited or loose_commit(self.git, "HEAD"):
            keep(self.git, "HEAD", files if edited else None, "your changes")
        restore(self.git, "HEAD", paths)
        synced = SyncPoint.read(self.git)
        base = synced.base if synced else state.plan.source.name
        self.tree.switch(BRANCH, self.git.resolve(f"refs/heads/{BRANCH}"), base)

    def _end(self) -> None:
        if loose_commit(self.git, work := f"refs/heads/{WORK_BRANCH}", BRANCH):
            keep(self.git, work, None, "your commits")
        self.git.succeeds("branch", "--delete", "--force", WORK_BRANCH)
        shutil.rmtree(self._parsed, ignore_errors=True)
        self.tree.rebase_state.unlink()

    def _project_digest(self) -> str:
        inputs = self.project.version(), self.project.pins(), series_digest(self.project.patches())
        return hashlib.sha256(
            encode(repr(inputs) + " ".join(self.project.left_behind()))
        ).hexdigest()

    def _require_started(self) -> None:
        if not self.tree.rebase_state.exists():
            raise GraftError(
                f"no rebase is under way in {self.tree.folder}, and VERSION names "
                f"{self.project.version()}. "
                "Start one with scripts/graft rebase RELEASE, or pass its --tree."
            )

    def _load(self) -> State:
        """The state, with the tree put back to it if a merge was cut short."""
        state = State.from_json(json.loads(self.tree.rebase_state.read_bytes()))
        if state.merging:
            if self.git.is_ancestor(state.tip, "HEAD"):
                undo_merge(self.git, state.merging)
            state.merging = ()
            self._save(state)
        return state

    def _save(self, state: State) -> None:
        with atomic_write(self.tree.rebase_state) as file:
            file.write(encode(json.dumps(asdict(state))))
