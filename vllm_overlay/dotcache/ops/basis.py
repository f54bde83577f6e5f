"""What a layer's keys go through before they are rounded, and the statistics behind it.

Rounding adds the same noise to every channel, in proportion to the vector's length. So a key loses
its component along the mean key, and channels that queries weigh heavily are scaled up. A Hadamard
rotation then evens out the channels.

RoPE turns the mean with the position, so a fixed mean would harm long contexts. We measure it
before RoPE and turn it ourselves; and both channels of a RoPE pair get the same gain.

The gain weighs channels one by one, but queries also favour some mixtures of channels. So the
encoder rounds a key by quarters, and lets the later ones make up for the error of the earlier ones
in those directions. Readers know nothing of this feedback, so engines need not agree on it.
"""

from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Self

import torch

from vllm_overlay.dotcache.ops.format import MEAN_SPAN

# The floor under each variance, as a share of their mean.
_FLOOR = 0.02
# The same under the queries' moments. It bounds the harm to queries unlike those measured.
_FEEDBACK_FLOOR = 0.1
# From and to which quarter each matrix of a head's feedback leads.
FEEDBACK_STEPS = ((0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3))


@cache
def hadamard(size: int) -> torch.Tensor:
    """An orthogonal matrix whose signs (Rudin-Shapiro) keep a constant vector from a spike."""
    signs = [
        [(i & j).bit_count() + (i & i >> 1).bit_count() for j in range(size)] for i in range(size)
    ]
    return (1 - 2 * (torch.tensor(signs, device="cpu") % 2)).double() / size**0.5


def rotate(vectors: torch.Tensor) -> torch.Tensor:
    return vectors @ hadamard(vectors.shape[-1]).to(vectors)


def rotate_back(vectors: torch.Tensor) -> torch.Tensor:
    return vectors @ hadamard(vectors.shape[-1]).to(vectors).T


