"""The way into the name check, which can be imported before its library is there."""

import gc
from collections.abc import Collection

from graft_tool.names import libraries
from graft_tool.names.findings import Finding
from graft_tool.names.patched_source import PatchedSource
from graft_tool.releases.downloads import Downloads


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
        gc.freeze()
        gc.enable()
