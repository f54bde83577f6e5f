"""The build: pinned upstream, then the series, then the overlay, then a wheel."""

import platform
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graft_tool.errors import GraftError, say
from graft_tool.package.manifest import MANIFEST, manifest
from graft_tool.package.wheel import repack
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.pins import ARCHITECTURES
from graft_tool.releases.sdist import read_touched
from graft_tool.series.applying import Change, SourceFile, apply_series
from graft_tool.series.contents import Contents


def build_wheel(
    project: Project,
    downloads: Downloads,
    folder: Path,
    *,
    architecture: str | None = None,
    only: Collection[str] | None = None,
) -> Path:
    pins, contents = project.pins(), project.contents(only)
    wheel_pin = pins.wheel(architecture or host_architecture())
    version = wheel_version(project, contents)
    with ThreadPoolExecutor() as pool:
        # Inflating the sdist and hashing the wheel are most of a warm build.
        stock = pool.submit(read_touched, downloads.fetch(pins.sdist()), contents.patches)
        official = downloads.fetch(wheel_pin)
    wheel = repack(official, shipped_changes(stock.result(), project, contents), version, folder)
    counts = f"{len(contents.patches)} patches, {len(contents.overlay)} overlay files"
    say(f"built vLLM {version}: {counts}")
    return wheel


def shipped_changes(
    stock: Mapping[str, SourceFile], project: Project, contents: Contents
) -> dict[str, Change]:
    """How our installed files differ from upstream's, the version aside."""
    for patch in contents.patches:
        for fault in patch.description_faults():
            say(f"warning: {fault}")
    files = {**contents.overlay, MANIFEST: manifest(project.version(), contents)}
    overlay = {path: Change(None, SourceFile(data)) for path, data in files.items()}
    return apply_series(stock, contents.patches) | overlay


def wheel_version(project: Project, contents: Contents) -> str:
    return project.version().with_digest(contents.digest)


def remove_other_builds(wheel: Path) -> None:
    """Leave one Graft wheel in its folder, so that vllm-*.whl names it."""
    for other in wheel.parent.glob("vllm-*+graft.*.whl"):
        if other != wheel:
            other.unlink()


def host_architecture() -> str:
    machine = platform.machine().lower()
    machine = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)
    if machine not in ARCHITECTURES:
        raise GraftError(
            f"upstream has no wheel for {machine}. Pass --arch {' or '.join(ARCHITECTURES)}."
        )
    return machine
