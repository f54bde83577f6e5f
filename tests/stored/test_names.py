"""What the manual of the latest release shows still works."""

import re
import subprocess
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

import vllm_overlay

PYTHON_NAMES = {
    "scale_refresh": """prepare_receive runtime_tensors finish_receive refresh_host_scales
        ScaleError RefreshReport.changed ScaleChange.module ScaleChange.name ScaleChange.old
        ScaleChange.new""",
    "dotcache.pages": """PageCodec.encode_page PageCodec.decode_page PageCodec.score_page Rope Page
        PageCodec.mix_page PageFormat Basis.plain Basis.of Statistics.measure""",
    "fish_kvcache.counters": "read_counters Counts",
    "common.metrics": "add_source Sample",
    "common.trials.trial": "Check Trial Gap",
}
METRICS_AND_VARIABLES = """
    GRAFT_CACHE_DIR GRAFT_ENGINE_LOGS GRAFT_ENGINE_TIMEOUT GRAFT_OFFLINE GRAFT_TEST_ENV
    GRAFT_UPSTREAM_DIR VLLM_OMNI_FISH_KVCACHE_ATTN dotcache_k4v4 dotcache_k8v4
    vllm:dotcache_pool_bytes vllm:dotcache_resident_bytes vllm:dotcache_shadow_
    vllm:fish_kvcache_ vllm:recoverssm_commits vllm:scale_refreshes
"""
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("module", PYTHON_NAMES)
def test_python_names(module):
    assert all(attrgetter(*PYTHON_NAMES[module].split())(import_module(f"vllm_overlay.{module}")))


def test_the_command_runs_as_a_module():
    command = [sys.executable, "-P", "-m", "vllm_overlay.cli", "dotcache", "calibrate", "--help"]
    assert "--out FILE" in subprocess.check_output(command, text=True)


def test_metrics_and_variables():
    files = [*Path(vllm_overlay.__file__).parent.rglob("*.py"), *ROOT.glob("scripts/**/*.py")]
    files += [*ROOT.glob("harness/*.py"), ROOT / "scripts/environment"]
    words = {word.rstrip(":") for file in files for word in re.findall(r"[\w:]+", file.read_text())}
    assert sorted(set(METRICS_AND_VARIABLES.split()) - words) == []
