"""Where a Graft checkout keeps its inputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from graft_tool.errors import GraftError
from graft_tool.files import is_litter, replacing_entries
from graft_tool.releases.pins import PINS_FILE, Pins, Version
from graft_tool.series.contents import HOST_COPY_TABLE, Contents
from graft_tool.series.listing import read_series, series_files
from graft_tool.series.patch import Patch
from graft_tool.transaction import recover, replace_files


@dataclass(frozen=True)
class Project:
    root: Path = Path(__file__).resolve().parents[2]

    @classmethod
    def open(cls) -> Self:
        """This checkout, with its files whole even if the last command was killed."""
        recover(cls.root)
        return cls()

    @property
    def patch_folder(self) -> Path:
        return self.root / "patches"

    def version(self) -> Version:
        return Version.read(self.root / "VERSION")

    def pins(self) -> Pins:
        return Pins.read(self.root / PINS_FILE, self.version().upstream)

    def patches(self) -> list[Patch]:
        return read_series(self.patch_folder)

    def overlay(self) -> dict[str, bytes]:
        """The folder's files, and beside the table of host copies, the tool's scanner for them."""
        files = self.files_in("vllm_overlay")
        if HOST_COPY_TABLE in files:
            scanner = Path(__file__).with_name("names") / "host_copies.py"
            files.setdefault(HOST_COPY_TABLE.replace(".toml", ".py"), scanner.read_bytes())
        return files

    def contents(self, only: Collection[str] | None = None) -> Contents:
        everything = Contents(self.patches(), self.overlay())
        return everything if only is None else everything.only(only)

    def patches_besides(self, patches: Sequence[Patch]) -> list[str]:
        """The names of the series' other patches."""
        names = {patch.name for patch in patches}
        return [patch.name for patch in self.patches() if patch.name not in names]

    def write(
        self, patches: Sequence[Patch], *, untouched: Collection[str] = (), pins: Pins | None = None
    ) -> None:
        """Replace the series and, with pins, move to their release. All of it happens, or none."""
        series = series_files(self.patch_folder, patches, untouched)
        files = {f"patches/{name}": data for name, data in series.items()}
        if pins:
            version = Version(pins.release, revision=1)
            files[PINS_FILE] = replacing_entries(self.root / PINS_FILE, map(str, pins.files))
            files["VERSION"] = replacing_entries(self.root / "VERSION", [str(version)])
        replace_files(self.root, files)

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
