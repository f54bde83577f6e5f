"""Which patches a rebase carries, from which base to which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from graft_tool.errors import GraftError
from graft_tool.project import Project
from graft_tool.releases.catalog import Catalog
from graft_tool.releases.pins import Pin, Pins
from graft_tool.series.contents import Contents


@dataclass(frozen=True)
class RebaseRange:
    source: Pins
    target: Pins
    only: Sequence[str] | None
    catches_up: bool = False  # The pin has moved already, and these features were left behind.

    @classmethod
    def from_release(
        cls, project: Project, catalog: Catalog, name: str, only: Sequence[str] | None
    ) -> Self:
        """With no features named, all that were left on that release."""
        release, behind = catalog.release_named(name), project.left_behind()
        if not (only := only or [each for each, base in behind.items() if base.release == release]):
            raise GraftError(
                f"no feature is recorded as left on {release}. See scripts/graft status, "
                "or name the features that are still on that release with --only."
            )
        bases = [behind[feature] for feature in only if feature in behind]
        if not bases:
            return cls(catalog.pins(release, wheels=False), project.pins(), only, catches_up=True)
        if len(bases) < len(only) or {*bases} != {bases[0]} or bases[0].release != release:
            raise GraftError(
                f"{', '.join(only)}: not all of these were left on one base of release {release}. "
                "See scripts/graft status, and name with --only those that were."
            )
        return cls(bases[0], project.pins(), only, catches_up=True)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        for side in ("source", "target"):
            files = tuple(Pin(**pin) for pin in fields[side]["files"])
            fields[side] = Pins(fields[side]["release"], files)
        return cls(**fields)

    @property
    def is_empty(self) -> bool:
        if self.catches_up:
            return self.target.has_files_of(self.source)
        return self.target.has_files_of(self.source) and self.source.has_files_of(self.target)

    def contents(self, project: Project) -> Contents:
        if not self.catches_up:
            return project.contents(self.only)
        contents = project.all_contents().only(self.only or ())
        # A user's own patches went with the pin.
        return replace(
            contents, patches=[p for p in contents.patches if p.folder in contents.features]
        )

    def left_behind(self, project: Project) -> dict[str, Pins]:
        """The features that will be on another base afterwards."""
        behind = project.left_behind()
        if self.catches_up:
            return {name: base for name, base in behind.items() if name not in (self.only or ())}
        others = set(project.contents().features) - set(self.contents(project).features)
        return behind | dict.fromkeys(others, Pins(self.source.release, (self.source.sdist(),)))
