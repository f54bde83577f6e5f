"""Other builds of vLLM beside the installed one, for a child process's path."""

import os
import shutil
import zipfile
from importlib.util import find_spec
from pathlib import Path

from graft_tool.package.build import host_architecture
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.series.applying import touched_by


def lay_out(wheel, site):
    """As an install would. Links to the installed files keep their bytecode, and save a minute."""
    shutil.copytree(Path(find_spec("vllm").origin).parent, site / "vllm", copy_function=os.symlink)
    ours = touched_by(Project().patches()) | {"vllm/_version.py"}
    for path in (site / name for name in ours):
        for link in (path, *path.parent.glob(f"__pycache__/{path.stem}.*")):
            link.unlink(missing_ok=True)
    with zipfile.ZipFile(wheel) as archive:
        names = [n for n in archive.namelist() if n in ours or n.startswith("vllm_overlay/")]
        archive.extractall(site, names)


def stock_site(folder):
    if not (site := os.environ.get("GRAFT_STOCK_SITE")):
        official = Downloads.from_environment().fetch(Project().pins().wheel(host_architecture()))
        lay_out(official, site := folder / "stock")
    return str(site)
