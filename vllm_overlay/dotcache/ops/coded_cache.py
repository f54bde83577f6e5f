"""What every kernel needs to write or read a layer's pages."""

from dataclasses import dataclass

import torch

from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.format import GROUP_TOKENS, PageFormat
from vllm_overlay.dotcache.ops.tail import TailPool


@dataclass(frozen=True)
class CodedCache:
    pages: torch.Tensor  # Bytes [blocks, KV heads, block size, token bytes]; a page is contiguous.
    basis: Basis
    form: PageFormat
    tail: TailPool | None = None
    shifted: bool = False  # Whether headers may shift the mean key; see `positions`.

    def __post_init__(self) -> None:
        assert self.pages.stride()[2:] == (self.form.token_bytes, 1)
        assert self.pages.shape[2] % GROUP_TOKENS == 0

    @property
    def arguments(self) -> dict[str, object]:
        """The cache as the kernels name it."""
        pages, basis = self.pages, self.basis
        return {
            "cache_ptr": pages, "cache_block_stride": pages.stride(0),
            "cache_head_stride": pages.stride(1), "key_gain_ptr": basis.key_gain,
            "key_means_ptr": basis.key_means, "spans": len(basis.key_means),
            "HEADS": pages.shape[1], "BLOCK_SIZE": pages.shape[2], "D": self.form.head_size,
            "KEY_BITS": self.form.key_bits,
        }  # fmt: skip
