"""GDN's inputs, with H key heads of size K and HV value heads of size V."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Tokens:
    """One layer's input after its conv. VerifyRows may be strided; the last axis is contiguous."""

    qkv: torch.Tensor  # [tokens, 2 H K + HV V], fp16 or bf16
    a: torch.Tensor  # [tokens, HV], gives the decay
    b: torch.Tensor  # [tokens, HV], gives beta

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.qkv[part], self.a[part], self.b[part])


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
