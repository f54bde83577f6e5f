"""The PEP 517 backend, through which pip and uv build the same wheel as build.sh."""

import gzip
import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graft_tool.errors import GraftError
from graft_tool.files import atomic_write
from graft_tool.package import build
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except GraftError as error:
        raise SystemExit(f"graft: error: {error}") from None


@_without_traceback()
def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    return build.build_wheel(
        Project.open(), Downloads.from_environment(), Path(wheel_directory)
    ).name


@_without_traceback()
def build_sdist(sdist_directory: str, config_settings: dict[str, Any] | None = None) -> str:
    """Our own inputs only. Upstream's files are downloaded when the wheel is built."""
    project = Project.open()
    version = build.wheel_version(project, project.contents())
    files = {"PKG-INFO": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n".encode()}
    for name in ("LICENSE", "VERSION", "pyproject.toml"):
        files[name] = (project.root / name).read_bytes()
    for folder in ("patches", "scripts/graft_tool", "vllm_overlay"):
        files |= project.files_in(folder)

    target = Path(sdist_directory, f"vllm-{version}.tar.gz")
    with (
        atomic_write(target) as output,
        gzip.GzipFile("", "wb", fileobj=output, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name, data in files.items():
            member = tarfile.TarInfo(f"vllm-{version}/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return target.name
