"""The image: upstream's own, plus one layer with what differs from stock."""

import hashlib
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from graft_tool.errors import GraftError, say
from graft_tool.git import Git
from graft_tool.package import image_layer
from graft_tool.package.build import changes_and_edits, wheel_version
from graft_tool.package.container_engines import Engine
from graft_tool.package.image_packages import PackageSource
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.areas import in_wheel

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
    platforms: Sequence[str] = (),
    source_url: str | None = None,
    wheelhouse: Path | None = None,
) -> str:
    """Returns the tag. For several platforms, it names a manifest that lists an image for each."""
    pins, contents = project.pins(), project.contents(only)
    if pins.is_own and not base_name:
        raise GraftError(
            "the pinned wheel is not one of upstream's releases, so upstream's image does not fit. "
            "Pass --base with an image that holds that build."
        )
    if len(platforms) > 1 and engine.name == "docker":
        raise GraftError("docker keeps no manifest of several platforms. Use buildah or podman.")
    stock = dict(read_sdist(downloads.fetch(pins.sdist())))
    changes, edits = changes_and_edits(stock, project, contents)
    version = wheel_version(project, contents)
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
    labels = {
        "org.opencontainers.image.version": version,
        "org.opencontainers.image.revision": _source_commit(project),
        # Even if it is empty: the base's value would say that the revision is one of upstream's.
        "org.opencontainers.image.source": source_url or _origin(project),
        "org.opencontainers.image.base.name": base_name,
        "graft.features": ",".join(contents.features),
        "graft.patches": ",".join(patch.name for patch in contents.patches),
    }
    images = {tag: next(iter(platforms), None)}
    if len(platforms) > 1:
        images = {f"{tag}-{platform.replace('/', '-')}": platform for platform in platforms}
    with tempfile.TemporaryDirectory() as scratch:
        context = Path(scratch)
        packages = None
        if edits.dependencies or edits.lists:
            packages = PackageSource.pack(context, wheelhouse, downloads.offline)
        image_layer.pack(context, pins.release, version, hashes, changes, edits, packages)
        for name, platform in images.items():
            base = engine.base(base_name, platform)
            labels["org.opencontainers.image.base.digest"] = base.digest
            engine.build(project.root / "Containerfile", context, name, base, labels)
    if len(platforms) > 1:
        engine.join(tag, list(images))
    say(f"built vLLM {version} on {base_name} with {engine.name}")
    return tag


def _source_commit(project: Project) -> str:
    git = Git(project.root)
    if not (commit := git.resolve("HEAD")):
        return "unknown"
    return f"{commit}-dirty" if git.text("status", "--porcelain", "--", *_INPUTS) else commit


def _origin(project: Project) -> str:
    """The repository's address on the web. A clone's URL may hold a token, which is left out."""
    remote = Git(project.root).text("config", "--default=", "--get", "remote.origin.url")
    url = urlsplit(re.sub(r"^([^/:]+):(?!//)/?", r"ssh://\1/", remote))
    if not url.hostname:
        return ""
    on_web = url.scheme in ("http", "https")
    site = (
        f"{url.scheme}://{url.netloc.rpartition('@')[2]}" if on_web else f"https://{url.hostname}"
    )
    return site + url.path.removesuffix(".git")
