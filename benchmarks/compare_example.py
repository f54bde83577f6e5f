"""`vllm-graft compare` on trained weights, as the sample output of its page.

    python benchmarks/compare_example.py [trained] [trained_fp8]

It needs a GPU, and downloads the model.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from harness import results
from tables import _measured
from vllm_overlay.cli import main as cli
from vllm_overlay.cli.compare import report
from vllm_overlay.cli.status import FAILED

_LINE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-memory-bytes 4G --max-num-seqs 64 "
    "--gpu-memory-utilization 0.1 --only quality --max-kl 0.02"
)


def run(cache_type: str) -> dict[str, Any]:
    """The command's `results.json`."""
    with tempfile.TemporaryDirectory() as out:
        words = [*_LINE.split(), f"--our-flags=--kv-cache-dtype={cache_type}", "--out", out]
        if (status := cli.main(["compare", *words])) == FAILED:
            raise SystemExit(status)
        return json.loads(Path(out, "results.json").read_text())


def compare_trained() -> str:
    data, where = _measured("compare", "trained")
    fp8 = _measured("compare", "trained_fp8")[0]["servers"]["ours"]
    return (
        f"```text\n{report.table(data)}\n```\n\n`{data['model']}`. {where} "
        f"With vLLM's FP8 cache in its place, the two KLs are {fp8['kl']:.4f} and "
        f"{fp8['recall_kl']:.4f}."
    )


BLOCKS = (compare_trained,)

if __name__ == "__main__":
    parts = {"trained": partial(run, "dotcache_k4v4"), "trained_fp8": partial(run, "fp8")}
    results.main("compare", __doc__, parts)
