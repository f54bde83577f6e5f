"""Mamba2's inputs, with HV heads of size V, in H groups that each share a B and a C of size K.

In the words of the records, B is the key, C the query, and dt * x the update.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Tokens:
    """One layer's input after its conv. Rows may be strided; the last axis is contiguous."""

    xbc: torch.Tensor  # [tokens, HV V + 2 H K], fp16 or bf16
    dt: torch.Tensor  # [tokens, HV], before its bias and softplus

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.xbc[part], self.dt[part])


@dataclass(frozen=True)
class Weights:
    A: torch.Tensor  # [HV], negative
    D: torch.Tensor  # [HV]
    dt_bias: torch.Tensor  # [HV]
