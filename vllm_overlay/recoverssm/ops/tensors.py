"""The groups of tensors that the kernels take.

H key heads of size K, HV value heads of size V, and at most T tokens a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

MAX_WINDOW = 16
CHUNK = 64  # Tokens of a prefill that are solved together. Checkpoints lie on multiples of it.
HEAD_SIZES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Tokens:
    """One layer's input after its conv. Rows may be strided; the last axis is contiguous."""

    qkv: torch.Tensor  # [tokens, 2 H K + HV V], fp16 or bf16
    a: torch.Tensor  # [tokens, HV], gives the decay
    b: torch.Tensor  # [tokens, HV], gives beta


@dataclass(frozen=True)
class Gates:
    a_log: torch.Tensor  # [HV]
    dt_bias: torch.Tensor  # [HV]
    beta_scale: float = 1.0


@dataclass(frozen=True)
class GatedNorm:
    """RMS norm over each head, times the activated gate."""

    gate: torch.Tensor  # [tokens, HV, V]
    weight: torch.Tensor  # [V]
    eps: float
    sigmoid: bool  # Otherwise SiLU.


@dataclass(frozen=True)
class Rows:
    """Every row of the batch. Block 0 marks one that does not verify: a prefill, or padding."""

    query_start_loc: torch.Tensor  # [rows + 1]
    blocks: torch.Tensor  # [rows]
    # [rows, 8], as `rings.py` describes. By default row i keeps one step's records in slot i.
    rings: torch.Tensor | None = None
    # [1]: the rows to visit, where a graph serves any number. `blocks` then only sizes the grid.
    count: torch.Tensor | None = None


@dataclass(frozen=True)
class Prefills:
    """The rows that do not verify, and their chunks. `batch.py` fills and reads these."""

    counts: torch.Tensor  # [2]: prefills and chunks
    rows: torch.Tensor  # [prefills, 8]
    chunks: torch.Tensor  # [chunks, 2]: the prefill, and the offset in it


@dataclass(frozen=True)
class ShortConv:
    """A causal conv on each channel, then SiLU. A window holds a request's last inputs."""

    weight: torch.Tensor  # [channels, taps]
    windows: torch.Tensor  # [blocks, channels, history + drafts]; any strides
    dilation: int = 1

    @property
    def history(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation


@dataclass(frozen=True)
class Records:
    """What verify leaves for the commit: token t turns S into decay * S + update key^T."""

    updates: torch.Tensor  # [slots, HV, T, V], fp32, already divided by the key's length
    keys: torch.Tensor  # [slots, H, T, K], not normalised, so the input's dtype holds them exactly
    decays: torch.Tensor  # [slots, HV, T], fp32

    @classmethod
    def allocate(
        cls,
        rows: int,
        window: int,
        key_heads: int,
        state_shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> Self:
        value_heads, value_size, key_size = state_shape
        if window > MAX_WINDOW or not {value_size, key_size} <= set(HEAD_SIZES):
            raise ValueError(
                f"RecoverSSM verifies up to {MAX_WINDOW} tokens with head sizes in {HEAD_SIZES}, "
                f"not {window} with {key_size} and {value_size}."
            )
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"RecoverSSM needs bfloat16 or float16 activations, not {dtype}.")
        return cls(
            torch.empty(rows, value_heads, window, value_size, dtype=torch.float32, device=device),
            torch.empty(rows, key_heads, window, key_size, dtype=dtype, device=device),
            torch.empty(rows, value_heads, window, dtype=torch.float32, device=device),
        )

    @property
    def window(self) -> int:
        return self.decays.shape[2]


class LayerStack:
    """Like tensors of several layers, as one launch addresses them.

    Offsets count 16 bytes, which tells the compiler that wide loads are safe.
    """

    def __init__(self, layers: Sequence[Sequence[torch.Tensor]]) -> None:
        offsets = []
        for tensors in layers:
            for tensor, first in zip(tensors, layers[0], strict=True):
                distance, misaligned = divmod(tensor.data_ptr() - first.data_ptr(), 16)
                alike = (tensor.dtype, tensor.stride()) == (first.dtype, first.stride())
                if misaligned or not alike:
                    raise ValueError(
                        "The layers of a group must share dtype, strides and alignment."
                    )
                offsets.append(distance)
        self.offsets = torch.tensor(offsets, dtype=torch.int64, device=first.device)
        self.layers, self.width = len(layers), len(layers[0])
