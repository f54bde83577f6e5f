"""What vLLM's monitor has logged of kernels that were compiled after start-up."""

import re
from pathlib import Path

import vllm_overlay


def late_kernels(log):
    text = log.read_text(errors="replace")
    assert "Kernel JIT monitor activated" in text
    return set(re.findall(r"compilation during inference: (\w+)", text))


def our_kernels():
    sources = (path.read_text() for path in Path(vllm_overlay.__file__).parent.rglob("*.py"))
    return {name for text in sources for name in re.findall(r"^def (_\w+_kernel)\(", text, re.M)}
