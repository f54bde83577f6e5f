"""An FP8 cache's scales, as both decode kernels read them from their `pages`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Fp8Scales(NamedTuple):
    """Scales on the device. Each has one value, or one for each KV head."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor


def kernel_arguments(scales: Fp8Scales | None) -> dict[str, object]:
    query, key, value = scales or [None] * 3
    strides = sum((scale.numel() > 1) << bit for bit, scale in enumerate(scales or ()))
    return dict(q_scale_ptr=query, k_scale_ptr=key, v_scale_ptr=value, SCALE_STRIDES=strides)


@triton.jit
def of_scores(pages: tl.tuple, kv_head: tl.tensor) -> tl.tensor:
    """The softmax's scale, times those of the query and the keys."""
    scale = pages.scale
    if pages.q_scale_ptr is not None:
        scale *= tl.load(pages.q_scale_ptr + kv_head * (pages.SCALE_STRIDES & 1))
    if pages.k_scale_ptr is not None:
        scale *= tl.load(pages.k_scale_ptr + kv_head * (pages.SCALE_STRIDES >> 1 & 1))
    return scale


@triton.jit
def of_values(pages: tl.tuple, kv_head: tl.tensor) -> tl.tensor:
    return tl.load(pages.v_scale_ptr + kv_head * (pages.SCALE_STRIDES >> 2))
