"""What Mamba2's kernels compute, one token at a time, in plain PyTorch."""

import torch
import torch.nn.functional as F

from vllm_overlay.recoverssm.mamba2.ops.tensors import Tokens, Weights


def decode(
    state: torch.Tensor, tokens: Tokens, weights: Weights
) -> tuple[torch.Tensor, torch.Tensor]:
    """Decode one request from its state [HV, V, K], in the state's dtype.

    Returns the outputs [tokens, HV, V] and the state after each token [tokens, HV, V, K].
    """
    heads, head_size, state_size = state.shape
    xbc = tokens.xbc.to(state.dtype)
    x = xbc[:, : heads * head_size].unflatten(1, (heads, head_size))
    bc = xbc[:, heads * head_size :].unflatten(1, (2, -1, state_size))
    B, C = bc.repeat_interleave(heads // bc.shape[2], dim=2).unbind(1)
    dt = F.softplus(tokens.dt.to(state.dtype) + weights.dt_bias)
    decay, update = torch.exp(dt * weights.A), dt[:, :, None] * x

    outputs, states = [], []
    for t in range(len(xbc)):
        state = decay[t, :, None, None] * state + update[t, :, :, None] * B[t, :, None, :]
        outputs.append(torch.einsum("hvk,hk->hv", state, C[t]) + weights.D[:, None] * x[t])
        states.append(state)
    return torch.stack(outputs), torch.stack(states)
