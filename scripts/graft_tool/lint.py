"""`graft check`: the faults of the series, and the name check on the pin."""

from graft_tool.errors import GraftError
from graft_tool.names.check import check_names
from graft_tool.names.findings import Finding
from graft_tool.names.patched_source import PatchedSource
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.applying import apply_series
from graft_tool.series.contents import Contents
from graft_tool.series.patch import in_wheel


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
