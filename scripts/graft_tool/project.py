"""Where a Graft checkout keeps its inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from graft_tool.errors import GraftError, say
from graft_tool.files import (
    ROOT,
    is_litter,
    lines_of,
    read_inputs,
    replacing_entries,
    signals_deferred,
)
from graft_tool.releases.left_behind import (
    BENEATH_FOLDER,
    LEFT_BEHIND_FILE,
    left_behind_text,
    read_left_behind,
)
from graft_tool.releases.pins import LOCATION_MARK, PINS_FILE, VERSION_FILE, Pins, Version
from graft_tool.series.contents import TEST_FOLDERS, Contents
from graft_tool.series.listing import SERIES_FILE, read_series, series_files, series_paths
from graft_tool.series.patch import Patch
from graft_tool.transaction import reading, replace_files


@dataclass(frozen=True)
class Project:
    root: Path = ROOT

    @cached_property
    def inputs(self) -> dict[str, bytes]:
        """VERSION and patches/ by path, read once: a command sees one state, whatever else runs."""
        with reading(self.root):
            return read_inputs(self.root, [VERSION_FILE, *series_paths(self.root)])

    @property
    def patch_folder(self) -> Path:
        return self.root / "patches"

    def version(self) -> Version:
        return Version.read(self.inputs)

    def pins(self) -> Pins:
        return Pins.read(self.inputs, self.version().upstream)

    def patches(self) -> list[Patch]:
        kept = f"{BENEATH_FOLDER}/"
        return read_series({p: data for p, data in self.inputs.items() if not p.startswith(kept)})

    def tests(self) -> dict[str, bytes]:
        """The Python files that use vLLM and do not ship."""
        paths = (path for folder in TEST_FOLDERS for path in (self.root / folder).rglob("*.py"))
        return {path.relative_to(self.root).as_posix(): path.read_bytes() for path in sorted(paths)}

    def left_behind(self) -> dict[str, Pins]:
        """The features that are still on another base."""
        return read_left_behind(self.inputs)

    def all_contents(self) -> Contents:
        return Contents(self.patches(), self.files_in("vllm_overlay"))

    def contents(self, only: Collection[str] | None = None) -> Contents:
        """What fits the pinned base: all but the features that were left behind."""
        everything, behind = self.all_contents(), self.left_behind()
        for feature, base in behind.items():
            if feature not in everything.features:
                raise GraftError(
                    f"{LEFT_BEHIND_FILE} names {feature}, which is no feature. Remove it."
                )
            if feature in (only or ()):
                raise GraftError(
                    f"a rebase left {feature} on vLLM {base.release}. "
                    f"Carry it with scripts/graft rebase --from {base.release} --only {feature}."
                )
        return everything.only(set(everything.features) - set(behind) if only is None else only)

    def patches_besides(self, patches: Sequence[Patch]) -> list[str]:
        """The names of the series' other patches."""
        names = {patch.name for patch in patches}
        return [patch.name for patch in self.patches() if patch.name not in names]

    def write(
        self,
        patches: Sequence[Patch],
        *,
        untouched: Collection[str] = (),
        pins: Pins | None = None,
        left_behind: Mapping[str, Pins] | None = None,
        beneath: Mapping[str, bytes] | None = None,
    ) -> None:
        """Replace the series and, with pins, move to their release. All of it happens, or none.

        None does if an input has changed since it was read.
        """
        lines = lines_of(self.inputs, SERIES_FILE)
        series = series_files(self.patch_folder, lines, patches, untouched)
        files = {f"patches/{name}": data for name, data in series.items()}
        recorded = self.left_behind()
        behind = dict(recorded if left_behind is None else left_behind)
        if pins:
            lines = lines_of(self.inputs, PINS_FILE)
            files[PINS_FILE] = replacing_entries(lines, pins.lines(), entry_mark=LOCATION_MARK)
            if pins.release != self.version().upstream:
                version = Version(pins.release, revision=1)
                lines = lines_of(self.inputs, VERSION_FILE)
                files[VERSION_FILE] = replacing_entries(lines, [str(version)])
            source = pins.sdist().sha256
            behind = {name: base for name, base in behind.items() if base.sdist().sha256 != source}
        if behind != recorded:
            files[LEFT_BEHIND_FILE] = left_behind_text(self.inputs, behind)
            for name in behind.keys() ^ recorded.keys():
                files[f"{BENEATH_FOLDER}/{name}"] = (
                    (beneath or {}).get(name) if name in behind else None
                )
        with signals_deferred():
            replace_files(self.root, self.inputs, files)
            for name in (name for name, data in series.items() if data is None):
                say(f"removed patches/{name}")

    def files_in(self, folder: str) -> dict[str, bytes]:
        """Contents by path from the root, in sorted order."""
        if not (self.root / folder).is_dir():
            raise GraftError(f"{self.root / folder} is missing. Restore it from git.")
        files = {}
        for path in sorted((self.root / folder).rglob("*")):
            relative = path.relative_to(self.root)
            if is_litter(relative):
                continue
            if path.is_symlink():
                raise GraftError(
                    f"{relative} is a link, which could leave the tree. Replace it with a copy."
                )
            if path.is_file():
                files[relative.as_posix()] = path.read_bytes()
        return files
