"""With every feature off, vLLM loads none of our kernels."""

import re
import subprocess
import sys
from pathlib import Path

PATCHES = Path(__file__).parents[1] / "patches"
UPSTREAM = (
    "vllm.v1.engine.core",
    "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.models.qwen3_next",
)
LIST_OURS = """
import sys
for name, module in list(sys.modules.items()):
    if name.startswith("vllm_overlay"):
        print(module.__file__)
"""


def test_no_hook_imports_a_kernel():
    # Some hooks import inside a function, so each of their imports is run here too.
    text = "".join(patch.read_text() for patch in PATCHES.rglob("*.patch"))
    hooks = sorted(set(re.findall(r"^\+ *(from vllm_overlay\S* import \w+)", text, re.M)))
    script = "\n".join([f"import {', '.join(UPSTREAM)}", *hooks, LIST_OURS])
    output = subprocess.check_output([sys.executable, "-P", "-c", script], text=True)
    loaded = [Path(line) for line in output.splitlines() if line.endswith(".py")]
    assert hooks and len(loaded) > 1
    assert [path for path in loaded if "@triton.jit" in path.read_text()] == []
