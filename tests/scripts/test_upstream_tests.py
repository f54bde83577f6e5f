"""Upstream's tests on stock and on ours, with a small upstream."""

from graft_tool.upstream_tests.selection import select_files
from support.projects import SOURCE, Checkout

CORE_TESTS = """\
from vllm import core

def test_untouched(): assert core.line_1 == 1
def test_patched(): assert core.line_5 == 5
def test_needs_a_gpu(): assert False
"""
CRASHES = "import os, vllm.core\ndef test(): vllm.core.line_5 == 5 or os._exit(1)\n"
HANGS = "import time, vllm.core\ndef test_first(): pass\ndef test_hangs(): time.sleep(99)\n"
TESTS = {
    "tests/test_core.py": CORE_TESTS,
    "tests/test_crash.py": CRASHES,
    "tests/test_slow.py": HANGS,
    "tests/test_other.py": "import vllm.other\ndef test_other(): pass\n",
    "tests/test_broken.py": "import missing\n",
}


def test_what_passes_on_stock_must_pass_on_ours(tmp_path):
    checkout = Checkout.small(tmp_path, SOURCE | TESTS)
    checkout.environment["PYTEST_ADDOPTS"] = "-p no:anyio -p no:hypothesispytest"
    command = ("scripts/graft", "test-upstream", "--file-timeout=5", f"--logs={tmp_path}/logs")
    result = checkout.run(*command)
    assert result.returncode == 3, result.stderr
    assert result.stdout.splitlines() == [
        "tests/test_core.py: 2 of 3 pass on stock, and 1 of those on ours",
        "  REGRESSION tests/test_core.py::test_patched",
        "tests/test_crash.py: 1 of 1 pass on stock, and 0 of those on ours",
        "  REGRESSION tests/test_crash.py::test",
        "tests/test_slow.py: 1 of 1 pass on stock, and 1 of those on ours",
        "3 files: 4 of 5 pass on stock, and 2 of those on ours",
    ]
    assert "assert 'patched' == 5" in (tmp_path / "logs/ours.log").read_text()
    assert checkout.run(*command, "tests/test_other.py").returncode == 0
    assert "no test passed on stock" in checkout.error_of(*command[1:], "tests/test_broken.py")
    assert "has no test file tests/none.py" in checkout.error_of(*command[1:], "tests/none.py")


def test_a_widely_imported_module_brings_only_the_files_named_for_it():
    tests = {f"tests/test_{i}.py": "from vllm import LLM, envs\n" for i in range(40)}
    tests["tests/test_envs_cache.py"] = "import vllm.envs\n"
    tests["tests/test_config.py"] = "from vllm.config import CacheConfig\n"
    tests["tests/lora/test_config.py"] = "from vllm.lora import Config\n"
    tests["tests/test_blocks.py"] = "from vllm.config import (\n    cache,\n)\n"
    assert select_files(tests, ["vllm/envs.py", "vllm/config/cache.py", "vllm/data.json"]) == [
        "tests/test_blocks.py",
        "tests/test_config.py",
        "tests/test_envs_cache.py",
    ]
