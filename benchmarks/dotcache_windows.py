"""The tokens that DotCache fits when a model's sliding windows stay exact. Uses no GPU.

python benchmarks/dotcache_windows.py
"""

import os
import sys
from pathlib import Path
from typing import Any

from harness.results import RESULTS, load, write

DATA = RESULTS / "dotcache_windows.json"
MODELS = {
    "gpt_oss": "gpt-oss's layers: every other has a window of 128",
    "gemma3": "Gemma 3's layers: five in six have a window of 512",
    "gemma4": "Gemma 4's layers: the same, with head size 512 in the others",
}
LENGTHS = (32768, 131072)
CACHES = ("auto", "dotcache_k4v4")


def measure() -> dict[str, Any]:
    """For each model and length, the tokens in bf16 and in k4v4."""
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_TARGET_DEVICE="cpu")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import pytest
    import vllm

    from support.cache_sizes import tokens_held, tokens_that_fit
    from support.configs import select_as_on_cuda

    with pytest.MonkeyPatch.context() as patch:
        select_as_on_cuda(patch)
        models = {
            model: {
                name: {
                    length: [count(model, dtype, length) for dtype in CACHES] for length in LENGTHS
                }
                for name, count in (("held", tokens_held), ("logged", tokens_that_fit))
            }
            for model in MODELS
        }
    return {"vllm": vllm.__version__, "models": models}


def dotcache_windows() -> str:
    """For the docs."""
    from tables import table  # It imports vLLM, which `measure` must first send to the CPU.

    rows = []
    for model, counts in load(DATA)["models"].items():
        held, logged = (
            [f"{ours / dense:.2f}x" for dense, ours in counts[name].values()]
            for name in ("held", "logged")
        )
        rows.append([MODELS[model], *held, " and ".join(logged)])
    lengths = (f"{length:,} a request" for length in LENGTHS)
    return table(["Tokens that fit in `k4v4`, against bf16", *lengths, "As vLLM logs it"], rows)


BLOCKS = (dotcache_windows,)

if __name__ == "__main__":
    write(DATA, measure())