@dataclass(frozen=True)
class Rope:
    cos: torch.Tensor  # [positions, pairs]; later channels of a head do not turn.
    sin: torch.Tensor
    interleaved: bool = False  # Pairs are neighbours; otherwise the two halves.
    _averages: dict[int, list[torch.Tensor]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _products: dict[int, torch.Tensor] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def partners(self, vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pairs = self.cos.shape[1]
        if self.interleaved:
            return vectors[..., : 2 * pairs : 2], vectors[..., 1 : 2 * pairs : 2]
        return vectors[..., :pairs], vectors[..., pairs : 2 * pairs]

    def turn(self, vectors: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """Turn vectors [n or 1, heads, D] by n angles."""
        turned = vectors.expand(len(cos), -1, -1).clone()
        (a, b), (new_a, new_b) = self.partners(vectors), self.partners(turned)
        new_a[:], new_b[:] = (
            a * cos[:, None] - b * sin[:, None],
            b * cos[:, None] + a * sin[:, None],
        )
        return turned

    def span_means(self, mean: torch.Tensor, spans: int) -> torch.Tensor:
        """The turned mean [heads, D], averaged over each span of positions."""
        if spans not in self._averages:  # Most layers of a model share their RoPE.
            positions = torch.arange(spans * MEAN_SPAN, device=mean.device)
            positions = positions.clamp_max(len(self.cos) - 1).view(spans, MEAN_SPAN)
            self._averages[spans] = [t[positions].double().mean(1) for t in (self.cos, self.sin)]
        return self.turn(mean[None].double(), *self._averages[spans])

    def turned_moments(self, moments: torch.Tensor, length: int) -> torch.Tensor:
        """The second moments [heads, D, D] of vectors once turned, averaged over the positions."""
        if length not in self._products:
            cos, sin = self.cos[:length].float(), self.sin[:length].float()
            ones = cos.new_ones(len(cos), 1)
            factors = torch.cat([cos, sin, ones, 0 * ones], 1)
            self._products[length] = factors.T @ factors / len(factors)
        products, pairs = self._products[length], self.cos.shape[1]
        # A turned channel is a factor times itself, plus a signed factor times its partner.
        own = torch.arange(moments.shape[-1], device=moments.device)
        (a, b), partner, sign = self.partners(own), own.clone(), torch.ones_like(own)
        cosine, sine = torch.full_like(own, 2 * pairs), torch.full_like(own, 2 * pairs + 1)
        cosine[a] = cosine[b] = own[:pairs]
        sine[a] = sine[b] = pairs + own[:pairs]
        partner[a], partner[b], sign[a] = b, a, -1
        terms = (cosine, own, sign.abs()), (sine, partner, sign)
        turned = torch.zeros_like(moments)
        for (f, i, s), (g, j, t) in product(terms, terms):
            turned += products[f[:, None], g] * s[:, None] * t * moments[:, i[:, None], j]
        return turned


@dataclass(frozen=True)
class Statistics:
    """One layer's statistics. They hold for every position."""

    key_mean: torch.Tensor  # [KV heads, D], before RoPE if `turns`
    key_gain: torch.Tensor  # [KV heads, D]
    turns: bool
    # The mean of query x query: [KV heads, D, D], before RoPE if `turns`.
    query_moments: torch.Tensor | None = field(default=None, kw_only=True)

    @classmethod
    def measure(
        cls,
        queries: torch.Tensor,
        keys: torch.Tensor,
        positions: torch.Tensor,
        rope: Rope | None,
        *,
        turns: bool | None = None,
    ) -> Self:
        """Measure what attention gets: [tokens, heads, D], [tokens, KV heads, D] and [tokens].

        `turns` says whether the layer uses `rope`. By default the keys decide.
        """
        usual = positions > 0  # The first token is an attention sink, unlike any other.
        queries, keys, positions = queries[usual].float(), keys[usual].float(), positions[usual]
        if not (len(keys) and keys.norm().isfinite() and queries.norm().isfinite()):
            raise ValueError(
                "DotCache needs finite keys and queries of two or more tokens to calibrate."
            )
        mean = keys.mean(0)
        if rope is None:  # With pairs unknown, a gain could do harm at other positions.
            return cls(mean, torch.ones_like(mean), turns=False)

        cos, sin = rope.cos[positions].float(), rope.sin[positions].float()
        length = cos.square() + sin.square()  # Not 1 under YaRN.
        back = cos / length, -sin / length
        unturned = rope.turn(keys, *back).mean(0)
        if turns is None:
            turns = bool(
                (keys - rope.turn(unturned[None], cos, sin)).norm() <= (keys - mean).norm()
            )
        spans = positions // MEAN_SPAN
        expected = rope.span_means(unturned, int(spans.max()) + 1)[spans] if turns else mean
        key_spread = (keys - expected).float().square().mean(0)
        moments = _moments(rope.turn(queries, *back) if turns else queries, keys.shape[1])
        query_spread = queries.square().unflatten(1, (keys.shape[1], -1)).mean((0, 2))
        spreads = torch.stack([query_spread, key_spread])
        a, b = rope.partners(spreads)
        b[:] = a.add_(b).div_(2)
        spreads = spreads / spreads.mean(-1, keepdim=True).clamp_min(1e-30) + _FLOOR
        gain = (spreads[0] / spreads[1]) ** 0.25
        return cls(unturned if turns else mean, gain, turns, query_moments=moments)


def _moments(queries: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """The queries' second moments, shrunk by their count: few show false correlations."""
    rows = queries.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
    count, size = rows.shape[1:]
    moments = rows.mT @ rows / count
    return moments.lerp(moments.diagonal(0, 1, 2).diag_embed(), 2 * size / (2 * size + count))


def _feedback(moments: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    """For an error in one quarter, the change in the later ones that moves the scores least."""
    gain, quarter = gain.double(), gain.shape[1] // 4
    weights = moments.double() / (gain[:, :, None] * gain[:, None])
    weights /= weights.diagonal(0, 1, 2).mean(1)[:, None, None].clamp_min(1e-300)
    weights = rotate(rotate(weights).mT)
    weights.diagonal(0, 1, 2).add_(_FEEDBACK_FLOOR)
    steps = []
    for cut in range(quarter, 4 * quarter, quarter):
        factor = torch.linalg.cholesky(weights[:, cut:, cut:])
        steps.append(-torch.cholesky_solve(weights[:, cut:, cut - quarter : cut], factor))
    return torch.cat(steps, 1).unflatten(1, (-1, quarter)).half().contiguous()


@dataclass(frozen=True)
class Basis:
    """A key is stored as rotate(key * key_gain), less its share of the mean at its position."""

    key_gain: torch.Tensor  # [KV heads, D], fp32
    key_means: torch.Tensor  # [spans of positions, KV heads, D], fp16, gained and rotated
    # For the encoder alone: [KV heads, FEEDBACK_STEPS, D / 4 to, D / 4 from], fp16.
    key_feedback: torch.Tensor | None = None

    @classmethod
    def plain(
        cls, kv_heads: int, head_size: int, length: int, device: torch.device | None = None
    ) -> Self:
        """The basis of a rotation alone, for sequences of up to that length."""
        gain = torch.ones(kv_heads, head_size, dtype=torch.float32, device=device)
        means = gain.new_zeros(-(-length // MEAN_SPAN), *gain.shape, dtype=torch.float16)
        quarter = head_size // 4
        return cls(gain, means, means.new_zeros(kv_heads, len(FEEDBACK_STEPS), quarter, quarter))

    @classmethod
    def of(cls, statistics: Statistics, rope: Rope | None, length: int) -> Self:
        spans, moments = -(-length // MEAN_SPAN), statistics.query_moments
        if not statistics.turns:
            means = statistics.key_mean.double().expand(spans, -1, -1)
        elif rope is None:
            raise ValueError("These statistics were measured under RoPE. Pass the layer's Rope.")
        else:
            means = rope.span_means(statistics.key_mean, spans)
            moments = None if moments is None else rope.turned_moments(moments, length)
        limit = torch.finfo(torch.float16).max  # A key's share and codes make up for a cut.
        means = rotate(means * statistics.key_gain).clamp(-limit, limit)
        feedback = None if moments is None else _feedback(moments, statistics.key_gain)
        return cls(statistics.key_gain.float(), means.half(), feedback)

    def to(self, device: torch.device) -> Self:
        feedback = None if self.key_feedback is None else self.key_feedback.to(device)
        return type(self)(self.key_gain.to(device), self.key_means.to(device), feedback)

    def copy_(self, other: Self) -> None:
        """Copy in place, into a basis that `plain` made: graphs may hold the addresses."""
        assert self.key_feedback is not None
        self.key_gain.copy_(other.key_gain)
        self.key_means.copy_(other.key_means)
        if other.key_feedback is None:
            self.key_feedback.zero_()
        else:
            self.key_feedback.copy_(other.key_feedback)
