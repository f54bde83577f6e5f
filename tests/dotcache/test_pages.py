"""The public page API, and what the statistics gain."""

import hashlib
from dataclasses import replace

import pytest
import torch

from vllm_overlay.dotcache.ops import reference
from vllm_overlay.dotcache.ops.basis import rotate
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


def test_the_layout_of_a_page_does_not_change():
    # Offloaded pages outlive an engine. Whole numbers over 64 channels rotate without rounding.
    numbers = (torch.arange(2 * 16 * 64).view(2, 16, 1, 64) ** 2 % 23 - 11).float()
    keys, values = rotate(numbers)
    codes = reference.Codes.round(keys, 4, 0 * keys), reference.Codes.round(values, 4)
    page = reference.pack(*codes, PageFormat(64))
    assert hashlib.sha256(page.numpy()).hexdigest()[:16] == "8a0a246fe8e8d9e7"


def round_trip(basis, vectors, start=0):
    codec = PageCodec(PageFormat(vectors.shape[-1]), basis)
    return codec.decode_page(codec.encode_page(vectors, vectors, start))


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("size", [1e-12, 1, 1e30])
def test_rounding_beats_the_whole_range_and_keeps_a_vectors_length(head_size, size):
    vectors = torch.randn(1000, 1, head_size)
    whole_range = (reference.Codes.round(vectors, 4).dequantize() - vectors).square().mean()
    pair = round_trip(Basis.plain(1, head_size, 1000), size * vectors)
    for ours, share in zip(pair, (0.98, 0.9), strict=True):
        error = ours / size - vectors
        assert error.square().mean() < share * whole_range
        # What is left is the rounding of the scale to bf16.
        assert ((error * vectors).sum(-1) / vectors.square().sum(-1)).abs().max() < 2**-7


@pytest.mark.parametrize(("interleaved", "pairs"), [(False, 8), (True, 5), (False, 0)])
def test_moments_turn_as_their_vectors_do(interleaved, pairs):
    rope, vectors = rope_of(interleaved, pairs), torch.randn(3, 2, 16)
    rope = replace(rope, cos=1.2 * rope.cos, sin=1.2 * rope.sin)  # As under YaRN.
    turned = torch.cat([rope.turn(v[None], rope.cos[:300], rope.sin[:300]) for v in vectors])
    given, wanted = (torch.einsum("nhi,nhj->hij", v, v) / len(v) for v in (vectors, turned))
    torch.testing.assert_close(rope.turned_moments(given, 300), wanted, atol=1e-4, rtol=1e-4)


def gain_of_feedback(rope, draw_queries, count, start, head_size=128):
    """The scores' squared error with it, over that without it."""

    def sample(first, count):
        angles = rope.cos[first : first + count], rope.sin[first : first + count]
        vectors = draw_queries(count), torch.randn(count, 1, head_size)
        return [rope.turn(v, *angles) for v in vectors]

    statistics = Statistics.measure(*sample(0, count), torch.arange(count), rope, turns=True)
    basis, (queries, keys) = Basis.of(statistics, rope, LENGTH), sample(start, 512)
    ours, without = (
        (queries.flatten(0, 1) @ (round_trip(b, keys, start)[0] - keys)[:, 0].T).square().mean()
        for b in (basis, replace(basis, key_feedback=None))
    )
    return ours / without


@pytest.mark.parametrize("start", [0, LENGTH - 512])
def test_feedback_spares_the_directions_that_queries_favour(start):
    favoured = torch.randn(4, 128)
    favoured[:, :32] = 0  # These channels turn.
    ratio = gain_of_feedback(
        rope_of(pairs=16), lambda n: torch.randn(n, 2, 128) + torch.randn(n, 2, 4) @ favoured, 1024,
        start,
    )  # fmt: skip
    assert ratio < 0.7


@pytest.mark.parametrize(("pairs", "count", "bias"), [(64, 1024, 5), (0, 128, 0)])
def test_feedback_is_not_misled_by_early_positions_or_by_few_queries(pairs, count, bias):
    mean = bias * torch.randn(128)
    ratio = gain_of_feedback(
        rope_of(pairs=pairs), lambda n: torch.randn(n, 1, 128) + mean, count, LENGTH - 512
    )
    assert ratio < 1.05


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
