"""The kernels' own tests under NVIDIA's compute-sanitizer."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.engine import TIMEOUT_S, child_environment
from support.aot import UNDER_SANITIZER
from support.compilations import our_kernels

TESTS = Path(__file__).parents[1]
NAMES = {
    "common": ["split_schedule", "split_prefixes"],
    "recoverssm": ["kernels", "rings", "mamba2_kernels"],
    "fish_kvcache": ["kernel", "sharing", "many_rows"],
    "fish_kvcache/mla": ["mla_kernels"],
    "dotcache": ["kernels", "sharing", "extend", "encode", "many_rows", "tail"],
}
FILES = [f"{folder}/test_{name}.py" for folder, names in NAMES.items() for name in names]
OVERRUN = """
import torch
from vllm_overlay.dotcache.ops.positions import find_positions
offsets = torch.tensor([0, 4096], dtype=torch.int32, device="cuda")
find_positions(offsets, offsets[1:], offsets.new_empty(8))
torch.cuda.synchronize()
"""


def sanitized(tool, *arguments):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "99"]
    command += ["--report-api-errors", "no"]  # Triton 3.8 gets one as it loads any kernel.
    for kernel in sorted(our_kernels()):
        command += ["--kernel-name", f"kernel_name={kernel}"]
    # Inside the caching allocator's large blocks, an overrun would go unseen.
    environment = child_environment({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", UNDER_SANITIZER: "1"})
    command += [sys.executable, "-P", *arguments]
    return subprocess.run(command, env=environment, timeout=TIMEOUT_S).returncode


def test_the_files_exist():
    assert [file for file in FILES if not (TESTS / file).exists()] == []


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
@pytest.mark.parametrize("file", FILES)
def test_the_kernels_are_clean(file, tool):
    # Graphs need that allocator, and the longest tests launch nothing new.
    selection = "not graph and not thousand"
    assert sanitized(tool, "-m", "pytest", "-q", "-k", selection, TESTS / file) == 0


@pytest.mark.gpu
@pytest.mark.slow
def test_the_sanitizer_sees_an_overrun():
    assert sanitized("memcheck", "-c", OVERRUN) == 99
