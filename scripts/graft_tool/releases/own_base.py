"""Pins for a base that no index lists: a nightly, a commit, another platform's build, one's own."""

import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from email import message_from_bytes
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.pins import RELEASE, WHEEL_NAME, Pin, Pins
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.areas import in_wheel


def pin_base(
    downloads: Downloads,
    wheels: Sequence[str],
    source: str | None,
    published_source: Callable[[str], Pin],
) -> Pins:
    """Each is a path or a URL. With no source, the wheels must be of a published release."""
    binaries = [_pin_wheel(downloads, location) for location in wheels]
    versions = sorted({pin.filename.split("-")[1] for pin in binaries})
    if len(versions) > 1:
        raise GraftError(f"the wheels are of {' and '.join(versions)}. Pin wheels of one version.")
    if len({pin.architecture for pin in binaries}) < len(binaries):
        raise GraftError("two of the wheels are for one architecture. Pin one of them.")
    release = versions[0].partition("+")[0]
    try:
        sdist = downloads.take(source) if source else published_source(release)
    except GraftError as error:
        if source:
            raise
        raise GraftError(f"{error}\nOr name the wheel's source with --source.") from None
    if sdist.architecture:
        raise GraftError(f"--source names the wheel {sdist.filename}. Give a tar archive.")
    files = read_sdist(downloads.fetch(sdist))
    modules = {path: file.data for path, file in files if in_wheel(path) and path.endswith(".py")}
    for pin in binaries:
        _require_built_from(downloads.fetch(pin), modules, sdist.filename)
    return Pins(release, (sdist, *binaries))


def wheel_info(wheel: zipfile.ZipFile) -> str:
    """The folder of the wheel's metadata, with its slash."""
    for name in wheel.namelist():
        if match := re.fullmatch(r"(vllm-[^/]+\.dist-info/)METADATA", name):
            return match[1]
    raise GraftError(f"{Path(str(wheel.filename)).name} is no wheel of vllm. Name one that is.")


def _pin_wheel(downloads: Downloads, location: str) -> Pin:
    pin = downloads.take(location)
    path = downloads.fetch(pin)
    if not ((name := WHEEL_NAME.fullmatch(pin.filename)) and zipfile.is_zipfile(path)):
        raise GraftError(
            f"{pin.location} is no wheel of vllm. Give one, under the name that its build gave it."
        )
    with zipfile.ZipFile(path) as wheel:
        # Some nightlies have only a placeholder for the version in their names.
        version = str(message_from_bytes(wheel.read(f"{wheel_info(wheel)}METADATA"))["Version"])
    release, _, local = version.partition("+")
    if "graft" in local or not RELEASE.fullmatch(release):
        raise GraftError(f"{pin.location} has the version {version}. Pin a build without Graft.")
    renamed = replace(pin, filename=f"vllm-{version}-{name['tags']}")
    path.replace(path.with_name(renamed.filename))
    return renamed


def _require_built_from(path: Path, modules: dict[str, bytes], source: str) -> None:
    """The patches and the name check see only the source, so it must be the wheel's."""
    if "vllm/__init__.py" not in modules:
        raise GraftError(
            f"{source} has no vllm/__init__.py below its top folder. "
            "Give an sdist, or the output of git archive --prefix=vllm/."
        )
    with zipfile.ZipFile(path) as wheel:
        shared = sorted(modules.keys() & set(wheel.namelist()) - {"vllm/_version.py"})
        differing = [name for name in shared if wheel.read(name) != modules[name]]
    if differing:
        raise GraftError(
            f"{path.name} was not built from {source}: {len(differing)} files differ, such as "
            f"{differing[0]}. Name the source of the same commit with --source."
        )
