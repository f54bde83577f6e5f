"""FISH_KVCACHE on MLA beside vLLM's backends: decode kernel time, and other designs.

    python benchmarks/fish_mla.py [kernels] [designs]

Each needs a Hopper GPU and updates the data file. serving.py has the tokens a second.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness import results
from vllm_overlay.cli.node import DEVICE
from vllm_overlay.common.trials.attention import (
    BLOCK_SIZE,
    FA3_SPLITS,
    Shape,
    grouped,
    ragged,
    skewed,
    uniform,
)
from vllm_overlay.common.trials.trial import Gap
from vllm_overlay.fish_kvcache.mla.checks import LATENT, ROPE, SCALE, Attend, Decode

LAYERS = 27  # A step plans once for all of them.
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def _layer(shape: Shape, heads: int = 16, queries: int = 1) -> Shape:
    return replace(shape, heads=heads, kv_heads=1, head_size=LATENT + ROPE, queries=queries)


_ONE_GROUP = grouped(64, 64, 16384, 512)
ONE_GROUP = [_layer(_ONE_GROUP), _layer(_ONE_GROUP, queries=4), _layer(_ONE_GROUP, heads=128)]
SHAPES = [
    *ONE_GROUP,
    _layer(grouped(64, 8, 16384, 512)),
    *(_layer(grouped(16, 16, 1024, 256)), _layer(uniform(1, 1024)), _layer(uniform(8, 1024))),
    *(_layer(uniform(64, 640)), _layer(uniform(256, 300)), _layer(uniform(32, 4096))),
    *(_layer(uniform(1, 32768)), _layer(ragged(64)), _layer(skewed(30000, 63, 200))),
    *(_layer(uniform(32, 4096), queries=4), _layer(uniform(1, 16512), queries=128)),
    *(_layer(uniform(64, 640), heads=128), _layer(uniform(32, 4096), heads=128)),
]


def _describe(shape: Shape) -> dict[str, Any]:
    return {"shape": shape.name, "heads": shape.heads, "queries": shape.queries}


def checked(trial: Decode, kernels: dict[str, Attend]) -> dict[str, Attend]:
    """Ours must be right. FLASHMLA also rounds its softmax weights to FP8."""
    wanted = trial.expected()
    for name, attend in kernels.items():
        limit = 0.1 if name == "FLASHMLA" and trial.scales else 0.01
        if (error := Gap.between("", attend(trial.batch.tables[0]), wanted, limit).error) > limit:
            raise RuntimeError(f"{trial.batch.shape.name}: {name} is {error} from the reference")
    return kernels


def measure_kernels(shape: Shape, dtype: str) -> dict[str, Any]:
    trial = Decode(shape, DTYPES[dtype], DEVICE)
    kernels = checked(trial, {"ours": trial.attend, **trial.stock_backends()})
    times = {name: trial.batch.time_us(attend) for name, attend in kernels.items()}
    planning = trial.planning_us()
    ours = round(times.pop("ours") + planning / LAYERS, 2)
    row = _describe(shape) | {"dtype": dtype, "ours_us": ours, "planning_us": planning}
    print(row := row | {"stock_us": times}, flush=True)
    return row


def _flash_attention(**arguments: Any) -> Any:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(fa_version=3, return_softmax_lse=True, **arguments)


def _integers(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def two_flash_attention_calls(trial: Decode) -> Attend:
    """One on the group's prefix, one on the rest, and vLLM's merge. No query has to be gathered."""
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

    batch, shape, (q_latent, q_rope) = trial.batch, trial.batch.shape, trial.parts
    latents, ropes = trial.cache[:, :, None].split([LATENT, ROPE], dim=-1)
    call = partial(
        _flash_attention, q=q_rope, q_v=q_latent, k=ropes, v=latents, softmax_scale=SCALE,
        max_seqlen_k=max(shape.lengths),
        num_splits=FA3_SPLITS if len(q_rope) * shape.heads <= 4096 else 1,
    )  # fmt: skip
    prefix = partial(
        call, cu_seqlens_q=_integers(0, len(q_rope)), max_seqlen_q=len(q_rope),
        seqused_k=_integers(shape.shared),
    )  # fmt: skip
    rest = partial(
        call, cu_seqlens_q=batch.query_start_loc, max_seqlen_q=shape.queries, causal=True,
        seqused_k=batch.seq_lens - shape.shared,
    )  # fmt: skip

    def attend(table: torch.Tensor) -> torch.Tensor:
        out, own_table = torch.empty_like(q_latent), table[:, shape.shared // BLOCK_SIZE :]
        merge_attn_states(out, *prefix(block_table=table[:1]), *rest(block_table=own_table))
        return out

    return attend


def expanded_prefix(shape: Shape) -> tuple[Attend, int]:
    """Attention on a prefix that is kept as keys and values for each head, and its bytes."""
    tokens = len(shape.lengths) * shape.queries
    q, k, v = (
        torch.randn(length, shape.heads, size, dtype=torch.bfloat16, device=DEVICE)
        for length, size in ((tokens, 192), (shape.shared, 192), (shape.shared, 128))
    )
    call = partial(
        _flash_attention, q=q, k=k, v=v, cu_seqlens_q=_integers(0, tokens), max_seqlen_q=tokens,
        cu_seqlens_k=_integers(0, shape.shared), max_seqlen_k=shape.shared,
    )  # fmt: skip
    return lambda _: call()[0], k.nbytes + v.nbytes


def measure_designs(shape: Shape) -> dict[str, Any]:
    trial = Decode(shape, torch.bfloat16, DEVICE)
    kernels = checked(trial, {"two_calls": two_flash_attention_calls(trial)})
    kernels["expanded"], size = expanded_prefix(shape)
    row = _describe(shape) | {"expanded_mb": round(size / 1e6)}
    row |= {f"{name}_us": trial.batch.time_us(attend) for name, attend in kernels.items()}
    print(row, flush=True)
    return row


if __name__ == "__main__":
    parts: dict[str, Callable[[], Any]] = {
        "kernels": lambda: [measure_kernels(shape, dtype) for dtype in DTYPES for shape in SHAPES],
        "designs": lambda: [*map(measure_designs, ONE_GROUP)],
    }
    results.main("fish_mla", __doc__, parts)
