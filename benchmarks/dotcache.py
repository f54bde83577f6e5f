"""DotCache beside dense, FP8 and upstream's 4-bit caches: kernel time, and the engine.

    python benchmarks/dotcache.py [kernels] [engine] [chart]

The first two need a Hopper GPU (the engine part, 64 GiB) and update the data file.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from harness import MODELS, results
from harness.decoding import first_token_ms, step_time_ms
from harness.engine import Engine
from vllm_overlay.cli.node import DEVICE
from vllm_overlay.common.trials.attention import (
    BLOCK_SIZE,
    GEMMA3,
    GPT_OSS,
    MAX_LENGTH,
    WIDE,
    Batch,
    Shape,
    grouped,
    ragged,
    skewed,
    uniform,
)
from vllm_overlay.common.trials.timing import copy_rate_tb_s
from vllm_overlay.dotcache.checks import FLASH_HEAD_SIZE, GEMMA4, Decode
from vllm_overlay.dotcache.ops.format import FORMATS

if TYPE_CHECKING:
    from vllm import LLM

# Of up to 16 query rows a KV head; many_rows.py has the others.
# The first two are also measured on upstream's 4-bit caches.
SHAPES = [
    uniform(32, 8192),
    uniform(8, 16384),
    uniform(1, 32768),
    uniform(64, 512),
    uniform(1, 1024),
    ragged(64),
    grouped(64, 64, 4096, 256),
    grouped(128, 8, 2048, 512),
    uniform(32, 8192, queries=4),
    uniform(32, 16000, **WIDE),
    uniform(16, 8192, **GEMMA4),
]
# The settings were chosen without these.
OTHER_SHAPES = [
    uniform(200, 1500, heads=28, kv_heads=4),
    skewed(30000, 63, 200),
    grouped(16, 16, 16384, 256),
    uniform(24, 6000, **GPT_OSS),
    uniform(12, 4000, **GEMMA3),
    uniform(6, 24000, heads=16, kv_heads=4, head_size=256, queries=2),
]
LAYERS, BATCH, LENGTH = 16, 32, 8192
# Bytes a token and KV head, which size each engine's cache.
CACHES = {"auto": 512, "fp8": 256, "int4_per_token_head": 136}
CACHES |= {"dotcache_k4v4": 136, "dotcache_k8v4": 200}
UPSTREAM_4_BIT = {"int4_per_token_head": "TRITON_ATTN", "turboquant_4bit_nc": "TURBOQUANT"}
Call = Callable[[torch.Tensor], object]


def upstream_int4(batch: Batch, name: str = "int4_per_token_head") -> Call:
    """A 4-bit cache type with its backend's layer code and metadata, as the engine runs them."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

    backend = AttentionBackendEnum[UPSTREAM_4_BIT[name]].get_class()
    shape, rows = batch.shape, len(batch.shape.lengths)
    config = EngineArgs(
        str(MODELS / "qwen3"), skip_tokenizer_init=True, kv_cache_dtype=name
    ).create_engine_config()
    heads = {"num_kv_heads": shape.kv_heads, "head_size": shape.head_size}
    with set_current_vllm_config(config):
        spec = AttentionSpec(
            block_size=BLOCK_SIZE, dtype=torch.uint8, kv_quant_mode=get_kv_quant_mode(name), **heads
        )
        spec = backend.customize_spec(spec)
        builder = backend.get_builder_cls()(spec, [], config, batch.query.device)
        options = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": name}
        impl = backend.get_impl_cls()(
            num_heads=shape.heads, scale=shape.head_size**-0.5, **heads, **options
        )
    size = (batch.blocks, BLOCK_SIZE, spec.num_heads, spec.state_content_size_bytes)
    cache = torch.zeros(size, dtype=torch.uint8, device=batch.device).transpose(1, 2)
    keys, values, slots = batch.new_tokens()
    layer = torch.nn.Module()
    for scale in ("_q_scale", "_k_scale", "_v_scale"):
        setattr(layer, scale, torch.ones((), device=batch.device))
        setattr(layer, f"{scale}_float", 1.0)
    impl.do_kv_cache_update(layer, keys, values, cache, slots)
    common = CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc, query_start_loc_cpu=batch.query_start_loc.cpu(),
        seq_lens=batch.seq_lens, num_reqs=rows, num_actual_tokens=rows, max_query_len=1,
        max_seq_len=MAX_LENGTH, block_table_tensor=batch.tables[0], slot_mapping=slots[:rows],
    )  # fmt: skip
    metadata, new = builder.build(0, common), keys[:rows].clone()

    def call(table: torch.Tensor) -> None:
        metadata.block_table = table
        impl.forward(layer, batch.query, new, new, cache, metadata, batch.out)

    return call


