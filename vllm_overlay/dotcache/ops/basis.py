"""What a layer's keys go through before they are rounded, and the statistics behind it.

Rounding adds the same noise to every channel, in proportion to the vector's length. So a key loses
its component along the mean key, and channels that queries weigh heavily are scaled up. A Hadamard
rotation then evens out the channels.

RoPE turns the mean with the position, so a fixed mean would harm long contexts. We measure it
before RoPE and turn it ourselves; and both channels of a RoPE pair get the same gain.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Self

import torch

from vllm_overlay.dotcache.ops.format import MEAN_SPAN

# The floor under each variance, as a share of their mean.
_FLOOR = 0.02


@cache
def hadamard(size: int) -> torch.Tensor:
    """Orthogonal. The rows' signs (Rudin-Shapiro) keep a constant vector from becoming a spike."""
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

    def partners(self, vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pairs = self.cos.shape[1]
        if self.interleaved:
            return vectors[..., : 2 * pairs : 2], vectors[..., 1 : 2 * pairs : 2]
        return vectors[..., :pairs], vectors[..., pairs : 2 * pairs]

    def turn(self, vectors: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """[n or 1, heads, D] by n angles."""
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


@dataclass(frozen=True)
class Statistics:
    """Of one layer. They hold for every position."""

    key_mean: torch.Tensor  # [KV heads, D], before RoPE if `turns`
    key_gain: torch.Tensor  # [KV heads, D]
    turns: bool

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
        """From what attention receives: [tokens, heads, D], [tokens, KV heads, D] and [tokens].

        `turns` says whether the layer uses `rope`. By default the keys decide.
        """
        usual = positions > 0  # The first token is an attention sink, unlike any other.
        queries, keys, positions = queries[usual].float(), keys[usual].float(), positions[usual]
        if not (len(keys) and keys.isfinite().all() and queries.isfinite().all()):
            raise ValueError(
                "DotCache needs finite keys and queries of two or more tokens to calibrate."
            )
        mean = keys.mean(0)
        if rope is None:  # With pairs unknown, a gain could do harm at other positions.
            return cls(mean, torch.ones_like(mean), turns=False)

        cos, sin = rope.cos[positions].float(), rope.sin[positions].float()
        length = cos.square() + sin.square()  # Not 1 under YaRN.
        unturned = rope.turn(keys, cos / length, -sin / length).mean(0)
        if turns is None:
            turns = bool(
                (keys - rope.turn(unturned[None], cos, sin)).norm() <= (keys - mean).norm()
            )
        spans = positions // MEAN_SPAN
        expected = rope.span_means(unturned, int(spans.max()) + 1)[spans] if turns else mean
        key_spread = (keys - expected).float().square().mean(0)
        query_spread = queries.square().unflatten(1, (keys.shape[1], -1)).mean((0, 2))
        spreads = torch.stack([query_spread, key_spread])
        a, b = rope.partners(spreads)
        b[:] = a.add_(b).div_(2)
        spreads = spreads / spreads.mean(-1, keepdim=True).clamp_min(1e-30) + _FLOOR
        return cls(unturned if turns else mean, (spreads[0] / spreads[1]) ** 0.25, turns)


@dataclass(frozen=True)
class Basis:
    """A key is stored as rotate(key * key_gain), less its share of the mean at its position."""

    key_gain: torch.Tensor  # [KV heads, D], fp32
    key_means: torch.Tensor  # [spans of positions, KV heads, D], fp16, gained and rotated

    @classmethod
    def plain(
        cls, kv_heads: int, head_size: int, length: int, device: torch.device | None = None
    ) -> Self:
        """Rotation alone, for sequences of up to that length."""
        gain = torch.ones(kv_heads, head_size, dtype=torch.float32, device=device)
        return cls(gain, gain.new_zeros(-(-length // MEAN_SPAN), *gain.shape, dtype=torch.float16))

    @classmethod
    def of(cls, statistics: Statistics, rope: Rope | None, length: int) -> Self:
        spans = -(-length // MEAN_SPAN)
        if not statistics.turns:
            means = statistics.key_mean.double().expand(spans, -1, -1)
        elif rope is None:
            raise ValueError("These statistics were measured under RoPE. Pass the layer's Rope.")
        else:
            means = rope.span_means(statistics.key_mean, spans)
        limit = torch.finfo(torch.float16).max  # A key's share and codes make up for a cut.
        means = rotate(means * statistics.key_gain).clamp(-limit, limit)
        return cls(statistics.key_gain.float(), means.half())

    def to(self, device: torch.device) -> Self:
        return type(self)(self.key_gain.to(device), self.key_means.to(device))
