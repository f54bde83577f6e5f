"""The tokens that DotCache fits on models with sliding windows or chunks. Uses no GPU.

python benchmarks/dotcache_windows.py
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import model_folder
from harness.results import RESULTS, load, write

DATA = RESULTS / "dotcache_windows.json"


def _layers(count: int, period: int, window: int, *heads: int) -> dict[str, Any]:
    """One layer in each period has no window. The heads are queries', keys', and their size."""
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * count
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = {"num_hidden_layers": count, "layer_types": kinds[:count], "sliding_window": window}
    return sizes | dict(zip(names, heads, strict=True)) | {"hidden_size": heads[0] * heads[2]}


_GLOBAL_HEADS = {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
# A model of the harness, what gives it the real one's attention layers, and any chunk's size.
MODELS: dict[str, tuple[str, dict[str, Any], int | None]] = {
    "Gemma 3 27B": ("gemma3", _layers(62, 6, 1024, 32, 16, 128), None),
    "Gemma 4 31B": ("gemma4", _layers(60, 6, 1024, 32, 16, 256) | _GLOBAL_HEADS, None),
    "gpt-oss 120B": ("gpt_oss", _layers(36, 2, 128, 64, 8, 64), None),
    "OLMo 3 7B": ("gemma3", _layers(32, 4, 4096, 32, 32, 128), None),
    "Llama 4 Scout, with chunks in FP8": ("gemma3", _layers(48, 4, 8192, 40, 8, 128), 8192),
}
LENGTHS, LONGEST, CACHE_BYTES = (4096, 32768), 65536, 2**37
CACHES = ("auto", "fp8", "dotcache_k4v4")


def measure() -> dict[str, Any]:
    """For each model and length, the tokens in each cache. DotCache's tails take their share."""
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_TARGET_DEVICE="cpu")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import pytest
    import vllm

    from support.cache_sizes import tokens_held
    from support.configs import select_as_on_cuda
    from vllm_overlay.dotcache.tails import SHARE_OF_CACHE

    sizes = (CACHE_BYTES, CACHE_BYTES, int(CACHE_BYTES / (1 + SHARE_OF_CACHE)))
    models = {}
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as parent:
        select_as_on_cuda(patch)
        for name, (model, changes, chunk) in MODELS.items():
            folder = model_folder(parent, model, **changes)
            models[name] = {
                length: [
                    tokens_held(folder, dtype, length, LONGEST, chunk=chunk, size=size)
                    for dtype, size in zip(CACHES, sizes, strict=True)
                ]
                for length in LENGTHS
            }
    return {"vllm": vllm.__version__, "models": models}


def dotcache_windows() -> str:
    """For the docs."""
    from tables import table, times  # It imports vLLM, which `measure` must first send to the CPU.

    rows = []
    for model, counts in load(DATA)["models"].items():
        gains = ([ours / other for other in others] for *others, ours in counts.values())
        rows.append([model, *map(times, zip(*gains, strict=True))])
    return table(["Tokens that fit in `k4v4`", "Over bf16", "Over FP8"], rows)


BLOCKS = (dotcache_windows,)

if __name__ == "__main__":
    write(DATA, measure())
