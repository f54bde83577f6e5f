"""The page format.

In one head, a token's value is `scale * (codes - zero)` in a rotated basis. Its key is the same,
plus `share` times the mean key at its position.

A page is a run of groups of 16 tokens: their codes, K then V for each token; a header for each key;
and one for each value. Codes fill 16-bit words so that one mask yields a run of channels: with n
codes a word, field i of word w is channel i * D / n + w. A header is 32 bits: from the lowest, the
share (8 bits), the zero (8 bits, in 255ths of the top code) and the scale (bf16). A value has no
share. That byte shifts the key's mean by so many spans towards the start, alike for a whole span.
"""

from dataclasses import dataclass

import torch

HEAD_SIZES = (64, 128, 256, 512)
# A layer's heads may also have these, and are then padded to the format's next size.
LAYER_HEAD_SIZES = (64, 96, 128, 192, 256, 512)
GROUP_TOKENS = 16
VALUE_BITS = 4
# Positions that share a mean key.
MEAN_SPAN = 256
# A request's newest tokens that decodes read from an exact copy, and not from the pages.
DEFAULT_TAIL = 16
# share = (stored byte - SHARE_ZERO) / SHARE_STEPS
SHARE_ZERO, SHARE_STEPS = 32, 128


@dataclass(frozen=True)
class CacheFormat:
    key_bits: int
    # Any type of one byte that no other format has: vLLM's cache spec carries this, and no name.
    storage: torch.dtype


# By the value of --kv-cache-dtype.
FORMATS = {
    "dotcache_k4v4": CacheFormat(key_bits=4, storage=torch.uint8),
    "dotcache_k8v4": CacheFormat(key_bits=8, storage=torch.int8),
}


@dataclass(frozen=True)
class PageFormat:
    head_size: int
    key_bits: int = 4

    def __post_init__(self) -> None:
        if self.head_size not in HEAD_SIZES or self.key_bits not in (4, 8):
            raise ValueError(
                "DotCache needs a head size of 64, 128, 256 or 512 and keys of 4 or 8 bits, "
                f"not {self.head_size} and {self.key_bits}."
            )

    @property
    def key_bytes(self) -> int:
        return self.head_size * self.key_bits // 8

    @property
    def code_bytes(self) -> int:
        return self.key_bytes + self.head_size * VALUE_BITS // 8

    @property
    def token_bytes(self) -> int:
        """The bytes of one token in one KV head."""
        return self.code_bytes + 8
