"""`graft check`: the faults of the series, and the name check on the pin."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from graft_tool.errors import GraftError
from graft_tool.names.check import check_names
from graft_tool.names.findings import Finding
from graft_tool.names.patched_source import PatchedSource
from graft_tool.names.release import Release
from graft_tool.package.metadata import MetadataEdits
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.applying import apply_all, apply_series
from graft_tool.series.areas import is_left_out
from graft_tool.series.contents import GRAFT_FOLDERS, Contents

_OVERLAY = "vllm_overlay."
_HOOK_STATUS = "Inappropriate [hook into the overlay]"


def check_pin(
    project: Project, contents: Contents, downloads: Downloads
) -> tuple[list[str], list[Finding]]:
    """The faults of the series, and what the name check finds."""
    stock = dict(read_sdist(downloads.fetch(project.pins().sdist())))
    source = PatchedSource.of(Release.of(stock), contents)
    faults = []
    for patch in contents.patches:
        faults += patch.description_faults()
        if all(map(is_left_out, patch.paths)):
            faults.append(
                f"{patch} changes only tests, docs or the like, so it has no effect. Drop it."
            )
    for feature in contents.features:
        alone = list(contents.only([feature]).patches)
        while alone and alone[-1].folder != feature:
            alone.pop()  # A user's patch may well build on several features.
        try:
            apply_series(stock, alone)
        except GraftError as error:
            faults.append(f"{feature} needs another feature's patches, so --only fails: {error}")
    try:
        edits = MetadataEdits.declared_in(contents.overlay)
        edits.with_requirements(stock, apply_all(stock, contents.patches))
    except GraftError as error:
        faults.append(str(error))
    faults += _hook_faults(source, contents)
    return faults, check_names(downloads, source, source)


def _hook_faults(source: PatchedSource, contents: Contents) -> Iterator[str]:
    """Graft's own patches reach the overlay by one door each. A user's may do as they like."""
    imports = list(_overlay_imports(source))
    for patch in (patch for patch in contents.patches if patch.folder in GRAFT_FOLDERS):
        doors = {f"{_OVERLAY}{patch.folder}.hooks.", f"{_OVERLAY}common."}
        names = sorted({name for owner, name in imports if owner == patch.name})
        for name in (name for name in names if not f"{name}.".startswith(tuple(doors))):
            yield f"{patch} imports {name}. Import only its feature's hooks.py, or common."
        if names and patch.status == "Pending":
            yield f"{patch} imports the overlay, so it is not Pending. Mark it {_HOOK_STATUS}."


def _overlay_imports(source: PatchedSource) -> Iterator[tuple[str, str]]:
    """The patch, and the dotted name that a line of it imports."""
    for path, owners in source.hooks.items():
        with suppress(SyntaxError):  # The name check reports it.
            for node in ast.walk(ast.parse(source.patched[path])):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    for alias in (alias for alias in node.names if alias.lineno in owners):
                        if f"{package}{alias.name}.".startswith(_OVERLAY):
                            yield owners[alias.lineno], package + alias.name
