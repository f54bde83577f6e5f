"""What the conv kernels compute, in plain PyTorch."""

import torch
import torch.nn.functional as F

from vllm_overlay.recoverssm.ops.tensors import ShortConv


def short_conv(inputs: torch.Tensor, conv: ShortConv) -> torch.Tensor:
    """Return the outputs [tokens, channels] for a request's history followed by its tokens."""
    weight = conv.weight.to(inputs.dtype)[:, None]
    bias = None if conv.bias is None else conv.bias.to(inputs.dtype)
    outputs = F.conv1d(inputs.T, weight, bias, dilation=conv.dilation, groups=len(weight)).T
    return F.silu(outputs) if conv.silu else outputs
