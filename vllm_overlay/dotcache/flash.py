"""Attention on dense keys and values: FlashAttention, or our own kernel for a head too wide."""

from functools import cache
from itertools import product

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backends import fa_utils

from vllm_overlay.common.split_kv.schedule import Geometry
from vllm_overlay.dotcache.ops import dense

_WIDEST_HEAD = 256  # Of FlashAttention 2 and 3.


def version_for(head_size: int, vllm_config: VllmConfig) -> int | None:
    """Gemma 4 asks for version 4, unless another backend is named for its exact layers."""
    if head_size > _WIDEST_HEAD and vllm_config.attention_config.flash_attn_version != 4:
        return None
    return fa_utils.get_flash_attn_version(head_size=head_size)


def fits_graphs(head_size: int) -> bool:
    """FlashAttention 2 would launch programs for the longest row in every row."""
    return head_size > _WIDEST_HEAD or fa_utils.get_flash_attn_version(head_size=head_size) != 2


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    offsets: tuple[torch.Tensor, torch.Tensor],  # Of queries and of keys.
    longest: tuple[int, int],
    **options: float | None,
) -> torch.Tensor:
    """Returns the logarithms of the softmax sums, [heads, tokens]."""
    version, causal = options.get("fa_version"), bool(options["causal"])
    if q.shape[2] > _WIDEST_HEAD and version != 4:
        scale, cap = options.get("softmax_scale") or q.shape[2] ** -0.5, options.get("softcap")
        return dense.attend(q, k, v, out, *offsets, scale, causal=causal, soft_cap=cap or 0.0)
    # A chunk gains little from splits, whose buffers are large. Version 4 compiles for their count.
    _, log_sums = fa_utils.flash_attn_varlen_func(
        q=q, k=k, v=v, out=out, cu_seqlens_q=offsets[0], max_seqlen_q=longest[0],
        cu_seqlens_k=offsets[1], max_seqlen_k=longest[1], return_softmax_lse=True,
        num_splits=int(causal or version == 4), **options,
    )  # fmt: skip
    return log_sums


def trial_shapes(most_rows: int, most_tokens: int) -> list[tuple[int, int, int]]:
    """Rows, tokens and the longest row. Version 4 picks among its kernels by these."""
    rows = {min(count, most_rows) for count in (1, 2, 4, 16, most_rows)}
    widths = {min(2**power, most_tokens) for power in range(1, 12)}
    shapes = {(n, total, w) for n, w in product(rows, widths) for total in (w, most_tokens)}
    return sorted(shapes)


@cache
def compile_variants(
    geometry: Geometry, most_rows: int, most_tokens: int, soft_cap: float, dtype: torch.dtype,
    device: torch.device,
) -> None:  # fmt: skip
    """Version 4 compiles at first use, and vLLM warms up only its paged, causal kernels.

    It chooses by the tensors' sizes and our bounds, so one token is work enough.
    """
    sizes = geometry.heads, geometry.kv_heads, geometry.heads
    query, keys, out = (
        torch.zeros(most_tokens, heads, geometry.head_size, dtype=dtype, device=device)
        for heads in sizes
    )
    offsets = torch.arange(most_rows + 1, dtype=torch.int32, device=device).clamp_max(1)
    for (rows, n, width), causal in product(trial_shapes(most_rows, most_tokens), (True, False)):
        attend(
            query[:n], keys[:n], keys[:n], out[:n], (offsets[: rows + 1],) * 2, (width, width),
            causal=causal, softcap=soft_cap, fa_version=4,
        )  # fmt: skip
