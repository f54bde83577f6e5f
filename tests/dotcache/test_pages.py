"""The public page API, and what the statistics gain."""

import hashlib

import pytest
import torch

from vllm_overlay.dotcache.pages import Basis, PageCodec, PageFormat, Rope, Statistics

LENGTH = 32768


def rope_of(interleaved=False, pairs=64):
    angles = torch.arange(LENGTH)[:, None] * 1e6 ** (-torch.arange(pairs) / pairs)
    return Rope(angles.cos(), angles.sin(), interleaved)


def biased(rope, start, count, turns=True):
    """Queries and keys whose slow RoPE channels carry biases in the hundreds, as Qwen2.5's do."""
    bias = torch.zeros(2, 128)
    for half in rope.partners(bias):
        half[:, -10:] = 150 * torch.randn(2, 10, generator=torch.Generator().manual_seed(1))
    queries, keys = torch.randn(count, 4, 128), torch.randn(count, 2, 128) + bias
    for half in rope.partners(queries):
        half[..., -10:] *= 0.1
    angles = rope.cos[start : start + count], rope.sin[start : start + count]
    return (rope.turn(queries, *angles), rope.turn(keys, *angles)) if turns else (queries, keys)


def score_error(basis, queries, keys, start):
    codec = PageCodec(PageFormat(128), basis)
    scores = codec.score_page(queries[-1], codec.encode_page(keys, keys, start))
    return (
        scores - torch.einsum("hd,nhd->hn", queries[-1], keys.repeat_interleave(2, 1))
    ).std() / 128**0.5


@pytest.mark.parametrize("start", [0, LENGTH - 512])
@pytest.mark.parametrize(
    ("interleaved", "pairs", "turns"), [(False, 64, True), (True, 48, True), (False, 64, False)]
)
def test_very_large_key_biases_cost_little_at_any_position(start, interleaved, pairs, turns):
    rope = rope_of(interleaved, pairs)
    statistics = Statistics.measure(*biased(rope, 0, 1024, turns), torch.arange(1024), rope)
    assert statistics.turns == turns
    sample = biased(rope, start, 512, turns)
    plain = score_error(Basis.plain(2, 128, LENGTH), *sample, start)
    ours = score_error(Basis.of(statistics, rope, LENGTH), *sample, start)
    print(f"error of a logit: {plain:.2f} with rotation alone, {ours:.2f} with statistics")
    assert plain > 3
    assert ours < 0.2


def test_a_key_unlike_the_mean_is_no_worse_off():
    # As an attention sink is.
    rope = rope_of()
    basis = Basis.of(
        Statistics.measure(*biased(rope, 0, 1024), torch.arange(1024), rope), rope, 1024
    )
    keys = torch.randn(64, 2, 128)
    codec = PageCodec(PageFormat(128), basis)
    assert (codec.decode_page(codec.encode_page(keys, keys))[0] - keys).norm() < 0.3 * keys.norm()


@pytest.mark.parametrize(("key_bits", "key_error", "size"), [(4, 0.11, 136), (8, 0.008, 200)])
def test_round_trip_score_and_mix(key_bits, key_error, size):
    basis = Basis(torch.rand(2, 128) * 0.2 + 0.9, torch.randn(2, 2, 128).half())
    codec, (keys, values) = PageCodec(PageFormat(128, key_bits), basis), torch.randn(2, 45, 2, 128)
    page = codec.encode_page(keys, values, start=230)
    assert page.resident_bytes == 2 * 48 * size
    got_keys, got_values = codec.decode_page(page)
    assert (got_keys - keys).norm() < key_error * keys.norm()
    assert (got_values - values).norm() < 0.11 * values.norm()

    query, weights = torch.randn(6, 128), torch.rand(6, 45)
    scores = torch.einsum("hd,nhd->hn", query, got_keys.repeat_interleave(3, 1))
    mixed = torch.einsum("hn,nhd->hd", weights, got_values.repeat_interleave(3, 1))
    torch.testing.assert_close(codec.score_page(query, page), scores, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(codec.mix_page(weights, page), mixed, atol=1e-3, rtol=1e-4)


def test_the_bytes_of_a_page_do_not_change():
    # Offloaded pages outlive an engine. Whole numbers over 64 channels rotate without rounding.
    numbers = (torch.arange(2 * 16 * 64).view(2, 16, 1, 64) ** 2 % 23 - 11).float()
    page = PageCodec(PageFormat(64), Basis.plain(1, 64, 16)).encode_page(*numbers)
    assert hashlib.sha256(page.data.numpy()).hexdigest()[:16] == "8a0a246fe8e8d9e7"


def test_bad_input():
    codec, keys = PageCodec(PageFormat(64), Basis.plain(2, 64, 256)), torch.randn(9, 2, 64)
    page = codec.encode_page(keys, keys)
    for words, call in {
        "head size of 64": lambda: PageFormat(96),
        r"\[tokens, 2, 64\]": lambda: codec.encode_page(keys[:, :1], keys[:, :1]),
        "greater length": lambda: codec.encode_page(keys, keys, start=250),
        "finite": lambda: codec.encode_page(keys / 0, keys),
        "multiple of 2 heads": lambda: codec.score_page(torch.randn(3, 64), page),
        "another format": lambda: PageCodec(PageFormat(64, 8), codec.basis).decode_page(page),
        "two or more tokens": lambda: Statistics.measure(keys[:1], keys[:1], torch.arange(1), None),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
