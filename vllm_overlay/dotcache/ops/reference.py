"""What the kernels compute, in plain PyTorch. Vectors are [tokens, KV heads, D]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import torch

from vllm_overlay.dotcache.ops.basis import FEEDBACK_STEPS, Basis, rotate, rotate_back
from vllm_overlay.dotcache.ops.format import (
    GROUP_TOKENS,
    MEAN_SPAN,
    SHARE_STEPS,
    SHARE_ZERO,
    VALUE_BITS,
    PageFormat,
)

# The steps that a range of 4-bit codes may cut off each end of its vector's. Feedback changes a key
# as it is rounded, so a search would gain little there.
KEY_CLIPS, VALUE_CLIPS = (0.2,), (0.15, 0.6)


@dataclass(frozen=True)
class Codes:
    """The stored fields, each as fp32. All but the codes have a last axis of 1."""

    codes: torch.Tensor
    scale: torch.Tensor
    zero_byte: torch.Tensor
    share_byte: torch.Tensor
    bits: int

    @classmethod
    def round(
        cls,
        vectors: torch.Tensor,
        bits: int,
        means: torch.Tensor | None = None,
        *,
        clips: Sequence[float] = (),
        feedback: torch.Tensor | None = None,
    ) -> Self:
        """Round to the nearest codes in each vector's whole range.

        With `clips`, in the range that leaves the least error. The scale is then set so that the
        error is orthogonal to the vector: the queries that attend to a key point along it, and
        values that all shrank would not average out.
        """
        share_byte = torch.zeros_like(vectors[..., :1])
        if means is not None:
            share = (vectors * means).sum(-1, True) / means.square().sum(-1, True).clamp_min(1e-20)
            share_byte = _nearest(share * SHARE_STEPS + SHARE_ZERO, 255)
            vectors = vectors - (share_byte - SHARE_ZERO) / SHARE_STEPS * means
        top = 2**bits - 1
        scale, zero_byte = _best_range(vectors, top, clips or [0])
        zero = zero_byte * (top / 255)
        codes = _codes_for(vectors / scale + zero, top, feedback)
        if clips:
            steps = vectors / scale
            along = (steps * (codes - zero)).sum(-1, True).abs()
            scale = (scale * ((steps.square().sum(-1, True) + 1) / (along + 1))).bfloat16().float()
        return cls(codes, scale, zero_byte, share_byte, bits)

    @property
    def zero(self) -> torch.Tensor:
        return self.zero_byte * ((2**self.bits - 1) / 255)

    @property
    def share(self) -> torch.Tensor:
        return (self.share_byte - SHARE_ZERO) / SHARE_STEPS

    @property
    def shifts(self) -> torch.Tensor:
        """Of the mean keys, [tokens], which values hold in place of a share."""
        return self.share_byte[:, 0, 0]

    def dequantize(self) -> torch.Tensor:
        return self.scale * (self.codes - self.zero)


def _nearest(numbers: torch.Tensor, top: int) -> torch.Tensor:
    return (numbers + 0.5).floor().clamp(0, top)


def _best_range(
    vectors: torch.Tensor, top: int, clips: Sequence[float]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and the zero byte of the range with the least error."""
    low, high = vectors.amin(-1, True).clamp_max(0), vectors.amax(-1, True).clamp_min(0)
    step, tried = (high - low) / top, []
    for below, above in product(clips, clips):
        kept = 1 - (below + above) / top
        scale = (step * kept).clamp_min(1e-20).bfloat16().float()
        zero_byte = _nearest(-(low + below * step) / scale * (255 / top), 255)
        wanted = vectors / scale + zero_byte * (top / 255)
        error = (_nearest(wanted, top) - wanted).square().sum(-1, True) * kept**2
        tried.append((scale, zero_byte, error))
    scales, zero_bytes, errors = (torch.cat(parts, -1) for parts in zip(*tried, strict=True))
    best = errors.argmin(-1, True)
    return scales.gather(-1, best), zero_bytes.gather(-1, best)


def _codes_for(wanted: torch.Tensor, top: int, feedback: torch.Tensor | None) -> torch.Tensor:
    quarters = list(wanted.chunk(4, -1))
    if feedback is not None:
        for (source, target), matrix in zip(FEEDBACK_STEPS, feedback.unbind(1), strict=True):
            error = (_nearest(quarters[source], top) - quarters[source]).half().float()
            quarters[target] = quarters[target] + torch.einsum(
                "hij,nhj->nhi", matrix.float(), error
            )
    return _nearest(torch.cat(quarters, -1), top)


def means_from(basis: Basis, start: int, shifts: torch.Tensor) -> torch.Tensor:
    """The mean keys of consecutive tokens, from their shifts [tokens]."""
    positions = torch.arange(start, start + len(shifts), device=basis.key_means.device)
    return basis.key_means[(positions // MEAN_SPAN - shifts.long()).clamp_min(0)].float()


def shifts_for(rotary: torch.Tensor) -> torch.Tensor:
    """The shift of each token of a sequence, from its rotary positions."""
    spans = torch.arange(len(rotary), device=rotary.device) // MEAN_SPAN
    return (spans - (rotary[spans * MEAN_SPAN] + MEAN_SPAN // 2) // MEAN_SPAN).clamp(0, 255)


def encode(
    keys: torch.Tensor,
    values: torch.Tensor,
    basis: Basis,
    form: PageFormat,
    start: int = 0,
    shifts: torch.Tensor | None = None,
) -> tuple[Codes, Codes]:
    """Encode tokens at consecutive positions from `start`."""
    shifts = keys.new_zeros(len(keys)) if shifts is None else shifts
    means = means_from(basis, start, shifts)
    keys, values = rotate(keys.float() * basis.key_gain), rotate(values.float())
    if form.key_bits == 4:
        key_codes = Codes.round(keys, 4, means, clips=KEY_CLIPS, feedback=basis.key_feedback)
    else:  # A bf16 scale is too coarse to improve on 8-bit codes.
        key_codes = Codes.round(keys, form.key_bits, means)
    value_codes = Codes.round(values, VALUE_BITS, clips=VALUE_CLIPS)
    shift_bytes = value_codes.share_byte + shifts[:, None, None]
    return key_codes, replace(value_codes, share_byte=shift_bytes)


def decode(
    keys: Codes, values: Codes, basis: Basis, start: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    rotated = keys.dequantize() + keys.share * means_from(basis, start, values.shifts)
    return rotate_back(rotated) / basis.key_gain, rotate_back(values.dequantize())


def pack(keys: Codes, values: Codes, form: PageFormat) -> torch.Tensor:
    """Pack as uint8 [KV heads, tokens, token bytes]. Zeros fill the last group."""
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
