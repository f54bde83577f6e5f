"""The tool's released entries. tests/released holds each module's names."""

import subprocess
import sys
from importlib import import_module

import pytest

from graft_tool import aliases


@pytest.mark.parametrize("old", aliases.MODULES)
def test_an_old_path_gives_the_same_objects(old):
    released = import_module(f"graft_tool.{old}")
    for home in (import_module(f"graft_tool.{new}") for new in aliases.MODULES[old]):
        own = [n for n, v in vars(home).items() if getattr(v, "__module__", "") == home.__name__]
        assert own
        assert all(getattr(released, name) is getattr(home, name) for name in own)
    assert not hasattr(released, "no_such_name")


def test_a_program_that_knows_only_the_old_paths(small):
    script = (
        "from graft_tool import build, series\n"
        "from graft_tool.rebase import Rebase\n"
        "from graft_tool.source import read_sdist, touched_by\n"
        "from graft_tool.project import Project\n"
        "print(*touched_by(series.read_series(Project().patch_folder)))"
    )
    options = {"cwd": small.root / "scripts", "env": small.environment, "text": True}
    assert subprocess.check_output([sys.executable, "-c", script], **options) == "vllm/core.py\n"
    status = subprocess.check_output([sys.executable, "-m", "graft_tool", "status"], **options)
    assert "demo/core.patch" in status
