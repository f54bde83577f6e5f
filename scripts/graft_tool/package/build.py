"""The quick build: pinned upstream, then the series, then the overlay, then a wheel."""

import platform
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from graft_tool.errors import GraftError, say
from graft_tool.files import digest_of, encode
from graft_tool.package.manifest import MANIFEST, manifest
from graft_tool.package.metadata import MetadataEdits
from graft_tool.package.wheel import repack
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.pins import ARCHITECTURES, Pin, Pins
from graft_tool.releases.sdist import read_touched
from graft_tool.series.applying import Change, SourceFile, apply_all, require_readable, say_left_out
from graft_tool.series.areas import Area, area_of, in_wheel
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
    wheel_pin, version = base_wheel(pins, architecture), wheel_version(project, contents)
    with ThreadPoolExecutor() as pool:
        # Inflating the sdist and hashing the wheel are most of a warm build.
        stock = pool.submit(read_touched, downloads.fetch(pins.sdist()), contents.patches)
        official = downloads.fetch(wheel_pin)
    changes, edits = changes_and_edits(stock.result(), project, contents)
    wheel = repack(official, changes, version, folder, edits)
    counts = f"{len(contents.patches)} patches, {len(contents.overlay)} overlay files"
    say(f"built vLLM {version}: {counts}")
    return wheel


def changes_and_edits(
    stock: Mapping[str, SourceFile], project: Project, contents: Contents
) -> tuple[dict[str, Change], MetadataEdits]:
    """How our installed files and metadata differ from upstream's, the version aside."""
    _require_no_compiled_code(contents)
    warn_about(project, contents)
    for patch in contents.patches:
        say_left_out(patch)
    changes = apply_all(stock, contents.patches)
    edits = MetadataEdits.declared_in(contents.overlay).with_requirements(stock, changes)
    shipped = {path: change for path, change in changes.items() if in_wheel(path)}
    require_readable(shipped)
    return shipped | overlay_changes(project, contents, wheel_version(project, contents)), edits


def overlay_changes(project: Project, contents: Contents, version: str) -> dict[str, Change]:
    files = {**contents.overlay, MANIFEST: manifest(project.version(), contents, version)}
    return {path: Change(None, SourceFile(data)) for path, data in files.items()}


def warn_about(project: Project, contents: Contents) -> None:
    for feature, base in project.left_behind().items():
        say(f"leaving out {feature}, which a rebase left on vLLM {base.release}")
    for patch in contents.patches:
        patch.say_quotations()
        for fault in patch.description_faults():
            say(f"warning: {fault}")


def wheel_version(project: Project, contents: Contents) -> str:
    """All the pins count, so that each architecture's wheel and the image have one version."""
    pins = project.pins()
    base = encode(" ".join(sorted(pin.sha256 for pin in pins.files)))
    return project.version().of_build(digest_of([(contents.digest, base)]), pins.variant)


def base_wheel(pins: Pins, architecture: str | None = None) -> Pin:
    wheels = [pin for pin in pins.files if pin.architecture]
    if not architecture and len(wheels) == 1 and wheels[0].location:
        return wheels[0]
    return pins.wheel(architecture or host_architecture())


@contextmanager
def replacing_builds(folder: Path, suffix: str) -> Iterator[list[Path]]:
    """Remove the builds that are in the folder now, once the block has made and listed new ones.

    What another command writes meanwhile stays, since that command has printed its path.
    """
    earlier, made = _builds_in(folder, suffix), list[Path]()
    yield made
    for path, _ in earlier & _builds_in(folder, suffix):
        if path not in made:
            path.unlink(missing_ok=True)


def _builds_in(folder: Path, suffix: str) -> set[tuple[Path, int]]:
    builds = set()
    for path in folder.glob(f"vllm-*+graft.*{suffix}"):
        with suppress(FileNotFoundError):
            builds.add((path, path.stat().st_mtime_ns))
    return builds


def host_architecture() -> str:
    machine = platform.machine().lower()
    machine = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)
    if machine not in ARCHITECTURES:
        raise GraftError(
            f"upstream has no wheel for {machine}. Pass --arch {' or '.join(ARCHITECTURES)}."
        )
    return machine


def _require_no_compiled_code(contents: Contents) -> None:
    for patch in contents.patches:
        for path in patch.paths:
            if area_of(path) is Area.BUILD:
                raise GraftError(
                    f"{patch} changes {path}. That is compiled code or packaging, and this build "
                    "reuses upstream's binaries. Run ./build.sh --from-source; docs/forks.md "
                    "says how to make an image of its wheel."
                )
