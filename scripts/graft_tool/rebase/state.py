"""How far a rebase has come, as it is saved between commands."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from graft_tool.rebase.merge import Outcome
from graft_tool.rebase.plan import Plan


@dataclass
class State:
    plan: Plan
    remembered: bool  # Whether earlier resolutions may be used.
    project_digest: str
    commits: Sequence[str]  # The patches on the old release.
    tip: str  # The new release with the patches carried so far.
    outcomes: list[Outcome] = field(default_factory=list)
    conflict_key: str | None = None  # While the last outcome waits for the user.
    with_user: bool = False  # If not, whatever lies in the work tree is a step cut short.
    shown: list[str] = field(default_factory=list)  # The findings that the user has had to read.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields.update(
            plan=Plan.from_json(fields["plan"]),
            outcomes=list(map(Outcome.from_json, fields["outcomes"])),
        )
        return cls(**fields)
