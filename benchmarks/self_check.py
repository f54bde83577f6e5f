"""Sample output of `vllm-graft verify`. It needs a GPU.

python benchmarks/self_check.py
"""

import subprocess
import sys

from harness.results import RESULTS, load, write

DATA = RESULTS / "self_check.json"


def verify_example() -> str:
    *lines, verdict = load(DATA)["verify"]
    return "\n".join(["```console", "$ vllm-graft verify", *lines[:3], "...", verdict, "```"])


BLOCKS = (verify_example,)

if __name__ == "__main__":
    words = [sys.executable, "-P", "-m", "vllm_overlay.cli", "verify"]
    write(DATA, {"verify": subprocess.check_output(words, text=True).splitlines()})
