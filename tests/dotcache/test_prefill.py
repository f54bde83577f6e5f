"""A prefill over cached context, with FlashAttention, against attention written out."""

import random
from operator import add

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

from support import cpu_kernels
from support.coded_cache import Case, error
from support.configs import batch_of
from support.paged import Ragged, nan_when_empty, seeds
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.prefill_view import PrefillView
from vllm_overlay.common.attention.ops.reference import attend
from vllm_overlay.dotcache import flash
from vllm_overlay.dotcache.ops import reference
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.extend import make_schedule
from vllm_overlay.dotcache.ops.format import PageFormat
from vllm_overlay.dotcache.ops.positions import find_positions
from vllm_overlay.dotcache.pages import Page, PageCodec
from vllm_overlay.dotcache.prefill import Prefill

WIDTHS, LENGTHS = [1, 24, 30], [9, 24, 62]
# One within its chunk, one that began in the cache, and one that the chunk cuts off.
IMAGES = {0: [(2, 5)], 1: [(3, 14)], 2: [(0, 8), (25, 40), (50, 70)]}


@pytest.fixture(autouse=True)
def flash_attention(device, monkeypatch):
    if device.type == "cpu":
        stand_in = cpu_kernels.flash_attn_varlen_func
        monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", stand_in, raising=False)


