"""Heads of 96 and 192 channels on their way to the format's sizes."""

import pytest
import torch
import torch.nn.functional as F

from support.paged import nan_when_empty
from vllm_overlay.dotcache.ops.padding import pad_heads


@pytest.mark.parametrize(("key_size", "value_size", "size"), [(96, 96, 128), (192, 128, 256)])
def test_slices_of_one_projection_are_filled_up_with_zeros(device, key_size, value_size, size):
    widths = 12 * key_size, 3 * key_size, 3 * value_size
    parts = torch.randn(5, sum(widths), device=device).bfloat16().split(widths, 1)
    qkv = [part.unflatten(1, (heads, -1)) for part, heads in zip(parts, (12, 3, 3), strict=True)]
    with nan_when_empty():
        padded = pad_heads(*qkv, size)
    for ours, given in zip(padded, qkv, strict=True):
        assert ours.equal(F.pad(given, (0, size - given.shape[2])))
