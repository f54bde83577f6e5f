"""What GDN's kernels compute, one token at a time, in plain PyTorch."""

import torch
import torch.nn.functional as F

from vllm_overlay.recoverssm.gdn.ops.tensors import GatedNorm, Gates, Tokens


def decode(state: torch.Tensor, tokens: Tokens, gates: Gates) -> tuple[torch.Tensor, torch.Tensor]:
    """Decode one request from its state [HV, V, K], in the state's dtype.

    Returns the outputs [tokens, HV, V] and the state after each token [tokens, HV, V, K].
    """
    value_heads, value_size, key_size = state.shape
    qkv, a, b = (tensor.to(state.dtype) for tensor in (tokens.qkv, tokens.a, tokens.b))
    qk, v = qkv.split([qkv.shape[1] - value_heads * value_size, value_heads * value_size], dim=1)
    qk = qk.unflatten(1, (2, -1, key_size))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(value_heads // qk.shape[2], dim=2).unbind(1)
    v = v.unflatten(1, (value_heads, value_size))
    decay = torch.exp(-gates.a_log.to(a.dtype).exp() * F.softplus(a + gates.dt_bias))
    beta = gates.beta_scale * b.sigmoid()

    outputs, states = [], []
    for t in range(len(qkv)):
        state = decay[t, :, None, None] * state
        update = beta[t, :, None] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
        state = state + update[:, :, None] * k[t, :, None, :]
        outputs.append(torch.einsum("hvk,hk->hv", state, q[t]) * key_size**-0.5)
        states.append(state)
    return torch.stack(outputs), torch.stack(states)


def gated_norm(outputs: torch.Tensor, norm: GatedNorm) -> torch.Tensor:
    gate = norm.gate.to(outputs.dtype)
    normed = outputs * torch.rsqrt(outputs.square().mean(-1, keepdim=True) + norm.eps)
    return normed * norm.weight * (gate.sigmoid() if norm.sigmoid else F.silu(gate))