@pytest.mark.parametrize(
    ("max_extend_len", "window"), [(0, 0), (512, 0), (0, 18), (0, 27), (512, 18), (24, 40)]
)
@pytest.mark.parametrize(
    ("images", "soft_cap", "has_sinks"), [(IMAGES, 0.0, False), ({}, 1.0, True)]
)
def test_images_soft_caps_sinks_and_windows(
    device, monkeypatch, images, soft_cap, has_sinks, max_extend_len, window
):
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.MAX_EXTEND_LEN", max_extend_len)
    # Two passes; or a part of the window dequantized, and the rest read as codes.
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.DEQUANT_CHUNK_TOKENS", 20)
    codec = PageCodec(PageFormat(64), Basis.plain(1, 64, 64, device))
    query = torch.randn(55, 2, 64, device=device).bfloat16()
    keys, values = torch.randn(2, 55 + 32, 1, 64, device=device).bfloat16()
    sinks = torch.tensor([2.0, 4.0], device=device).bfloat16() if has_sinks else None
    cache = torch.zeros(1, 1, 64, 72, dtype=torch.uint8, device=device)
    slots = torch.arange(32, device=device)
    coded = CodedCache(cache, codec.basis, codec.form)
    encode(keys[55:], values[55:], coded, slots, slots.int())

    table = torch.zeros(3, 1, dtype=torch.int32, device=device)
    schedule = make_schedule(Geometry(2, 1, 64, 1, window), 3, 55, device, 0)
    prefill = Prefill.of(batch_of(WIDTHS, LENGTHS, table, mm_req_doc_ranges=images), 1, schedule)
    out, version = torch.zeros_like(query), fa_utils.get_flash_attn_version(head_size=64)
    options = flash.Options(0.2, soft_cap, version, window)
    positions = torch.tensor([8, *range(24), *range(32, 62)], dtype=torch.int32, device=device)
    prefill.attend((query, keys, values), coded, out, options, sinks, positions)

    cached = torch.stack(codec.decode_page(Page(cache[0], 32, 0)))
    for row, own, context in ((1, slice(1, 25), 0), (2, slice(25, 55), 32)):
        k, v = torch.cat([cached[:, :context], torch.stack([keys[own], values[own]])], 1)[:, :, 0]
        visible = torch.ones(len(k), len(k), dtype=torch.bool, device=device).tril()
        for low, high in images.get(row, ()):
            visible[low : high + 1, low : high + 1] = True
        visible = visible.triu(1 - window) if window else visible
        scores = query[own].transpose(0, 1).float() @ k.T * 0.2
        scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
        weights = scores.exp() * visible[context:]
        total = weights.sum(-1, True) + (sinks.float().exp()[:, None, None] if has_sinks else 0)
        wanted = (weights / total @ v).transpose(0, 1)
        assert ((out[own] - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max() < 0.02


@pytest.mark.parametrize(("size", "max_extend_len", "soft_cap"), [(64, 512, 1.0), (128, 16, 0.0)])
def test_a_graphs_prefill_ignores_all_that_is_undefined(
    device, monkeypatch, size, max_extend_len, soft_cap
):
    """Rows with parts of one history, in a padded batch, beside the same rows outside a graph."""
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.MAX_EXTEND_LEN", max_extend_len)
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.GRAPH_DEQUANT_TOKENS", 500)
    geometry, version = Geometry(2, 1, size, 1), fa_utils.get_flash_attn_version(head_size=size)
    options = flash.Options(0.1, soft_cap, version)
    for seed in seeds(20, device):
        draw = random.Random(seed)
        widths = [1, draw.randint(17, 40), *(draw.randint(1, 24) for _ in range(3))]
        lengths = [draw.choice([0, 64, 256, 320]) + width for width in widths]
        rows, real = Ragged(lengths, widths, 64, device), sum(widths)
        case, tokens = Case(geometry, 4, rows), real + draw.randint(1, 60)
        case.encode()
        for row in range(len(widths)):
            longest = lengths.index(max(lengths))
            rows.share(row, longest, (lengths[row] - widths[row]) // 64)
        qkv = torch.randn(tokens, 4, size, device=device).bfloat16()
        qkv[real:] = torch.nan
        layer = qkv.split([2, 1, 1], 1), case.coded
        wanted, out = torch.full((2, tokens, 2, size), torch.nan, device=device).bfloat16()
        with monkeypatch.context() as patch:  # So that no context is read on the codes.
            patch.setattr("vllm_overlay.dotcache.prefill.MAX_EXTEND_LEN", 0)
            unused = make_schedule(geometry, 8, tokens, device, 0)
            eager = Prefill.of(batch_of(widths, lengths, rows.table), 1, unused)
        eager.attend(*layer, wanted, options)
        padded = batch_of([*widths, 0], [*lengths, 0], rows.table[[*range(len(widths)), 0]])
        with nan_when_empty():
            view, schedule = (
                PrefillView(8, 1, device),
                make_schedule(geometry, 8, tokens, device, 64),
            )
            prefill = Prefill.for_graph(padded.replace(num_actual_tokens=tokens), view, schedule)
            prefill.attend(*layer, out, options)
        for row in (row for row, width in enumerate(widths) if width > 1):
            assert error(out[rows.tokens(row)], wanted[rows.tokens(row)].double()) < 0.02


@pytest.mark.parametrize(
    ("size", "window", "block_size", "max_extend_len", "in_graph"),
    [(64, 100, 16, 16, True), (128, 150, 48, 512, True), (256, 70, 64, 16, False)],
)
def test_prefills_in_a_window_read_no_freed_block(
    device, monkeypatch, size, window, block_size, max_extend_len, in_graph
):
    monkeypatch.setattr("vllm_overlay.dotcache.prefill.MAX_EXTEND_LEN", max_extend_len)
    for limit in ("GRAPH_DEQUANT_TOKENS", "DEQUANT_CHUNK_TOKENS"):
        monkeypatch.setattr(f"vllm_overlay.dotcache.prefill.{limit}", window + 20)
    geometry = Geometry(2, 1, size, 1, window)
    options = flash.Options(0.1, 0.0, fa_utils.get_flash_attn_version(head_size=size), window)
    for seed in seeds(20, device):
        draw = random.Random(seed)
        widths = [1, window + 9, draw.randint(17, 40), draw.randint(2, 16), 20]
        contexts = [*(draw.randint(window, 400) for _ in range(4)), draw.randint(0, 30)]
        rows = Ragged(list(map(add, contexts, widths)), widths, block_size, device)
        case, tokens = Case(geometry, 4, rows), sum(widths) + 7 * in_graph
        case.encode()
        seen = [torch.stack(reference.decode(*case.stored(row), case.basis)) for row in range(5)]
        rows.free_before(window)
        qkv = torch.randn(tokens, 4, size, device=device).bfloat16()
        qkv[sum(widths) :] = torch.nan
        batch, out = batch_of(widths, rows.lengths, rows.table), torch.empty_like(qkv[:, :2])
        positions = rows.seq_lens.new_full((tokens,), 2**30)
        find_positions(rows.query_start_loc, rows.seq_lens, positions)
        with nan_when_empty():
            schedule = make_schedule(geometry, 8, tokens, device, block_size)
            if in_graph:
                padded = batch.replace(num_actual_tokens=tokens)
                prefill = Prefill.for_graph(padded, PrefillView(8, 1, device), schedule)
            else:
                prefill = Prefill.of(batch, 1, schedule)
            prefill.attend(qkv.split([2, 1, 1], 1), case.coded, out, options, None, positions)
        for row in range(1, 5):
            new = qkv[rows.tokens(row)].float()
            seen[row][:, contexts[row] :] = new[:, 2:].transpose(0, 1)[:, :, None]
            wanted = attend(new[:, :2], *seen[row], 0.1, sliding_window=window)
            assert error(out[rows.tokens(row)], wanted.double()) < 0.02, row
