"""What the tests of several ranks rely on: their arguments, their end and their weights."""

import os
import subprocess
import sys
import time
from unittest import SkipTest

import psutil
import pytest
import torch

from harness import ranks
from harness.engine import child_environment
from harness.processes import new_log
from harness.server import as_flags
from vllm_overlay.cli.serving.processes import ProcessGroup

# The root leaves a worker behind, as an engine does that dies.
ORPHANING = ["-c", "import subprocess; print(subprocess.Popen(['sleep', '600']).pid)"]


def runs(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_closing_a_group_ends_its_workers():
    group = ProcessGroup(new_log("orphaning"), ORPHANING)
    group.root.wait()
    assert runs(worker := int(group.log.read_text()))
    group.close()
    assert not runs(worker)
    group.close()


def test_so_does_the_death_of_its_owner():
    owner = f"""import os; from harness.processes import new_log
from vllm_overlay.cli.serving.processes import ProcessGroup
group = ProcessGroup(new_log("orphaning"), {ORPHANING})
group.root.wait(); print(group.log.read_text(), flush=True); os._exit(0)"""
    worker = int(subprocess.check_output([sys.executable, "-c", owner], env=child_environment()))
    for _ in range(600):
        if runs(worker):
            time.sleep(0.1)
    assert not runs(worker)


def test_ranks_take_a_gpu_each_unless_told_to_share(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setitem(os.environ, ranks.VARIABLE, "")
    assert "disable_custom_all_reduce" not in (arguments := ranks.arguments(tensor=2))
    assert arguments["device_ids"] == [0, 1]
    with pytest.raises(SkipTest, match="needs 4 GPUs"):
        ranks.arguments(tensor=2, pipeline=2)

    monkeypatch.setitem(os.environ, ranks.VARIABLE, "0, 0")
    flags = " ".join(as_flags(ranks.arguments(data=2)))
    assert "--device-ids 0,0 --disable-custom-all-reduce" in flags
    for wrong in ("0,2", "0;0"):
        monkeypatch.setitem(os.environ, ranks.VARIABLE, wrong)
        with pytest.raises(ValueError, match=ranks.VARIABLE):
            ranks.arguments(tensor=2)
