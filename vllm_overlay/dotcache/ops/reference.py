"""What the kernels compute, in plain PyTorch. Vectors are [tokens, KV heads, D]."""

from dataclasses import dataclass
from typing import Self

import torch

from vllm_overlay.dotcache.ops.basis import Basis, rotate, rotate_back
from vllm_overlay.dotcache.ops.format import (
    GROUP_TOKENS,
    MEAN_SPAN,
    SHARE_STEPS,
    SHARE_ZERO,
    VALUE_BITS,
    PageFormat,
)


@dataclass(frozen=True)
class Codes:
    """The stored fields, each as fp32. All but the codes have a last axis of 1."""

    codes: torch.Tensor
    scale: torch.Tensor
    zero_byte: torch.Tensor
    share_byte: torch.Tensor
    bits: int

    @classmethod
    def round(cls, vectors: torch.Tensor, bits: int, means: torch.Tensor | None = None) -> Self:
        share_byte = torch.zeros_like(vectors[..., :1])
        if means is not None:
            share = (vectors * means).sum(-1, True) / means.square().sum(-1, True).clamp_min(1e-20)
            share_byte = _nearest(share * SHARE_STEPS + SHARE_ZERO, 255)
            vectors = vectors - (share_byte - SHARE_ZERO) / SHARE_STEPS * means
        top = 2**bits - 1
        low, high = vectors.amin(-1, True).clamp_max(0), vectors.amax(-1, True).clamp_min(0)
        scale = ((high - low) / top).clamp_min(1e-20).bfloat16().float()
        zero_byte = _nearest(-low / scale * (255 / top), 255)
        codes = _nearest(vectors / scale + zero_byte * (top / 255), top)
        return cls(codes, scale, zero_byte, share_byte, bits)

    @property
    def zero(self) -> torch.Tensor:
        return self.zero_byte * ((2**self.bits - 1) / 255)

    @property
    def share(self) -> torch.Tensor:
        return (self.share_byte - SHARE_ZERO) / SHARE_STEPS

    def widen(self) -> torch.Tensor:
        return self.scale * (self.codes - self.zero)


def _nearest(numbers: torch.Tensor, top: int) -> torch.Tensor:
    return (numbers + 0.5).floor().clamp(0, top)


def means_from(basis: Basis, start: int, count: int) -> torch.Tensor:
    positions = torch.arange(start, start + count, device=basis.key_means.device)
    return basis.key_means[positions // MEAN_SPAN].float()


def encode(
    keys: torch.Tensor, values: torch.Tensor, basis: Basis, form: PageFormat, start: int = 0
) -> tuple[Codes, Codes]:
    """Tokens at consecutive positions from `start`."""
    means = means_from(basis, start, len(keys))
    key_codes = Codes.round(rotate(keys.float() * basis.key_gain), form.key_bits, means)
    return key_codes, Codes.round(rotate(values.float()), VALUE_BITS)


def decode(
    keys: Codes, values: Codes, basis: Basis, start: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    rotated = keys.widen() + keys.share * means_from(basis, start, len(keys.codes))
    return rotate_back(rotated) / basis.key_gain, rotate_back(values.widen())


def pack(keys: Codes, values: Codes, form: PageFormat) -> torch.Tensor:
    """To uint8 [KV heads, tokens, token bytes]. Zeros fill the last group."""
    words = torch.cat([_words(keys), _words(values)], -1)
    groups = []
    for part in (words, _headers(keys), _headers(values)):
        part = torch.nn.functional.pad(part.transpose(0, 1), (0, 0, 0, -len(part) % GROUP_TOKENS))
        groups.append(part.reshape(len(part), -1, GROUP_TOKENS * part.shape[-1]))
    return torch.cat(groups, -1).view(torch.uint8).view(words.shape[1], -1, form.token_bytes)


def unpack(page: torch.Tensor, form: PageFormat, tokens: int) -> tuple[Codes, Codes]:
    groups = page.reshape(len(page), -1, GROUP_TOKENS * form.token_bytes).view(torch.int16)
    parts = groups.split([GROUP_TOKENS * words for words in (form.code_bytes // 2, 2, 2)], -1)
    words, key_headers, value_headers = (
        part.reshape(*page.shape[:2], -1).transpose(0, 1)[:tokens] for part in parts
    )
    key_words, value_words = words.tensor_split([form.key_bytes // 2], -1)
    return _codes(key_words, key_headers, form.key_bits), _codes(
        value_words, value_headers, VALUE_BITS
    )


def _words(codes: Codes) -> torch.Tensor:
    runs = codes.codes.int().chunk(16 // codes.bits, -1)
    return torch.stack([run << codes.bits * i for i, run in enumerate(runs)]).sum(0).short()


def _headers(codes: Codes) -> torch.Tensor:
    low = (codes.share_byte + 256 * codes.zero_byte).int().short()
    return torch.cat([low, codes.scale.bfloat16().view(torch.int16)], -1)


def _codes(words: torch.Tensor, headers: torch.Tensor, bits: int) -> Codes:
    codes = torch.cat([words >> shift & 2**bits - 1 for shift in range(0, 16, bits)], -1)
    low, scale = headers[..., :1], headers[..., 1:].view(torch.bfloat16)
    return Codes(codes.float(), scale.float(), (low >> 8 & 255).float(), (low & 255).float(), bits)