def kernel_times(shape: Shape, upstream: bool) -> dict[str, float]:
    times = {}
    if shape.head_size <= FLASH_HEAD_SIZE:
        for name, dtype in (("bf16", torch.bfloat16), ("FP8", torch.float8_e4m3fn)):
            batch = Batch(shape, dtype.itemsize, DEVICE)
            times[name] = batch.time_us(batch.flash_attention(batch.dense_cache(dtype)))
    if upstream:
        batch = Batch(shape, 0.5, DEVICE)
        times |= {name: batch.time_us(upstream_int4(batch, name)) for name in UPSTREAM_4_BIT}
    return times | {n: Decode(shape, f.key_bits, DEVICE).ours_us() for n, f in FORMATS.items()}


def measure_kernels() -> dict[str, Any]:
    rows = []
    for place, shape in enumerate(SHAPES + OTHER_SHAPES):
        row = {"shape": shape.name, "tuned": shape in SHAPES, "fp8_bytes": shape.cache_bytes(1)}
        row["layer"] = [shape.heads, shape.kv_heads, shape.head_size, shape.queries]
        rows.append(row | {"us": kernel_times(shape, upstream=place < 2)})
        print(rows[-1], flush=True)
    return {"copy_tb_s": round(copy_rate_tb_s(), 2), "rows": rows}


def tokens_a_gib(llm: "LLM") -> int:
    cache = llm.llm_engine.vllm_config.cache_config
    return round(cache.kv_cache_size_tokens * 2**30 / cache.kv_cache_memory_bytes)


def measure_engine() -> dict[str, Any]:
    options: dict[str, Any] = {"max_model_len": LENGTH + 256, "max_num_batched_tokens": LENGTH}
    options |= {
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
    }
    data: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as model, ExitStack() as stack:
        config = json.loads((MODELS / "qwen3/config.json").read_text()) | {
            "num_hidden_layers": LAYERS
        }
        Path(model, "config.json").write_text(json.dumps(config))
        engines = {}
        for name, size in CACHES.items():
            room = BATCH * (LENGTH + 192) * LAYERS * config["num_key_value_heads"] * size
            engine = Engine(model, kv_cache_dtype=name, kv_cache_memory_bytes=room, **options)
            engines[name] = stack.enter_context(engine)
        for name, engine in engines.items():
            data[name] = {"tokens_a_gib": engine.call(tokens_a_gib)}
        for name, engine in engines.items():
            data[name]["first_token_ms"] = round(engine.call(first_token_ms, LENGTH), 1)
            data[name]["step_ms"] = round(engine.call(step_time_ms, BATCH, LENGTH), 2)
            print(name, data[name], flush=True)
            engine.close()
    return data


def draw(card: str, sections: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    rows = sections["kernels"]["data"]["rows"][:2]
    panels = {f"Decode kernel, {row['shape']} (µs)": row["us"] for row in rows}
    figure, all_axes = pyplot.subplots(len(panels), figsize=(7, 4), layout="constrained")
    for axes, (title, times) in zip(all_axes, panels.items(), strict=True):
        colours = ["C1" if name in FORMATS else "C0" for name in times]
        axes.bar_label(
            axes.barh(list(times), list(times.values()), color=colours), fmt="%.1f", padding=2
        )
        axes.set(title=title, xlim=(0, 1.12 * max(times.values())))
        axes.invert_yaxis()
    figure.suptitle(card)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parts = {"kernels": measure_kernels, "engine": measure_engine}
    results.main("dotcache", __doc__, parts, draw, drawn=["kernels"])
