"""The groups of tensors that the kernels take.

H key heads of size K, HV value heads of size V, and at most T tokens a row.
"""

from dataclasses import dataclass
from math import prod

import torch

MAX_QUERY_LEN = 16  # Of a verifying row: one token and its drafts.
CHUNK = 64  # Tokens of a prefill that are solved together.
HEAD_SIZES = (16, 32, 64, 128, 256)
ENDING_COLUMNS = 16  # Of `moves.Progress.endings`.


@dataclass(frozen=True)
class VerifyRows:
    """Every row of the batch. Block 0 marks one that does not verify: a prefill, or padding."""

    query_start_loc: torch.Tensor  # [rows + 1]
    blocks: torch.Tensor  # [rows]
    rings: torch.Tensor  # [rows, 4], as `rings.py` describes
    # [1]: the rows to visit, where a graph serves any number. `blocks` then only sizes the grid.
    count: torch.Tensor | None


@dataclass(frozen=True)
class Prefills:
    """The rows that do not verify, and their chunks. `layout.py` fills and reads these."""

    counts: torch.Tensor  # [2]: prefills and chunks
    rows: torch.Tensor  # [prefills, 8]
    chunks: torch.Tensor  # [chunks, 2]: the prefill, and CHUNK times its earlier chunks


@dataclass(frozen=True)
class ShortConv:
    """A causal conv on each channel. Its state is a request's last inputs."""

    weight: torch.Tensor  # [channels, taps]
    conv_state: torch.Tensor  # [blocks, channels, state_len + drafts]; any strides
    dilation: int = 1
    bias: torch.Tensor | None = None  # [channels]
    silu: bool = True  # Otherwise it has no activation.

    @property
    def state_len(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation


@dataclass(frozen=True)
class ConvSpec:
    """The sizes of a layer's conv state, less its columns for drafts."""

    state_len: int
    channels: int
    dtype: torch.dtype

    @property
    def state_bytes(self) -> int:
        return self.state_len * self.channels * self.dtype.itemsize

    def allocate(self, count: int, device: torch.device) -> torch.Tensor:
        return torch.empty(count, self.state_len, self.channels, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Records:
    """What verify leaves for the commit: token t turns S into decay * S + update key^T."""

    updates: torch.Tensor  # [slots, HV, T, V], fp32. GDN's are divided by the key's length.
    keys: torch.Tensor  # [slots, H, T, K], not normalised, so the input's dtype holds them exactly
    decays: torch.Tensor  # [slots, HV, T], fp32

    @property
    def max_query_len(self) -> int:
        return self.decays.shape[2]


@dataclass(frozen=True)
class RecordSpec:
    """The sizes of a layer's SSM state, and so of its records."""

    key_heads: int
    key_dtype: torch.dtype
    state_shape: tuple[int, ...]  # (HV, V, K)
    state_dtype: torch.dtype

    @property
    def state_bytes(self) -> int:
        return prod(self.state_shape) * self.state_dtype.itemsize

    @property
    def record_bytes(self) -> int:
        heads, value_size, key_size = self.state_shape
        return 4 * heads * (value_size + 1) + self.key_heads * key_size * self.key_dtype.itemsize

    def allocate(self, records: int, max_query_len: int, device: torch.device) -> Records:
        (heads, value_size, key_size), slots = self.state_shape, -(-records // max_query_len)
        decays = torch.empty(slots, heads, max_query_len, dtype=torch.float32, device=device)
        keys = decays.new_empty(
            slots, self.key_heads, max_query_len, key_size, dtype=self.key_dtype
        )
        return Records(decays.new_empty(*decays.shape, value_size), keys, decays)
