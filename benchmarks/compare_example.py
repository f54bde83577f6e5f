"""`vllm-graft compare` on the full-size models, as the sample output of its page.

    python benchmarks/compare_example.py [--out DIR] [CASE ...]

It needs 40 GiB of a GPU. The cases on trained weights download their model.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any

from harness.engine import DEFAULT_ARGUMENTS, child_environment
from harness.results import RESULTS, save
from harness.server import as_flags
from harness.serving import with_tokenizer
from tables import _measured
from vllm_overlay.cli import main as cli
from vllm_overlay.cli.compare import report
from vllm_overlay.cli.status import FAILED

_DRAFTS = {"method": "mtp", "num_speculative_tokens": 3}
# The model, and the flags that a user would type. Without a feature among them, `plan` chooses.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "dotcache": ("qwen3_4b", {"kv_cache_dtype": "dotcache_k4v4"}),
    "planned": ("qwen3_5_4b", {"speculative_config": _DRAFTS}),
}
_ENGINE = DEFAULT_ARGUMENTS | {"skip_tokenizer_init": False, "kv_cache_memory_bytes": 12 * 2**30}
_ENGINE |= {"max_model_len": 8192, "max_num_seqs": 64}
_SHORT_RUN = {"num_prompts": 128, "output_len": 128, "positions": 128, "num_runs": 2}


# On trained weights, each with its cache type.
TRAINED = {"trained": "dotcache_k4v4", "trained_fp8": "fp8"}
_TRAINED = (
    "HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-memory-bytes 4G --max-num-seqs 64 "
    "--gpu-memory-utilization 0.1 --only quality --max-kl 0.02"
)


def run_trained(cache_type: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        words = [*_TRAINED.split(), f"--our-flags=--kv-cache-dtype={cache_type}", "--out", out]
        if (status := cli.main(["compare", *words])) == FAILED:
            raise SystemExit(status)
        return json.loads(Path(out, "results.json").read_text())


def run(case: str) -> dict[str, Any]:
    """The command's `results.json`."""
    if case in TRAINED:
        return run_trained(TRAINED[case])
    name, flags = CASES[case]
    os.environ.update(child_environment())  # The servers import the harness's weights.
    with tempfile.TemporaryDirectory() as folder:
        model = with_tokenizer(name, Path(folder))
        text, out = Path(folder, "text.txt"), Path(folder, "out")
        text.write_text(" ".join(f"t{n}" for n in random.Random(0).choices(range(4096), k=8192)))
        words = as_flags(_ENGINE | flags | _SHORT_RUN | {"text": str(text), "out": str(out)})
        if status := cli.main(["compare", str(model), *words]):
            raise SystemExit(status)
        return json.loads((out / "results.json").read_text().replace(f"{folder}/", ""))


def compare_example() -> str:
    """The sample output in the docs."""
    data, where = _measured("compare", "dotcache")
    return f"```text\n{report.table(data)}\n```\n\n`{data['model']}`. {where}"


def compare_trained() -> str:
    data, where = _measured("compare", "trained")
    fp8 = _measured("compare", "trained_fp8")[0]["servers"]["ours"]
    return (
        f"```text\n{report.table(data)}\n```\n\n`{data['model']}`. {where} "
        f"With vLLM's FP8 cache in its place, the two KLs are {fp8['kl']:.4f} and "
        f"{fp8['recall_kl']:.4f}."
    )


BLOCKS = (compare_example, compare_trained)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [*CASES, *TRAINED]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(cases)}")
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="DIR")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no case is named {', '.join(unknown)}. Choose from {', '.join(cases)}.")
    for case in args.cases or cases:
        save(args.out / "compare.json", case, run(case))


if __name__ == "__main__":
    main()
