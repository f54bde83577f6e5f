"""Compare the sm_90 machine code of this checkout's kernels with a commit's. It needs no GPU.

Each side runs its own compile tests, so a rename of a kernel, an argument or a module makes no
difference. This says nothing of grids or of host code. The exit status is 1 if any kernel differs.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import triton

ROOT = Path(__file__).parents[1]
_COMPILE_TESTS = "compile and not (80 or 86 or 100)"  # Those are the other architectures.


def machine_code(tree: Path, tests: list[str], cache: Path) -> dict[str, str]:
    """The name of each kernel that the tree's tests compile, by the digest of its instructions."""
    variables = {"TRITON_CACHE_DIR": str(cache), "TRITON_DISABLE_LINE_INFO": "1"}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    # With -m, the tree's own vllm_overlay comes before the installed one.
    command = [sys.executable, "-m", "pytest", "-q", "-k", _COMPILE_TESTS, *tests]
    subprocess.run(command, cwd=tree, env=os.environ | variables, stdout=sys.stderr, check=True)
    return {_digest(cubin): cubin.stem for cubin in cache.rglob("*.cubin")}


def _digest(cubin: Path) -> str:
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", str(cubin)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*\w+\*/\s+(.*;)", listing)
    return hashlib.sha256("".join(lines).replace(cubin.stem, "").encode()).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/compare-kernels", description=__doc__)
    parser.add_argument("commit")
    folders = sorted(path.parent.name for path in ROOT.glob("vllm_overlay/*/ops"))
    parser.add_argument("--feature", choices=folders, action="append", help="default: all")
    parser.add_argument("--slow", action="store_true", help="also the slow tests' variants")
    options = parser.parse_args()
    tests = [f"tests/{feature}" for feature in options.feature or folders]
    tests += ["-m", "slow or not slow"] * options.slow
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = ["git", "archive", "--prefix=tree/", f"--output={name}/tree.tar", options.commit]
        subprocess.run(archive, cwd=ROOT, check=True)
        subprocess.run(["tar", "-xf", "tree.tar"], cwd=folder, check=True)
        old = machine_code(folder / "tree", tests, folder / "old")
        new = machine_code(ROOT, tests, folder / "new")
    print(f"{len(old.keys() & new.keys())} compiled kernels are equal.")
    for side, kernels, others in ((options.commit, old, new), ("this checkout", new, old)):
        for kernel, count in Counter(kernels[key] for key in kernels.keys() - others).items():
            print(f"Only in {side}: {count} of {kernel}")
    return int(not old or old.keys() != new.keys())


if __name__ == "__main__":
    sys.exit(main())
