"""The time of a refresh on 128 layers, of twenty warm updates, and of one update in 1,000 calls.

    python benchmarks/scale_refresh.py [refresh] [updates] [calls] [chart]

The first three need a GPU of their own and update the data file; chart draws from it.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from harness import MODELS, results
from harness.decoding import generate, random_prompts
from harness.engine import Engine
from vllm_overlay.common.weights.contents import checksums
from vllm_overlay.scale_refresh import prepare_receive, refresh_host_scales

if TYPE_CHECKING:
    from vllm import LLM

LAYERS, UPDATES, CALLS = 128, 20, 1000
CALLS_MODEL = "qwen3_4b"
CALLS_ARGUMENTS: dict[str, Any] = {
    "kv_cache_dtype": "fp8",
    "load_format": "dummy",
    "kv_cache_memory_bytes": 2**28,
    "max_num_seqs": 8,
    "compilation_config": {"max_prefill_cudagraph_capture_tokens": 16},
}


def refresh_scale_by_scale(model: torch.nn.Module) -> None:
    """The baseline. Like ModelExpress, it waits for the GPU three times for each scale."""
    for layer in model.modules():
        if not hasattr(layer, "_k_scale_float"):
            continue
        for name in ("_q_scale", "_k_scale", "_v_scale"):
            scale = getattr(layer, name)
            if not scale.isfinite().all().item() or not (scale > 0).all().item():
                raise ValueError(f"bad {name}")
            value = scale.max().item()
            setattr(layer, f"{name}_float", value)
            if name != "_q_scale":
                getattr(layer, f"{name}_cpu").fill_(value)


def deep_model() -> torch.nn.Module:
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config

    config = EngineArgs(
        str(MODELS / "qwen3"),
        hf_overrides={"num_hidden_layers": LAYERS, "hidden_size": 128, "intermediate_size": 128},
        kv_cache_dtype="fp8",
        skip_tokenizer_init=True,
        enforce_eager=True,
    ).create_engine_config()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/s", 0, "gloo")
        distributed.initialize_model_parallel()
    return prepare_receive(config)


def measure_refresh() -> dict[str, Any]:
    """Wall time, the GPU's included. Every scale changes before every call."""
    model = deep_model()
    names = ("_q_scale", "_k_scale", "_v_scale")
    scales = [buffer for name, buffer in model.named_buffers() if name.endswith(names)]

    def time_ms(refresh: Callable[[torch.nn.Module], object]) -> float:
        torch._foreach_mul_(scales, 0.99)
        torch.cuda.synchronize()
        start = time.perf_counter()
        refresh(model)
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        if refresh_host_scales(model).changed:
            raise RuntimeError(f"{refresh.__name__} left a scale stale")
        return elapsed * 1e3

    turns = [(time_ms(refresh_scale_by_scale), time_ms(refresh_host_scales)) for _ in range(34)]
    baseline, ours = (round(statistics.median(times[3:]), 2) for times in zip(*turns, strict=True))
    data = {"layers": LAYERS, "scales": len(scales), "baseline_ms": baseline, "ours_ms": ours}
    print(data, flush=True)
    return data


def update_repeatedly(llm: "LLM") -> list[dict[str, float]]:
    [model] = llm.apply_model(lambda model: model)
    scales = [buffer for name, buffer in model.named_buffers() if name.endswith("._k_scale")]
    rows = []
    for step in range(UPDATES + 1):  # The first one changes nothing.
        if step:
            torch._foreach_mul_(scales, 0.9)
        start = time.perf_counter()
        llm.collective_rpc("refresh_host_scales")
        seconds = time.perf_counter() - start
        generate(llm, random_prompts([2] * 16), 4)
        free, total = torch.cuda.mem_get_info()
        rows.append({"seconds": round(seconds, 3), "used_mib": (total - free) // 2**20})
    return rows


def measure_updates() -> list[dict[str, float]]:
    """The memory is the whole card's, so it includes what the driver keeps for graphs."""
    arguments: dict[str, Any] = {
        "kv_cache_dtype": "fp8",
        "attention_backend": "TRITON_MLA",
        "compilation_config": {"max_prefill_cudagraph_capture_tokens": 64},
    }
    with Engine("mla", **arguments) as engine:
        rows: list[dict[str, float]] = engine.call(update_repeatedly)
    print(rows, flush=True)
    return rows


def update_in_many_calls(llm: "LLM") -> dict[str, float]:
    """Each call writes one tensor. The executor's own `collective_rpc` is what stock runs."""
    from vllm.compilation.counter import compilation_counter

    core = llm.llm_engine.engine_core.engine_core
    [model] = llm.apply_model(lambda model: model)
    scales = [buffer for name, buffer in model.named_buffers() if name.endswith("._k_scale")]
    tensors = [*scales, *(parameter.data for parameter in model.parameters())]

    def seconds(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def send(rpc: Callable[..., object]) -> None:
        for tensor in islice(cycle(tensors), CALLS):
            rpc(lambda _, tensor: tensor.view(-1)[:1].mul_(0.99), None, (tensor,))

    resume = core.resume_scheduler
    look = statistics.median(seconds(resume) for _ in range(5))
    checksum = statistics.median(seconds(lambda: checksums(model.parameters())) for _ in range(5))
    send(core.collective_rpc)
    first = seconds(resume)  # The scales leave 1, for which FlashAttention 4 had no tensor.
    captures = compilation_counter.num_gpu_runner_capture_triggers
    senders = [partial(send, owner.collective_rpc) for owner in (core.model_executor, core)]
    turns = [[seconds(sender) for sender in senders] for _ in range(5)]
    stock, ours = (statistics.median(times) for times in zip(*turns, strict=True))
    return {
        "calls": CALLS,
        "stock_us": round(stock / CALLS * 1e6, 1),
        "ours_us": round(ours / CALLS * 1e6, 1),
        "first_s": round(first, 2),
        "settle_s": round(seconds(resume), 3),
        "captures": compilation_counter.num_gpu_runner_capture_triggers - captures,
        "look_ms": round(look * 1e3, 1),
        "checksum_ms": round(checksum * 1e3, 1),
        "weights_gib": round(sum(p.nbytes for p in model.parameters()) / 2**30, 1),
    }


def measure_calls() -> dict[str, float]:
    with Engine(CALLS_MODEL, **CALLS_ARGUMENTS) as engine:
        data = engine.call(update_in_many_calls)
    print(data, flush=True)
    return data


def draw(card: str, sections: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    count = 2 if "updates" in sections else 1
    size = (4.5 * count, 3)
    figure, panels = pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)
    left, right = panels[0, 0], panels[0, -1]
    refresh = sections["refresh"]["data"]
    times = {"three syncs a scale": refresh["baseline_ms"], "one copy": refresh["ours_ms"]}
    left.bar_label(left.bar(list(times), list(times.values())), fmt="%.1f")
    left.set(title=f"Refresh of {refresh['layers']} layers", ylabel="ms")
    left.margins(y=0.15)
    if "updates" in sections:
        used = [row["used_mib"] for row in sections["updates"]["data"]]
        right.plot(used, "o-")
        right.set(title="GPU memory in use", xlabel="updates", ylabel="MiB")
        right.set(xticks=range(0, len(used), 5), ylim=(0, 1.2 * max(used)))
    figure.suptitle(card)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    sections = {"refresh": measure_refresh, "updates": measure_updates, "calls": measure_calls}
    results.main("scale_refresh", __doc__, sections, draw, drawn=["refresh"])
