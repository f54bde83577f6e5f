"""RecoverSSM beside stock speculation: kernel time, engine step time and requests that fit.

    python benchmarks/recoverssm.py [kernels] [engine] [chart]

The first two need a GPU (the engine part, 75 GiB) and update the data file; chart draws from it.
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness import results
from harness.decoding import step_times_in_turns
from harness.engine import Engine
from vllm_overlay.cli.node import DEVICE
from vllm_overlay.common.trials.timing import copy_rate_tb_s
from vllm_overlay.recoverssm.checks import Sizes, Speculation

GIB = 2**30
ACCEPTED = {1: 1.85, 3: 3.0, 7: 4.2}  # Mean tokens a step, by the number of drafts.


def measure_kernels() -> dict[str, Any]:
    # The copy rate comes first: after the loop below it reads 14% too low.
    rows, copy_rate = [], round(copy_rate_tb_s(), 2)
    for drafts, accepted in ACCEPTED.items():
        for batch in (32, 128):
            work = Speculation(Sizes(batch, drafts, accepted=accepted), DEVICE)
            row = {"drafts": drafts, "batch": batch, "stock_us": work.stock_us()}
            row["accepted"] = work.accepted.double().mean().item()
            row["verify_us"] = work.us_a_layer(work.verify)
            row["commit_us"] = work.us_a_layer(work.commit)
            row["ours_us"] = work.ours_us()
            print(row, f"{row['stock_us'] / row['ours_us']:.2f}x", flush=True)
            rows.append(row)
            del work
            torch.cuda.empty_cache()
    return {"copy_tb_s": copy_rate, "rows": rows}


def capacity(llm: Any) -> dict[str, float]:
    config = llm.llm_engine.vllm_config
    layers = config.compilation_config.static_forward_context.values()
    records = [layer.records for layer in layers if hasattr(layer, "records")]
    return {
        "cache_gib": config.cache_config.kv_cache_memory_bytes / GIB,
        "requests": round(config.cache_config.kv_cache_max_concurrency, 2),
        "records_mib_a_request": sum(t[0].nbytes for r in records for t in vars(r).values())
        / 2**20,
    }


def measure_engine() -> dict[str, Any]:
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    speculation |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    start = partial(Engine, "qwen3_5_deep", speculative_config=speculation, max_num_seqs=128)
    with ExitStack() as stack:
        # Each gets the cache that 128 requests need; capacity is compared per GiB.
        timed = {
            name: stack.enter_context(
                start(
                    use_replayssm=on, enable_prefix_caching=False, kv_cache_memory_bytes=gib * GIB
                )
            )
            for name, on, gib in (("stock", False, 32), ("ours", True, 11))
        }
        small: dict[str, Any] = {
            "enforce_eager": True,
            "kv_cache_memory_bytes": GIB,
            "max_num_batched_tokens": 2048,
        }
        small["max_num_seqs"] = 1
        cached = {
            name: stack.enter_context(start(use_replayssm=on, **small))
            for name, on in (("stock", False), ("ours", True))
        }
        data: dict[str, Any] = {
            key: {name: engine.call(capacity) for name, engine in engines.items()}
            for key, engines in (("no_prefix_cache", timed), ("prefix_cache", cached))
        }
        for engine in cached.values():
            engine.close()
        engines = {f"{name}_ms": engine for name, engine in timed.items()}
        data["steps"] = [
            {"batch": batch, **step_times_in_turns(engines, batch, 256, turns)}
            for batch, turns in ((1, 9), (32, 3), (128, 3))
        ]
    print(data, flush=True)
    return data


def draw(card: str, sections: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    rows = sections["kernels"]["data"]["rows"]
    for drafts in sorted({row["drafts"] for row in rows}):
        line = [row for row in rows if row["drafts"] == drafts]
        speed_ups = [row["stock_us"] / row["ours_us"] for row in line]
        left.plot([str(row["batch"]) for row in line], speed_ups, "o-", label=f"k = {drafts}")
    left.axhline(1, color="grey", linewidth=0.8)
    left.set(
        title="Verify + commit, k drafts", xlabel="batch", ylabel="speed-up over stock", ylim=0
    )
    left.legend()
    steps = sections["engine"]["data"]["steps"]
    for shift, key, label in ((-0.2, "stock_ms", "stock"), (0.2, "ours_ms", "RecoverSSM")):
        places = [i + shift for i in range(len(steps))]
        right.bar_label(
            right.bar(places, [step[key] for step in steps], 0.4, label=label), fmt="%.1f"
        )
    right.set_xticks(range(len(steps)), [step["batch"] for step in steps])
    right.set(title="Engine step, qwen3_5_deep, 3 drafts", xlabel="batch", ylabel="ms")
    right.margins(y=0.1)
    right.legend()
    figure.suptitle(card)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    results.main(
        "recoverssm", __doc__, {"kernels": measure_kernels, "engine": measure_engine}, draw
    )
