"""The wheel that upstream's own build makes of the patched tree."""

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from pathlib import Path

from graft_tool.errors import GraftError, say
from graft_tool.files import sha256_of
from graft_tool.package.build import overlay_changes
from graft_tool.package.manifest import MANIFEST
from graft_tool.package.metadata import MetadataEdits
from graft_tool.package.patched_tree import PatchedTree, source_version
from graft_tool.package.wheel import repack
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.series.applying import Change, touched_by, write_tree

# With one of these variables set, upstream's build does not read those paths.
_SKIPS = {
    "VLLM_USE_PRECOMPILED": ("csrc/", "cmake/", "CMakeLists.txt", "rust"),
    "VLLM_USE_PRECOMPILED_RUST": ("rust",),
}


def build_from_source(
    project: Project,
    downloads: Downloads,
    folder: Path,
    *,
    only: Collection[str] | None = None,
    isolated: bool = True,
) -> Path:
    contents = project.contents(only)
    environment = _environment(touched_by(contents.patches))
    tree = PatchedTree.of(project, contents, downloads)
    with tempfile.TemporaryDirectory(prefix="graft-build-") as scratch:
        write_tree(source := Path(scratch, "vllm"), tree.files)
        options = ["--verbose", "--no-deps", "--wheel-dir", scratch]
        options += [] if isolated else ["--no-build-isolation"]
        command = [sys.executable, "-m", "pip", "wheel", *options, str(source)]
        if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
            raise GraftError(
                "upstream's build failed; the cause is above. "
                "To work on it by hand, unpack the output of ./build.sh source."
            )
        (built,) = Path(scratch).glob("*.whl")
        _require_shipped(built, tree.shipped)
        # The local part ends in what upstream's build adds for the platform, such as cpu.
        local = built.name.split("-")[1].removeprefix(tree.version.removesuffix("src"))
        version = source_version(project, contents, sha256_of(built), local.rpartition("+")[2])
        manifest = overlay_changes(project, contents, version)[MANIFEST].after
        changes = {MANIFEST: Change(tree.files[MANIFEST], manifest)}
        wheel = repack(built, changes, version, folder, MetadataEdits.declared_in(contents.overlay))
    say(f"built vLLM {version} from source")
    return wheel


def _environment(touched: Collection[str]) -> dict[str, str]:
    """The user's variables, unless they would make the build pass over a patch."""
    if not find_spec("pip"):
        raise GraftError(f"{sys.executable} has no pip. Install it, or set PYTHON to another.")
    if os.environ.get("VLLM_VERSION_OVERRIDE"):
        raise GraftError("VLLM_VERSION_OVERRIDE is set, but Graft gives the version. Unset it.")
    for variable, prefixes in _SKIPS.items():
        skipped = sorted(path for path in touched if path.startswith(prefixes))
        if skipped and os.environ.get(variable, "").strip().lower() in ("1", "true"):
            raise GraftError(f"with {variable}, the patch to {skipped[0]} is not built. Unset it.")
    # Otherwise upstream's build goes on when the Rust code does not compile.
    needs_rust = any(path.startswith("rust") for path in touched)
    return dict(os.environ) | ({"VLLM_REQUIRE_RUST_FRONTEND": "1"} if needs_rust else {})


def _require_shipped(built: Path, changes: Mapping[str, Change]) -> None:
    with zipfile.ZipFile(built) as wheel:
        names = set(wheel.namelist())
        for path, change in changes.items():
            if (wheel.read(path) if path in names else None) != (
                change.after and change.after.data
            ):
                raise GraftError(
                    f"upstream's build wrote {path} anew or left it out of the wheel. "
                    "Take it out of the patches, or patch setup.py to ship it."
                )
