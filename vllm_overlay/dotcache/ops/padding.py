"""Heads of another size than the format's are filled up with zeros, which change no score."""

import torch
import triton
import triton.language as tl

_HEADS = tl.constexpr(8)  # Of a program.


@triton.jit
def _pad(
    source_ptr: tl.tensor, strides: tl.tuple, target_ptr: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, D)[None, :]
    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]
    source_ptrs = source_ptr + token * strides[0] + head * strides[1] + channel
    vectors = tl.load(source_ptrs, mask=(head < HEADS) & (channel < SIZE), other=0.0)
    tl.store(target_ptr + (token * HEADS + head) * D + channel, vectors, mask=head < HEADS)


@triton.jit
def _pad_kernel(
    sources: tl.tuple, strides: tl.tuple, targets: tl.tuple,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    D: tl.constexpr,
) -> None:  # fmt: skip
    _pad(sources[0], strides[0], targets[0], HEADS, KEY_SIZE, D)
    _pad(sources[1], strides[1], targets[1], KV_HEADS, KEY_SIZE, D)
    _pad(sources[2], strides[2], targets[2], KV_HEADS, VALUE_SIZE, D)


def pad_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, size: int
) -> tuple[torch.Tensor, ...]:
    """Copies [tokens, heads, size], made by one launch."""
    sources, (tokens, heads, key_size) = (query, key, value), query.shape
    assert all(len(each) == tokens and each.stride(2) == 1 for each in sources)
    targets = tuple(each.new_empty(*each.shape[:2], size) for each in sources)
    _pad_kernel[tokens, triton.cdiv(heads, _HEADS.value)](
        sources, tuple(each.stride()[:2] for each in sources), targets, heads, key.shape[1],
        key_size, value.shape[2], size,
    )  # fmt: skip
    return targets
