"""A rebase in the git tree: started, stopped for the user, continued or aborted.

All its state is one file in the tree. The project's own files change only in the last step.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from graft_tool.errors import GraftError, say
from graft_tool.files import atomic_write, locked
from graft_tool.names.findings import Finding
from graft_tool.project import Project
from graft_tool.rebase.merge import Merge
from graft_tool.rebase.plan import Plan
from graft_tool.rebase.report import Report
from graft_tool.rebase.state import State
from graft_tool.rebase.two_releases import Upgrade
from graft_tool.releases.downloads import Downloads
from graft_tool.series.listing import series_digest
from graft_tool.series.patch import Patch
from graft_tool.worktree.commits import upstream_tag
from graft_tool.worktree.tree import BRANCH, Tree

_WORK_BRANCH = "graft-rebase"
_THEN = "then run scripts/graft rebase --continue. To give up: scripts/graft rebase --abort."


class Rebase:
    def __init__(self, project: Project, tree: Tree, downloads: Downloads) -> None:
        self.project, self.tree, self.git, self.downloads = project, tree, tree.git, downloads

    def start(self, plan: Plan, *, remembered: bool) -> Report:
        upgrade = Upgrade(self.project, self.downloads, plan)
        self.tree.prepare()
        with self._working():
            commits = upgrade.commit_series(self.git)
            tip = self.git.text("rev-parse", upstream_tag(plan.target.release))
            state = State(plan, remembered, self._project_digest(), commits, tip)
            self._save(state)
            return self._proceed(state, upgrade, force=False)

    def resume(self, *, force: bool) -> Report:
        self._require_started()
        with self._working():
            state = self._load()
            if state.project_digest != self._project_digest():
                raise GraftError(
                    "patches/ or VERSION has changed since the rebase began. Run scripts/graft "
                    "rebase --abort and start again; your resolutions are remembered."
                )
            if not state.with_user:
                self._discard_step(state)
            return self._proceed(state, Upgrade(self.project, self.downloads, state.plan), force)

    def abort(self) -> None:
        self._require_started()
        with locked(self.tree.folder):
            if not (state := self._load()).with_user:
                self._discard_step(state)
            for operation in ("rebase", "am", "cherry-pick"):
                self.git.succeeds(operation, "--quit")
            back = [BRANCH] if self.git.resolve(f"refs/heads/{BRANCH}") else ["--orphan", BRANCH]
            self.git.run("reset", "--quiet", "--hard")
            self.git.run("switch", "--quiet", *back)
            self._end()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with locked(self.tree.folder):
            try:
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
            carried = [patch for patch in upgrade.carried(self.git) if not patch.is_empty]
            for patch in carried:
                patch.check_paths()
            findings = upgrade.findings(carried)
            needs_work = not force and self._stops_for(findings, state)
            if not needs_work:
                self._finish(state.plan, upgrade.contents.patches, carried)
        source, target = upgrade.source.release, upgrade.target.release
        return Report(source, target, state.outcomes, findings, needs_work)

    def _carry(self, state: State, patches: Sequence[Patch]) -> bool:
        """Merge the remaining patches. False if one of them needs the user."""
        merges = [Merge(self.git, *pair) for pair in zip(state.commits, patches, strict=True)]
        if state.conflict_key:
            merge, conflicts = merges[len(state.outcomes) - 1], state.outcomes[-1].conflicts
            state.outcomes[-1] = merge.accept_resolution(conflicts, state.conflict_key, state.tip)
            self._step_done(state, None)
        elif not state.with_user:
            self.tree.switch(_WORK_BRANCH, state.tip, state.plan.target.release)
        for merge in merges[len(state.outcomes) :]:
            outcome, key = merge.attempt(remembered=state.remembered)
            state.outcomes.append(outcome)
            self._step_done(state, key)
            if key:
                return False
        state.with_user = True
        self._save(state)
        return True

    def _step_done(self, state: State, conflict_key: str | None) -> None:
        state.tip = self.git.text("rev-parse", "HEAD")
        state.conflict_key, state.with_user = conflict_key, bool(conflict_key)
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

    def _finish(self, plan: Plan, before: Sequence[Patch], carried: Sequence[Patch]) -> None:
        left_out = self.project.patches_besides(before)
        self.project.write(
            carried, untouched=left_out, pins=None if plan.catches_up else plan.target
        )
        self.tree.sync("HEAD", carried, left_out)
        self._end()
        say(f"{len(carried)} patches are now on {self.project.version()}. Run scripts/test.")
        if left_out and not plan.catches_up:
            features = ",".join(sorted({name.partition("/")[0] for name in left_out}))
            say(
                f"build with --only {','.join(plan.only or ())} until you have run "
                f"scripts/graft rebase --from {plan.source.release} --only {features}"
            )

    def _discard_step(self, state: State) -> None:
        """The tree was clean before the step that a signal ended, so nothing here is the user's."""
        for lock in (self.tree.folder / ".git").rglob("*.lock"):
            lock.unlink()
        self.git.run("checkout", "--quiet", "--force", "-B", _WORK_BRANCH, state.tip)
        self.git.run("clean", "--quiet", "--force", "-d")

    def _end(self) -> None:
        self.git.succeeds("branch", "--delete", "--force", _WORK_BRANCH)
        self.tree.rebase_state.unlink()

    def _project_digest(self) -> str:
        inputs = self.project.version(), self.project.pins(), series_digest(self.project.patches())
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def _require_started(self) -> None:
        if not self.tree.rebase_state.exists():
            raise GraftError(
                f"no rebase is under way in {self.tree.folder}. "
                "Start one with scripts/graft rebase RELEASE, or pass its --tree."
            )

    def _load(self) -> State:
        return State.from_json(json.loads(self.tree.rebase_state.read_bytes()))

    def _save(self, state: State) -> None:
        with atomic_write(self.tree.rebase_state) as file:
            file.write(json.dumps(asdict(state)).encode())
