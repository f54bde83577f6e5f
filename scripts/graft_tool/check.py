"""Checks of our code against upstream's source: on the pin, and from one release to another."""

import gc
from collections.abc import Collection

from graft_tool import libraries
from graft_tool.contents import Contents
from graft_tool.downloads import Downloads
from graft_tool.errors import GraftError
from graft_tool.findings import Finding
from graft_tool.patch import in_wheel
from graft_tool.patched import PatchedSource
from graft_tool.project import Project
from graft_tool.source import apply_series, read_sdist


def check_names(
    downloads: Downloads, old: PatchedSource, new: PatchedSource, unmerged: Collection[str] = ()
) -> list[Finding]:
    libraries.make_importable(downloads)
    from graft_tool.names.scan import scan

    # The syntax trees all stay alive, so collections would only double the time.
    gc.disable()
    try:
        return scan(old, new, unmerged)
    finally:
        gc.enable()


def check_pin(
    project: Project, contents: Contents, downloads: Downloads
) -> tuple[list[str], list[Finding]]:
    """The faults of the series, and what the name check finds."""
    stock = dict(read_sdist(downloads.fetch(project.pins().sdist())))
    source = PatchedSource.of(stock, contents)
    faults = []
    for patch in contents.patches:
        faults += patch.description_faults()
        if not any(map(in_wheel, patch.paths)):
            faults.append(f"{patch} changes nothing under vllm/, so it has no effect. Drop it.")
    for feature in contents.features:
        alone = list(contents.only([feature]).patches)
        while alone and alone[-1].folder != feature:
            alone.pop()  # A user's patch may well build on several features.
        try:
            apply_series(stock, alone)
        except GraftError as error:
            faults.append(f"{feature} needs another feature's patches, so --only fails: {error}")
    return faults, check_names(downloads, source, source)
