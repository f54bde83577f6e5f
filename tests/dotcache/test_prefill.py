"""A prefill over cached context, with FlashAttention, against attention written out."""

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

from support import cpu_kernels
from support.configs import batch_of
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.format import PageFormat
from vllm_overlay.dotcache.pages import Page, PageCodec
from vllm_overlay.dotcache.prefill import Prefill

WIDTHS, LENGTHS = [1, 24, 30], [9, 24, 62]
# One within its chunk, one that began in the cache, and one that the chunk cuts off.
IMAGES = {0: [(2, 5)], 1: [(3, 14)], 2: [(0, 8), (25, 40), (50, 70)]}


@pytest.mark.parametrize(
    ("images", "soft_cap", "has_sinks"), [(IMAGES, 0.0, False), ({}, 1.0, False), ({}, 0.0, True)]
)
def test_images_soft_caps_and_sinks(device, monkeypatch, images, soft_cap, has_sinks):
    if device.type == "cpu":
        stand_in = cpu_kernels.flash_attn_varlen_func
        monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", stand_in, raising=False)
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.WINDOW_TOKENS", 20)  # Two passes.
    codec = PageCodec(PageFormat(64), Basis.plain(1, 64, 64, device))
    query = torch.randn(55, 2, 64, device=device).bfloat16()
    keys, values = torch.randn(2, 55 + 32, 1, 64, device=device).bfloat16()
    sinks = torch.tensor([2.0, 4.0], device=device).bfloat16() if has_sinks else None
    cache = torch.zeros(1, 1, 64, 72, dtype=torch.uint8, device=device)
    slots = torch.arange(32, device=device)
    encode(keys[55:], values[55:], cache, slots, slots.int(), codec.basis, codec.form)

    table = torch.zeros(3, 1, dtype=torch.int32, device=device)
    prefill = Prefill.of(batch_of(WIDTHS, LENGTHS, table, mm_req_doc_ranges=images), 1)
    out, version = torch.zeros_like(query), fa_utils.get_flash_attn_version(head_size=64)
    options = {"sinks": sinks, "softmax_scale": 0.2, "softcap": soft_cap, "fa_version": version}
    prefill.attend((query, keys, values), cache, codec.basis, codec.form, out, **options)

    cached = torch.stack(codec.decode_page(Page(cache[0], 32, 0)))
    for row, own, context in ((1, slice(1, 25), 0), (2, slice(25, 55), 32)):
        k, v = torch.cat([cached[:, :context], torch.stack([keys[own], values[own]])], 1)[:, :, 0]
        visible = torch.ones(len(k), len(k), dtype=torch.bool, device=device).tril()
        for low, high in images.get(row, ()):
            visible[low : high + 1, low : high + 1] = True
        scores = query[own].transpose(0, 1).float() @ k.T * 0.2
        scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
        weights = scores.exp() * visible[context:]
        total = weights.sum(-1, True) + (sinks.float().exp()[:, None, None] if has_sinks else 0)
        wanted = (weights / total @ v).transpose(0, 1)
        assert ((out[own] - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max() < 0.02
