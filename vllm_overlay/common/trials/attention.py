"""Decode batches on a paged cache, and FlashAttention called on them as the engine calls it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.plan import Choose, Planner
from vllm_overlay.common.attention.ops.split_kv import ScheduleCounts
from vllm_overlay.common.trials.timing import copies_for_cold_cache, time_us

BLOCK_SIZE, MAX_LENGTH, FA3_SPLITS = 64, 32768, 32
GPT_OSS: dict[str, Any] = {"heads": 64, "kv_heads": 8, "head_size": 64, "sinks": True}
GEMMA3: dict[str, Any] = {"heads": 16, "kv_heads": 8, "head_size": 256}  # The 12B model.
WIDE: dict[str, Any] = {"heads": 16, "kv_heads": 2, "head_size": 256}  # As in Qwen3.5.


@dataclass(frozen=True)
class Shape:
    name: str
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    queries: int = 1
    window: int = 0
    sinks: bool = False
    # Each run of `group` rows has the same blocks for its first `shared` tokens.
    group: int = 1
    shared: int = 0
    soft_cap: float = 0.0

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.heads, self.kv_heads, self.head_size, self.queries, self.window)

    @property
    def scale(self) -> float:
        return self.head_size**-0.5

    def cache_bytes(self, bytes_per_element: float) -> int:
        """What a call must read."""
        tokens = sum(min(length, self.window or length) for length in self.lengths)
        tokens -= self.shared * (len(self.lengths) - -(-len(self.lengths) // self.group))
        return int(tokens * self.kv_heads * 2 * self.head_size * bytes_per_element)


def uniform(batch: int, length: int, suffix: str = "", **fields: Any) -> Shape:
    return Shape(f"{batch} x {length}{suffix}", (length,) * batch, **fields)


def grouped(
    batch: int, group: int, shared: int, own: int, suffix: str = "", **fields: Any
) -> Shape:
    name = f"{batch} in groups of {group}, {shared} + {own}{suffix}"
    return Shape(name, (shared + own,) * batch, group=group, shared=shared, **fields)


def skewed(longest: int, others: int, length: int) -> Shape:
    return Shape(f"{longest} and {others} x {length}", (longest,) + (length,) * others)


def varied(batch: int, mean: int, **fields: Any) -> Shape:
    """Lengths within half of their mean, as the serving benchmark's prompts have."""
    draw = random.Random(batch)
    lengths = tuple(draw.randint(mean // 2, mean * 3 // 2) for _ in range(batch))
    return Shape(f"{batch} x about {mean}", lengths, **fields)


def ragged(batch: int, seed: int = 0) -> Shape:
    draw = random.Random(seed)
    return Shape(
        f"{batch} ragged", tuple(32 + int(4096 * draw.random() ** 3) for _ in range(batch))
    )


class Batch:
    """One shape, with enough shuffled block tables that cycling through them keeps L2 cold."""

    def __init__(self, shape: Shape, bytes_per_element: float, device: torch.device) -> None:
        self.shape, self.device, rows = shape, device, len(shape.lengths)
        self.seq_lens = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
        self.query_start_loc = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self.query_start_loc *= shape.queries
        size = (rows * shape.queries, shape.heads, shape.head_size)
        self.query = torch.randn(size, dtype=torch.bfloat16, device=device)
        self.out = torch.full_like(self.query, torch.nan)
        self.sinks = torch.randn_like(self.query[0, :, 0]) + 4 if shape.sinks else None

        copies = copies_for_cold_cache(shape.cache_bytes(bytes_per_element), device)
        positions = torch.arange(0, MAX_LENGTH, BLOCK_SIZE, device=device)
        used = positions < self.seq_lens[:, None]
        if shape.window:
            used &= positions + BLOCK_SIZE + shape.window + shape.queries > self.seq_lens[:, None]
        firsts = torch.arange(rows, device=device) // shape.group * shape.group
        prefix = slice(shape.shared // BLOCK_SIZE)
        used[firsts != torch.arange(rows, device=device), prefix] = False
        used = used.expand(copies, -1, -1)
        self.blocks = int(used.sum())
        self.tables = torch.zeros(used.shape, dtype=torch.int32, device=device)
        self.tables[used] = torch.randperm(self.blocks, dtype=torch.int32, device=device)
        self.tables[:, :, prefix] = self.tables[:, firsts, prefix]

    def planner(self, geometry: Geometry, choose: Choose) -> Planner:
        """A server's planner, with prefix caching and --max-num-seqs 256."""
        max_num_seqs, counts = max(len(self.seq_lens), 256), ScheduleCounts.allocate(self.device)
        return Planner(geometry, choose, max_num_seqs, self.device, BLOCK_SIZE, counts)

    def dense_cache(self, dtype: torch.dtype) -> torch.Tensor:
        """[blocks, KV heads, block size, 2 * head size], in vLLM's default layout."""
        size = (self.blocks, BLOCK_SIZE, self.shape.kv_heads, 2 * self.shape.head_size)
        return torch.randn(size, dtype=torch.bfloat16, device=self.device).to(dtype).transpose(1, 2)

    def new_tokens(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Keys, values and slots that fill every block."""
        size = (2, self.blocks * BLOCK_SIZE, self.shape.kv_heads, self.shape.head_size)
        keys, values = torch.randn(size, dtype=torch.bfloat16, device=self.device)
        return keys, values, torch.arange(len(keys), device=self.device)

    def pages(self, cache: torch.Tensor, row: int) -> torch.Tensor:
        """A row's blocks by the first table, end to end: [KV heads, tokens, a token's content]."""
        blocks = self.tables[0, row, : -(-self.shape.lengths[row] // BLOCK_SIZE)].long()
        # As bytes: not every PyTorch can index FP8.
        return cache.view(torch.uint8)[blocks].transpose(0, 1).flatten(1, 2).view(cache.dtype)

    def time_us(self, attend: Callable[[torch.Tensor], object]) -> float:
        calls = [partial(attend, table) for table in self.tables]
        return round(time_us(calls * -(-8 // len(calls))), 2)

    def flash_attention(self, cache: torch.Tensor) -> Callable[[torch.Tensor], object]:
        """The version that vLLM chooses, as under FULL graphs, with any schedule made before."""
        from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        shape, query = self.shape, self.query.to(cache.dtype)
        options: dict[str, Any] = {"cu_seqlens_q": self.query_start_loc, "causal": True}
        options |= {"max_seqlen_q": shape.queries, "max_seqlen_k": max(shape.lengths)}
        options["window_size"] = (shape.window - 1, 0) if shape.window else (-1, -1)
        version = get_flash_attn_version(
            head_size=shape.head_size, has_sinks=shape.sinks, requires_softcap=shape.soft_cap > 0,
            fp8_kv_cache=cache.dtype.itemsize == 1,
        )  # fmt: skip
        if version == 4:
            options |= {"max_seqlen_k": MAX_LENGTH, "fa_version": 4, "s_aux": self.sinks}
        elif version == 3:
            options |= {"max_seqlen_k": MAX_LENGTH, "num_splits": FA3_SPLITS}
            metadata = get_scheduler_metadata(
                batch_size=len(shape.lengths),
                num_heads_q=shape.heads,
                num_heads_kv=shape.kv_heads,
                headdim=shape.head_size,
                cache_seqlens=self.seq_lens,
                qkv_dtype=cache.dtype,
                page_size=BLOCK_SIZE,
                has_softcap=shape.soft_cap > 0,
                **options,
            )
            one = torch.ones((), device=self.device).expand(len(shape.lengths), shape.kv_heads)
            options |= {"fa_version": 3, "scheduler_metadata": metadata, "s_aux": self.sinks}
            options |= {"q_descale": one, "k_descale": one, "v_descale": one}
        elif version is None or shape.sinks:
            raise NotImplementedError(f"no FlashAttention on this GPU takes {shape.name}")
        options["softcap"] = shape.soft_cap
        keys, values = cache.transpose(1, 2).split(shape.head_size, dim=-1)
        return lambda table: flash_attn_varlen_func(
            query, keys, values, out=self.out, seqused_k=self.seq_lens, block_table=table, **options
        )
