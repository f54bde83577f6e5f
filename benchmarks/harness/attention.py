"""Decode batches on a paged cache, and FlashAttention 3 called on them as the engine calls it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from harness.timing import copies_for_cold_cache, time_us

BLOCK_SIZE, MAX_LENGTH, FA3_SPLITS = 64, 32768, 32


@dataclass(frozen=True)
class Shape:
    name: str
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    queries: int = 1

    def cache_bytes(self, bytes_per_element: float) -> int:
        return int(sum(self.lengths) * self.kv_heads * 2 * self.head_size * bytes_per_element)


def uniform(batch: int, length: int, suffix: str = "", **fields: int) -> Shape:
    return Shape(f"{batch} x {length}{suffix}", (length,) * batch, **fields)


def ragged(batch: int, seed: int = 0) -> Shape:
    draw = random.Random(seed)
    return Shape(
        f"{batch} ragged", tuple(32 + int(4096 * draw.random() ** 3) for _ in range(batch))
    )


class Batch:
    """One shape, with enough shuffled block tables that cycling through them keeps L2 cold."""

    def __init__(self, shape: Shape, bytes_per_element: float) -> None:
        self.shape, rows = shape, len(shape.lengths)
        self.seq_lens = torch.tensor(shape.lengths, dtype=torch.int32, device="cuda")
        self.query_start_loc = torch.arange(rows + 1, dtype=torch.int32, device="cuda")
        self.query_start_loc *= shape.queries
        size = (rows * shape.queries, shape.heads, shape.head_size)
        self.query = torch.randn(size, dtype=torch.bfloat16, device="cuda")
        self.out = torch.empty_like(self.query)

        copies = copies_for_cold_cache(shape.cache_bytes(bytes_per_element))
        positions = torch.arange(0, MAX_LENGTH, BLOCK_SIZE, device="cuda")
        used = (positions < self.seq_lens[:, None]).expand(copies, -1, -1)
        self.blocks = int(used.sum())
        self.tables = torch.zeros(used.shape, dtype=torch.int32, device="cuda")
        self.tables[used] = torch.randperm(self.blocks, dtype=torch.int32, device="cuda")

    def dense_cache(self, dtype: torch.dtype) -> torch.Tensor:
        """[blocks, KV heads, block size, 2 * head size], in vLLM's default layout."""
        size = (self.blocks, BLOCK_SIZE, self.shape.kv_heads, 2 * self.shape.head_size)
        return torch.randn(size, dtype=torch.bfloat16, device="cuda").to(dtype).transpose(1, 2)

    def time_us(self, attend: Callable[[torch.Tensor], object]) -> float:
        calls = [partial(attend, table) for table in self.tables]
        return round(time_us(calls * -(-8 // len(calls))), 2)

    def flash_attention(self, cache: torch.Tensor) -> Callable[[torch.Tensor], object]:
        """As under FULL graphs, with the scheduler's metadata made beforehand."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        shape, query = self.shape, self.query.to(cache.dtype)
        shared = {"max_seqlen_q": shape.queries, "max_seqlen_k": MAX_LENGTH, "causal": True}
        shared |= {"cu_seqlens_q": self.query_start_loc, "num_splits": FA3_SPLITS}  # type: ignore[dict-item]
        metadata = get_scheduler_metadata(
            batch_size=len(shape.lengths),
            num_heads_q=shape.heads,
            num_heads_kv=shape.kv_heads,
            headdim=shape.head_size,
            cache_seqlens=self.seq_lens,
            qkv_dtype=cache.dtype,
            page_size=BLOCK_SIZE,
            **shared,
        )
        keys, values = cache.transpose(1, 2).split(shape.head_size, dim=-1)
        one = torch.ones((), device="cuda").expand(len(shape.lengths), shape.kv_heads)
        return lambda table: flash_attn_varlen_func(
            query, keys, values, out=self.out, seqused_k=self.seq_lens, block_table=table,
            scheduler_metadata=metadata, fa_version=3, q_descale=one, k_descale=one, v_descale=one,
            **shared,
        )  # fmt: skip
