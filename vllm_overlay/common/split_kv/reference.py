"""What the decode kernels of Fish kvcache and DotCache compute, in plain PyTorch."""

import torch


def attend(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
) -> torch.Tensor:
    """Causal attention of a sequence's last tokens [queries, heads, D] on [length, KV heads, D].

    A query that sees no token gets zeros.
    """
    group = query.shape[1] // keys.shape[1]
    keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    scores = torch.einsum("qhd,nhd->hqn", query, keys) * scale
    visible = torch.ones_like(scores[0], dtype=torch.bool).tril(len(keys) - len(query))
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).masked_fill(~visible, 0)
    return torch.einsum("hqn,nhd->qhd", weights, values)
