"""Upstream's whole source with the patches and the overlay, and the sdist of that."""

import gzip
import io
import re
import tarfile
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from graft_tool.errors import GraftError, say
from graft_tool.files import atomic_write, decode, digest_of, encode
from graft_tool.package.build import overlay_changes, warn_about
from graft_tool.package.metadata import SCRIPTS, EntryPoints, MetadataEdits
from graft_tool.package.wheel import VERSION_MODULE, stamped_module
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.applying import Change, SourceFile, apply_all
from graft_tool.series.areas import in_wheel
from graft_tool.series.contents import Contents

# setuptools finds data files through git, which an sdist does not have.
_TEMPLATE = "graft vllm\ngraft vllm_overlay\nglobal-exclude *.py[co]\n"
# These would give upstream's build another version, or its old list of files.
_STALE = ("vllm.egg-info/", ".git_archival.txt")
_FILE_TIME = 946684800  # To diff, time zero means no file, and zip cannot hold it.


@dataclass(frozen=True)
class PatchedTree:
    version: str
    files: Mapping[str, SourceFile]
    shipped: Mapping[str, Change]  # What the wheel must show of the series and the overlay.

    @classmethod
    def of(cls, project: Project, contents: Contents, downloads: Downloads) -> Self:
        warn_about(project, contents)
        source = project.pins().sdist()
        version = source_version(project, contents, source.sha256, "src")
        stock = dict(read_sdist(downloads.fetch(source)))
        changes = apply_all(stock, contents.patches, with_left_out=True)
        overlay = overlay_changes(project, contents, version)
        every = {**stock, **{path: change.after for path, change in (changes | overlay).items()}}
        files = {path: file for path, file in every.items() if file and not path.startswith(_STALE)}
        files |= _packaging(files, MetadataEdits.declared_in(contents.overlay), version)
        shipped = {path: change for path, change in changes.items() if in_wheel(path)}
        return cls(version, files, shipped | overlay)


def build_source(
    project: Project, downloads: Downloads, folder: Path, *, only: Collection[str] | None = None
) -> Path:
    tree = PatchedTree.of(project, project.contents(only), downloads)
    target = write_sdist(folder, tree.version, tree.files)
    say(f"wrote the source of vLLM {tree.version}")
    return target


def write_sdist(folder: Path, version: str, files: Mapping[str, SourceFile]) -> Path:
    """The same files give the same archive."""
    target = folder / f"vllm-{version}.tar.gz"
    with (
        atomic_write(target) as output,
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=output, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name, file in sorted({**files, "PKG-INFO": SourceFile(encode(_info(version)))}.items()):
            member = tarfile.TarInfo(f"vllm-{version}/{name}")
            member.size, member.mtime = len(file.data), _FILE_TIME
            member.mode = 0o755 if file.executable else 0o644
            archive.addfile(member, io.BytesIO(file.data))
    return target


def source_version(project: Project, contents: Contents, base_hash: str, variant: str) -> str:
    return project.version().of_build(digest_of([(contents.digest, encode(base_hash))]), variant)


def _info(version: str) -> str:
    return f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n"


def _packaging(
    files: Mapping[str, SourceFile], edits: MetadataEdits, version: str
) -> dict[str, SourceFile]:
    """The files through which upstream's build learns of the overlay and of our version."""

    def text(path: str) -> str:
        return decode(files[path].data).removesuffix("\n") + "\n" if path in files else ""

    texts = {
        "PKG-INFO": _info(version),
        "MANIFEST.in": text("MANIFEST.in") + _TEMPLATE,
        "pyproject.toml": _with_entry_points(text("pyproject.toml"), edits.entry_points),
    }
    if edits.dependencies:
        common = "requirements/common.txt"  # Every platform's list includes it.
        texts[common] = text(common) + "".join(f"{line}\n" for line in edits.dependencies)
    if VERSION_MODULE in files:
        texts[VERSION_MODULE] = stamped_module(text(VERSION_MODULE), version)
    return {path: SourceFile(encode(content)) for path, content in texts.items()}


def _with_entry_points(pyproject: str, groups: EntryPoints) -> str:
    if "[project]" not in pyproject:
        return pyproject  # Then setup.py declares them, and ours enter the finished wheel.
    for group, entries in groups.items():
        table = "project.scripts" if group == SCRIPTS else f'project.entry-points."{group}"'
        lines = "".join(f'"{name}" = "{target}"\n' for name, target in entries.items())
        header = re.escape(f"[{table}]").replace('"', "[\"']?")
        if found := re.search(rf"^{header}.*\n", pyproject, re.MULTILINE):
            pyproject = pyproject[: found.end()] + lines + pyproject[found.end() :]
        else:
            pyproject += f"\n[{table}]\n{lines}"
    try:
        tomllib.loads(pyproject)
    except tomllib.TOMLDecodeError as error:
        raise GraftError(
            f"with our entry points, upstream's pyproject.toml is not valid: {error}. "
            "Correct the patch to that file, or give the feature's entry point another name."
        ) from None
    return pyproject
