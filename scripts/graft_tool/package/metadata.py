"""What the series and the features change in the wheel's requirements and entry points."""

import configparser
import io
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from graft_tool.errors import GraftError, say
from graft_tool.files import decode_file
from graft_tool.package.requirements import PLATFORM_FILES, Requirement, listed_in, require_valid
from graft_tool.series.applying import Change, SourceFile
from graft_tool.series.areas import Area, area_of

COMMAND, COMMAND_MODULE = "vllm-graft", "vllm_overlay.cli.main"
SCRIPTS = "console_scripts"
_DECLARATION = re.compile(r"vllm_overlay/([^/]+/)?feature\.toml")
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_TARGET = re.compile(r"\w+(\.\w+)*(:\w+(\.\w+)*)?", re.ASCII)
_REQUIRES = "Requires-Dist: "

EntryPoints = dict[str, dict[str, str]]  # By group, then by name.


def _own_command() -> EntryPoints:
    return {SCRIPTS: {COMMAND: f"{COMMAND_MODULE}:main"}}


@dataclass(frozen=True)
class MetadataEdits:
    """Plain data, as it also travels into an image's build."""

    dependencies: Sequence[str] = ()
    entry_points: EntryPoints = field(default_factory=_own_command)
    # By platform's file: its requirements before the series, and after it.
    lists: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)

    @classmethod
    def declared_in(cls, overlay: Mapping[str, bytes]) -> Self:
        dependencies: list[str] = []
        entry_points = _own_command()
        for path in filter(_DECLARATION.fullmatch, overlay):
            lines, groups = _read_declaration(path, overlay[path])
            dependencies += [str(require_valid(line, path)) for line in lines]
            _merge(entry_points, groups, path)
        return cls(dependencies, entry_points)

    def with_requirements(
        self, stock: Mapping[str, SourceFile], changes: Mapping[str, Change]
    ) -> Self:
        if not any(area_of(path) is Area.REQUIREMENTS for path in changes):
            return self
        patched = {path: file for path, file in stock.items() if path not in changes}
        patched |= {path: change.after for path, change in changes.items() if change.after}
        lists = {}
        for path in (path for path in PLATFORM_FILES if path in stock and path in patched):
            before = [line for _, line in listed_in(stock, path)]
            after = list(listed_in(patched, path))
            for holder, line in after:
                if line not in before:
                    require_valid(line, f"with the patches, {holder}")
            lists[path] = before, [line for _, line in after]
        return replace(self, lists=lists)

    def edit_requirements(self, metadata: str) -> str:
        header, gap, readme = metadata.partition("\n\n")
        removed, added = self._difference(requirements_of(metadata))
        lines = header.split("\n")
        lines = [line for line in lines if _requirement_in(line) not in removed]
        place = next((n for n, line in enumerate(lines) if line.startswith(_REQUIRES)), 3)
        lines[place:place] = [f"{_REQUIRES}{requirement}" for requirement in added]
        return "\n".join(lines) + gap + readme

    def edit_entry_points(self, text: str) -> str:
        parser = configparser.RawConfigParser(delimiters="=")
        parser.optionxform = str  # type: ignore[assignment,method-assign]
        parser.read_string(text)
        groups = {group: dict(parser[group]) for group in parser.sections()}
        _merge(groups, self.entry_points, "a feature.toml")
        parser.read_dict(groups)
        parser.write(output := io.StringIO())
        return output.getvalue().removesuffix("\n")

    def _difference(
        self, wheel: Sequence[Requirement]
    ) -> tuple[set[Requirement], list[Requirement]]:
        """What leaves the wheel's requirements, and what enters them."""
        before, after = self._lists_for(wheel)
        removed, added = set(before) - set(after), [new for new in after if new not in before]
        names = {requirement.name for requirement in wheel}
        for old in removed - set(wheel):
            if old.name in names:
                raise GraftError(
                    f"a patch changes the requirement {old}, which upstream's build rewrites for "
                    "this wheel. Build with --from-source."
                )
            say(f"upstream's build keeps {old.name} out of the wheel's requirements, as does ours")
            added = [new for new in added if new.name != old.name]
        added += _parsed(self.dependencies)
        return removed, [new for new in dict.fromkeys(added) if new in removed or new not in wheel]

    def _lists_for(self, wheel: Sequence[Requirement]) -> list[list[Requirement]]:
        """Those of the platform that the wheel was built for, which only its requirements tell."""
        if not self.lists:
            return [[], []]
        always = {requirement for requirement in wheel if "extra" not in requirement.condition}

        def fit(path: str) -> tuple[int, int]:
            listed = {*_parsed(self.lists[path][0])}
            names = {each.name for each in listed} & {each.name for each in always}
            return len(names), -len(listed ^ always)

        path = max(self.lists, key=fit)
        before, after = map(_parsed, self.lists[path])
        if before == after:
            say(f"the wheel's requirements come from {path}, where the patches change none")
        return [before, after]


def requirements_of(metadata: str) -> list[Requirement]:
    return list(filter(None, map(_requirement_in, metadata.partition("\n\n")[0].split("\n"))))


def _requirement_in(line: str) -> Requirement | None:
    return Requirement.parse(line.removeprefix(_REQUIRES)) if line.startswith(_REQUIRES) else None


def _parsed(lines: Sequence[str]) -> list[Requirement]:
    return list(filter(None, map(Requirement.parse, lines)))


def _read_declaration(path: str, data: bytes) -> tuple[list[str], EntryPoints]:
    try:
        fields = tomllib.loads(decode_file(data, path))
    except tomllib.TOMLDecodeError as error:
        raise GraftError(f"{path} is not valid TOML: {error}. Correct it.") from None
    lines, groups = fields.pop("dependencies", []), fields.pop("entry-points", {})
    scripts = fields.pop("scripts", {})
    if fields:
        raise GraftError(
            f"{path} has the key {min(fields)!r}. It takes dependencies, scripts and entry-points."
        )
    if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        raise GraftError(f'{path}: write dependencies as a list, as in ["name>=1.2"].')
    if not isinstance(groups, dict) or SCRIPTS in groups:
        raise GraftError(f'{path}: write [entry-points."GROUP"], or for commands, [scripts].')
    groups[SCRIPTS] = scripts
    for group, entries in groups.items():
        if not _is_group(group, entries):
            raise GraftError(
                f"{path}: in {group}, write each entry point as name = 'module:function'. "
                "A group with a dot needs quotes, and dependencies stand above the first table."
            )
    return lines, groups


def _is_group(group: str, entries: Any) -> bool:
    return isinstance(entries, dict) and all(
        _NAME.fullmatch(group)
        and _NAME.fullmatch(name)
        and isinstance(target, str)
        and _TARGET.fullmatch(target)
        and (":" in target or group != SCRIPTS)
        for name, target in entries.items()
    )


def _merge(groups: EntryPoints, more: EntryPoints, place: str) -> None:
    for group, entries in more.items():
        for name, target in entries.items():
            if (taken := groups.setdefault(group, {}).setdefault(name, target)) != target:
                raise GraftError(
                    f"{place} declares {name} in {group}, but that is {taken}. Choose another name."
                )
