"""RecoverSSM beside upstream's ReplaySSM: kernel time, capacity and accuracy.

    python benchmarks/recoverssm.py [kernels] [engine] [accuracy] [chart]

All but chart need a GPU and update the data file; chart draws from it. benchmarks/serving.py has
the tokens a second.
"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from harness import float32, results
from harness.engine import UPSTREAMS_RING, Engine
from vllm_overlay.cli.node import DEVICE
from vllm_overlay.common.trials.timing import copy_rate_tb_s
from vllm_overlay.recoverssm.checks import Sizes, Speculation

if TYPE_CHECKING:
    from vllm import LLM

GIB = 2**30
ACCEPTED = {1: 1.85, 3: 3.0, 7: 4.2}  # Mean tokens a step, by the number of drafts.


def measure_kernels() -> dict[str, Any]:
    # The copy rate comes first: after the loop below it reads 14% too low.
    rows, copy_rate = [], round(copy_rate_tb_s(), 2)
    for drafts, accepted in ACCEPTED.items():
        for batch in (32, 128):
            work = Speculation(Sizes(batch, drafts, accepted=accepted), DEVICE)
            row: dict[str, Any] = {"drafts": drafts, "batch": batch, "stock_us": work.stock_us()}
            row["accepted"] = work.accepted.double().mean().item()
            row["verify_us"] = work.us_a_layer(work.verify)
            row["commit_us"] = work.us_a_layer(work.commit)
            row["ours_us"] = work.ours_us()
            print(row, f"{row['stock_us'] / row['ours_us']:.2f}x", flush=True)
            rows.append(row)
            del work
            torch.cuda.empty_cache()
    return {"copy_tb_s": copy_rate, "rows": rows}


def capacity(llm: "LLM") -> dict[str, float]:
    config = llm.llm_engine.vllm_config
    return {
        "cache_gib": config.cache_config.kv_cache_memory_bytes / GIB,
        "requests": round(config.cache_config.kv_cache_max_concurrency, 2),
    }


def measure_engine() -> dict[str, Any]:
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    start = partial(
        Engine, "qwen3_5_deep", speculative_config=speculation, max_num_seqs=128,
        max_num_batched_tokens=4096, enforce_eager=True, kv_cache_memory_bytes=2 * GIB,
    )  # fmt: skip
    with ExitStack() as stack:
        engines = {
            key: {
                name: stack.enter_context(start(**side, enable_prefix_caching=caching))
                for name, side in (("stock", UPSTREAMS_RING), ("ours", {"use_replayssm": True}))
            }
            for key, caching in (("no_prefix_cache", False), ("prefix_cache", True))
        }
        data = {
            key: {name: engine.call(capacity) for name, engine in pair.items()}
            for key, pair in engines.items()
        }
    print(data, flush=True)
    return data


def measure_accuracy() -> list[dict[str, Any]]:
    rows = []
    for model, label in float32.MODEL_NAMES.items():
        with tempfile.TemporaryDirectory() as folder:
            gaps = float32.speculation_gaps(model, Path(folder))
        rows.append({"model": label, "stock": vars(gaps.stock), "ours": vars(gaps.ours)})
        print(rows[-1], flush=True)
    return rows


def draw(card: str, sections: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3), layout="constrained")
    rows = sections["kernels"]["data"]["rows"]
    labels = [f"k = {row['drafts']}\nbatch {row['batch']}" for row in rows]
    axes.bar_label(axes.bar(labels, [r["stock_us"] / r["ours_us"] for r in rows]), fmt="%.2fx")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(title=f"Verify + commit with k drafts, {card}", ylabel="speed-up over stock")
    axes.margins(y=0.1)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parts: dict[str, Callable[[], Any]] = {"kernels": measure_kernels, "engine": measure_engine}
    parts |= {"accuracy": measure_accuracy}
    results.main("recoverssm", __doc__, parts, draw, drawn=["kernels"])
