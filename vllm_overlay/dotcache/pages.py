"""The public page API: DotCache's format in plain PyTorch, on any device, without vLLM.

codec = PageCodec(PageFormat(head_size=128), Basis.plain(kv_heads=8, head_size=128, length=4096))
page = codec.encode_page(keys, values)
weights = (codec.score_page(query, page) * 128**-0.5).softmax(-1)
output = codec.mix_page(weights, page)
"""

from dataclasses import dataclass

import torch

from vllm_overlay.dotcache.ops import reference
from vllm_overlay.dotcache.ops.basis import Basis, Rope, Statistics, rotate, rotate_back
from vllm_overlay.dotcache.ops.format import MEAN_SPAN, PageFormat

__all__ = ["Basis", "Page", "PageCodec", "PageFormat", "Rope", "Statistics"]


@dataclass(frozen=True)
class Page:
    data: torch.Tensor  # uint8 [KV heads, tokens rounded up to 16, token bytes], as in the engine
    tokens: int
    start: int  # The position of its first token.

    @property
    def resident_bytes(self) -> int:
        return self.data.numel()


@dataclass(frozen=True)
class PageCodec:
    form: PageFormat
    basis: Basis

    def encode_page(self, keys: torch.Tensor, values: torch.Tensor, start: int = 0) -> Page:
        """From keys after RoPE and values, [tokens, KV heads, D], at positions from `start`."""
        shape = (len(self.basis.key_gain), self.form.head_size)
        if keys.shape != values.shape or keys.shape[1:] != shape or not len(keys):
            raise ValueError(
                f"Keys and values must both be [tokens, {shape[0]}, {shape[1]}] with a token or "
                f"more, not {list(keys.shape)} and {list(values.shape)}."
            )
        if not 0 <= start <= (reach := len(self.basis.key_means) * MEAN_SPAN) - len(keys):
            raise ValueError(
                f"Positions {start} to {start + len(keys)} lie outside the basis's 0 to {reach}. "
                "Make the basis with a greater length."
            )
        if not (keys.isfinite().all() and values.isfinite().all()):
            raise ValueError("Keys and values must be finite.")
        codes = reference.encode(keys, values, self.basis, self.form, start)
        return Page(reference.pack(*codes, self.form), len(keys), start)

    def decode_page(self, page: Page) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values, as fp32 [tokens, KV heads, D]."""
        return reference.decode(*self._codes(page), self.basis, page.start)

    def score_page(self, query: torch.Tensor, page: Page) -> torch.Tensor:
        """Dot products [heads, tokens] of a query [heads, D] with the keys, taken on the codes."""
        keys, values = self._codes(page)
        query = rotate(self._grouped(query, self.form.head_size) / self.basis.key_gain[:, None])
        means = reference.means_from(self.basis, page.start, values.shifts)
        dots = torch.einsum("hgd,nhd->nhg", query, keys.codes) - keys.zero * query.sum(-1)
        scores = keys.scale * dots + keys.share * torch.einsum("hgd,nhd->nhg", query, means)
        return scores.flatten(1).T

    def mix_page(self, weights: torch.Tensor, page: Page) -> torch.Tensor:
        """The sum [heads, D] of the values under weights [heads, tokens], taken on the codes."""
        _, values = self._codes(page)
        weights = self._grouped(weights, page.tokens).permute(2, 0, 1) * values.scale
        mixed = torch.einsum("nhg,nhd->hgd", weights, values.codes)
        return rotate_back(mixed - (weights * values.zero).sum(0)[..., None]).flatten(0, 1)

    def _codes(self, page: Page) -> tuple[reference.Codes, reference.Codes]:
        if (len(page.data), page.data.shape[2]) != (
            len(self.basis.key_gain),
            self.form.token_bytes,
        ):
            raise ValueError("This page has another format. Read it with the codec that made it.")
        return reference.unpack(page.data, self.form, page.tokens)

    def _grouped(self, by_head: torch.Tensor, width: int) -> torch.Tensor:
        kv_heads = len(self.basis.key_gain)
        if by_head.dim() != 2 or by_head.shape[1] != width or len(by_head) % kv_heads:
            raise ValueError(
                f"Expected [a multiple of {kv_heads} heads, {width}], not {list(by_head.shape)}."
            )
        return by_head.float().unflatten(0, (kv_heads, -1))
