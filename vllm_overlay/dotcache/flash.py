"""Attention on dense keys and values: FlashAttention, or our own kernel for a head too wide."""

from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backends import fa_utils

from vllm_overlay.common.attention.ops import dense
from vllm_overlay.common.attention.ops.geometry import Geometry

_MAX_HEAD_SIZE = 256  # Of FlashAttention 2 and 3.


class Varlen(NamedTuple):
    """Consecutive requests' tokens, end to end."""

    tokens: slice
    offsets: torch.Tensor  # [requests + 1], from 0
    max_len: int


class Options(NamedTuple):
    scale: float
    soft_cap: float
    version: int | None
    window: int = 0  # The tokens up to its own that a query sees; 0 for all.


def version_for(head_size: int, vllm_config: VllmConfig, window: int = 0) -> int | None:
    """FlashAttention's version. Gemma 4 asks for 4, unless another backend is named."""
    if head_size > _MAX_HEAD_SIZE and vllm_config.attention_config.flash_attn_version != 4:
        return None
    version = fa_utils.get_flash_attn_version(head_size=head_size)
    # Version 3 takes every window, and has nothing to compile at start-up.
    return 3 if window and version == 4 and fa_utils.is_fa_version_supported(3) else version


def takes_windows(head_size: int) -> bool:
    return head_size <= _MAX_HEAD_SIZE


def fits_graphs(head_size: int) -> bool:
    """Whether a graph can take any batch. Version 2 launches for the longest query in each."""
    return head_size > _MAX_HEAD_SIZE or fa_utils.get_flash_attn_version(head_size=head_size) != 2


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, queries: Varlen,
    keys: Varlen, options: Options, causal: bool,
) -> torch.Tensor:  # fmt: skip
    """Write `out`, and return the lse [heads, tokens]."""
    scale, soft_cap, version, window = options
    if q.shape[2] > _MAX_HEAD_SIZE and version != 4:
        offsets = queries.offsets, keys.offsets
        return dense.attend(q, k, v, out, *offsets, scale, causal=causal, soft_cap=soft_cap)
    # A chunk gains little from splits, whose buffers are large. Version 4 compiles for their count.
    _, lse = fa_utils.flash_attn_varlen_func(
        q=q, k=k, v=v, out=out, cu_seqlens_q=queries.offsets, max_seqlen_q=queries.max_len,
        cu_seqlens_k=keys.offsets, max_seqlen_k=keys.max_len, return_softmax_lse=True,
        num_splits=int(causal or version == 4 or window > 0), causal=causal, softmax_scale=scale,
        softcap=soft_cap, fa_version=version,
        window_size=[window - 1, 0 if causal else -1] if window else None,
    )  # fmt: skip
    return lse


def warm_up_shapes(max_num_seqs: int, max_num_tokens: int) -> list[tuple[int, int, int]]:
    """Counts of requests and tokens, and the longest query. Version 4 picks a kernel by these."""
    counts = {min(count, max_num_seqs) for count in (1, 2, 4, 16, max_num_seqs)}
    lengths = {min(2**power, max_num_tokens) for power in range(1, 12)}
    pairs = product(counts, lengths)
    return sorted({(n, total, length) for n, length in pairs for total in (length, max_num_tokens)})


@cache
def compile_variants(
    geometry: Geometry, max_num_seqs: int, max_num_tokens: int, soft_cap: float, dtype: torch.dtype,
    device: torch.device,
) -> None:  # fmt: skip
    """Compile version 4's kernels, of which vLLM warms up only the paged, causal ones.

    It chooses by the tensors' sizes and our bounds, so one token is work enough.
    """
    query, keys, out = (
        torch.zeros(max_num_tokens, heads, geometry.head_size, dtype=dtype, device=device)
        for heads in (geometry.heads, geometry.kv_heads, geometry.heads)
    )
    offsets = torch.arange(max_num_seqs + 1, dtype=torch.int32, device=device).clamp_max(1)
    options = Options(1.0, soft_cap, 4, geometry.sliding_window)
    for num_reqs, n, max_len in warm_up_shapes(max_num_seqs, max_num_tokens):
        batch = Varlen(slice(n), offsets[: num_reqs + 1], max_len)
        for causal in (True, False):
            attend(query[:n], keys[:n], keys[:n], out[:n], batch, batch, options, causal)
