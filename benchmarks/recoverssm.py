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
from harness.timing import copies_for_cold_cache, copy_rate_tb_s, time_us
from vllm_overlay.recoverssm.ops.commit import commit_states, commit_windows
from vllm_overlay.recoverssm.ops.plan import Plan, plan_commit
from vllm_overlay.recoverssm.ops.tensors import GatedNorm, Gates, LayerStack, Records, Rows, Tokens
from vllm_overlay.recoverssm.ops.verify import gdn_verify

KEY_HEADS, STATE = 16, (32, 128, 128)
CHANNELS, STATE_BYTES = 8192, 2 * 2**20
GROUP = 8  # Layers in one cache group of qwen3_5_deep; one launch commits them.
GIB = 2**30


class Layer:
    """One GDN layer's inputs, with a state for every draft as stock needs."""

    def __init__(self, batch: int, window: int) -> None:
        packed = torch.randn(batch * window, CHANNELS + 4096, dtype=torch.bfloat16)
        self.tokens = Tokens(packed[:, :CHANNELS], *torch.randn_like(packed[:, :64]).chunk(2, 1))
        gate = packed[:, CHANNELS:].unflatten(1, STATE[:2])
        self.norm = GatedNorm(gate, torch.ones(128, dtype=torch.bfloat16), 1e-6, False)
        self.gates = Gates(torch.randn(32) - 2, torch.randn(32, dtype=torch.bfloat16))
        self.states = torch.randn(1 + batch * window, *STATE)
        self.windows = torch.randn(len(self.states), 2 + window, CHANNELS, dtype=torch.bfloat16).mT
        self.records = Records.allocate(batch, window, KEY_HEADS, STATE, torch.bfloat16)
        self.out = torch.empty(gate.shape, dtype=torch.bfloat16)


class Workload:
    """A step of several layers in which every draft is accepted, the commit's worst case."""

    def __init__(self, batch: int, drafts: int) -> None:
        self.batch, window = batch, drafts + 1
        groups = -(-copies_for_cold_cache(batch * STATE_BYTES) // GROUP)
        self.layers = [Layer(batch, window) for _ in range(groups * GROUP)]
        self.slots = (torch.randperm(batch * window) + 1).int().view(batch, window)
        self.rows = Rows(torch.arange(batch + 1).int() * window, self.slots[:, 0].contiguous())
        self.accepted = torch.full((batch,), window, dtype=torch.int32)
        self.plan = Plan.allocate(batch, self.slots.device)
        self.groups = [
            (
                group[0],
                LayerStack([(layer.states, *vars(layer.records).values()) for layer in group]),
                LayerStack([(layer.windows,) for layer in group]),
            )
            for group in (self.layers[i : i + GROUP] for i in range(0, len(self.layers), GROUP))
        ]

    def stock(self) -> None:
        from vllm._custom_ops import fused_gdn_decode_post_conv_mtp

        for layer in self.layers:
            fused_gdn_decode_post_conv_mtp(
                *vars(layer.tokens).values(), layer.gates.a_log, layer.gates.dt_bias, self.slots,
                self.rows.query_start_loc, self.accepted, layer.states, layer.norm.gate,
                layer.norm.weight, layer.out,
            )  # fmt: skip

    def verify(self, **tuning: Any) -> None:
        for layer in self.layers:
            inputs = (layer.tokens, layer.gates, layer.states, self.rows, layer.records)
            gdn_verify(*inputs, layer.out, layer.norm, **tuning)

    def commit(self, **tuning: Any) -> None:
        for first, states, windows in self.groups:
            plan_commit(self.accepted, self.rows, None, self.plan)
            commit_windows(first.windows, 3, windows, self.plan, self.batch)
            commit_states(first.states, first.records, states, self.plan, self.batch, **tuning)

    def us_a_layer(self, *parts: Any) -> float:
        return round(time_us(parts) * len(parts) / len(self.layers), 2)


def measure_kernels() -> dict[str, Any]:
    rows = []
    for drafts in (1, 3, 7):
        for batch in (1, 8, 32, 128):
            with torch.device("cuda"):
                work = Workload(batch, drafts)
            row = {"drafts": drafts, "batch": batch, "stock_us": work.us_a_layer(work.stock)}
            row["verify_us"] = work.us_a_layer(work.verify)
            row["commit_us"] = work.us_a_layer(work.commit)
            row["ours_us"] = work.us_a_layer(work.verify, work.commit)
            # Two reads and one write of the states; records and activations are not counted.
            row["ours_tb_s"] = round(3 * batch * STATE_BYTES / row["ours_us"] / 1e6, 2)
            print(row, f"{row['stock_us'] / row['ours_us']:.2f}x", flush=True)
            rows.append(row)
            del work
            torch.cuda.empty_cache()
    return {"copy_tb_s": round(copy_rate_tb_s(), 2), "rows": rows}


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
