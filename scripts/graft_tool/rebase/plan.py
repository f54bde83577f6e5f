"""Which patches a rebase carries, from which release to which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from graft_tool.project import Project
from graft_tool.releases.catalog import Catalog
from graft_tool.releases.pins import Pin, Pins
from graft_tool.series.contents import Contents


@dataclass(frozen=True)
class Plan:
    source: Pins
    target: Pins
    only: Sequence[str] | None
    catches_up: bool = False  # The pin has moved already, and these features were left behind.

    @classmethod
    def to_release(
        cls,
        project: Project,
        catalog: Catalog,
        name: str,
        only: Sequence[str] | None,
        *,
        wheels: bool,
    ) -> Self:
        pinned = project.pins()
        if (release := catalog.release_named(name)) == pinned.release:
            return cls(pinned, pinned, only)
        return cls(pinned, catalog.pins(release, wheels=wheels), only)

    @classmethod
    def from_release(
        cls, project: Project, catalog: Catalog, name: str, only: Sequence[str]
    ) -> Self:
        source = catalog.pins(catalog.release_named(name), wheels=False)
        return cls(source, project.pins(), only, catches_up=True)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        for side in ("source", "target"):
            files = tuple(Pin(**pin) for pin in fields[side]["files"])
            fields[side] = Pins(fields[side]["release"], files)
        return cls(**fields)

    def contents(self, project: Project) -> Contents:
        contents = project.contents(self.only)
        if not self.catches_up:
            return contents
        # A user's own patches went with the pin.
        return replace(
            contents, patches=[p for p in contents.patches if p.folder in contents.features]
        )
