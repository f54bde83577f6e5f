"""The image: upstream's own, plus one layer with what differs from stock."""

import hashlib
import tempfile
from collections.abc import Collection
from pathlib import Path

from graft_tool.errors import say
from graft_tool.git import Git
from graft_tool.package import image_layer
from graft_tool.package.build import shipped_changes, wheel_version
from graft_tool.package.container_engines import Engine
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.patch import in_wheel

_UPSTREAM_IMAGE = "docker.io/vllm/vllm-openai"
_INPUTS = ("Containerfile", "VERSION", "patches", "scripts", "vllm_overlay")


def build_image(
    project: Project,
    downloads: Downloads,
    engine: Engine,
    *,
    base_name: str | None = None,
    tag: str | None = None,
    only: Collection[str] | None = None,
) -> str:
    """Returns the tag."""
    pins, contents = project.pins(), project.contents(only)
    stock = dict(read_sdist(downloads.fetch(pins.sdist())))
    changes, version = shipped_changes(stock, project, contents), wheel_version(project, contents)
    # Upstream builds its image's wheel apart from the published one: only the source must agree.
    hashes = {
        path: hashlib.sha256(file.data).hexdigest()
        for path, file in stock.items()
        if in_wheel(path)
        and path != "vllm/_version.py"
        and (path.endswith(".py") or path in changes)
    }
    base_name = base_name or f"{_UPSTREAM_IMAGE}:v{pins.release}"
    tag = tag or f"graft-vllm:{version.replace('+', '-')}"
    base = engine.base(base_name)
    labels = {
        "org.opencontainers.image.version": version,
        "org.opencontainers.image.revision": _source_commit(project),
        # The base's value would say that the revision is one of upstream's.
        "org.opencontainers.image.source": "",
        "org.opencontainers.image.base.name": base_name,
        "org.opencontainers.image.base.digest": base.digest,
        "graft.features": ",".join(contents.features),
        "graft.patches": ",".join(patch.name for patch in contents.patches),
    }
    with tempfile.TemporaryDirectory() as context:
        image_layer.pack(Path(context), pins.release, version, hashes, changes)
        engine.build(project.root / "Containerfile", Path(context), tag, base, labels)
    say(f"built vLLM {version} on {base_name} with {engine.name}")
    return tag


def _source_commit(project: Project) -> str:
    git = Git(project.root)
    if not (commit := git.resolve("HEAD")):
        return "unknown"
    return f"{commit}-dirty" if git.text("status", "--porcelain", "--", *_INPUTS) else commit
