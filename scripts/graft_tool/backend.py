"""The PEP 517 backend, through which pip and uv build the same wheel as build.sh."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graft_tool.errors import GraftError, explain
from graft_tool.package import build
from graft_tool.package.patched_tree import write_sdist
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.series.applying import SourceFile
from graft_tool.transaction import reading


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except (GraftError, OSError) as error:
        raise SystemExit(f"graft: error: {explain(error)}") from None


@_without_traceback()
def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    return build.build_wheel(Project(), Downloads.from_environment(), Path(wheel_directory)).name


@_without_traceback()
def build_sdist(sdist_directory: str, config_settings: dict[str, Any] | None = None) -> str:
    """Our own inputs only. Upstream's files are downloaded when the wheel is built."""
    project = Project()
    version = build.wheel_version(project, project.contents())
    names = ("LICENSE", "VERSION", "pyproject.toml")
    with reading(project.root):
        files = {name: (project.root / name).read_bytes() for name in names}
        for folder in ("patches", "scripts/graft_tool", "vllm_overlay"):
            files |= project.files_in(folder)
    inputs = {name: SourceFile(data) for name, data in files.items()}
    return write_sdist(Path(sdist_directory), version, inputs).name
