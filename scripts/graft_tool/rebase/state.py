"""How far a rebase has come, as it is saved between commands."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from graft_tool.rebase.merge import Outcome
from graft_tool.rebase.rebase_range import RebaseRange
from graft_tool.worktree.journal import SyncPoint


@dataclass
class State:
    plan: RebaseRange  # The name is a key of the saved file.
    remembered: bool  # Whether earlier resolutions may be used.
    project_digest: str
    commits: Sequence[str]  # The patches on the old release.
    tip: str  # The new release with the patches carried so far.
    outcomes: list[Outcome] = field(default_factory=list)
    conflict_key: str | None = None  # While the last outcome waits for the user.
    with_user: bool = False  # At a stop, where the user's commits and edits are carried.
    shown: list[str] = field(default_factory=list)  # The findings that the user has had to read.
    conflicted_tree: str | None = None  # The files as the tool left them at the conflict.
    merging: Sequence[str] = ()  # The paths of the patch that is being merged.
    writing: SyncPoint | None = None  # The result, from just before it is written to the project.
    aborting: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields.update(
            plan=RebaseRange.from_json(fields["plan"]),
            outcomes=list(map(Outcome.from_json, fields["outcomes"])),
        )
        if fields.get("writing"):
            fields["writing"] = SyncPoint(**fields["writing"])
        return cls(**fields)
