"""What a decode kernel computes, in plain PyTorch."""

import torch


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    *,
    sliding_window: int = 0,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention of a sequence's last tokens [queries, heads, D] on [length, KV heads, D].

    A sink [heads] is the score of one more token, whose value is zero. A query that sees no token
    gets zeros.
    """
    if sliding_window:
        keys, values = (tokens[-(sliding_window + len(query) - 1) :] for tokens in (keys, values))
    group = query.shape[1] // keys.shape[1]
    keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    scores = torch.einsum("qhd,nhd->hqn", query, keys) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    past = len(keys) - len(query)
    visible = torch.ones_like(scores[0], dtype=torch.bool).tril(past)
    if sliding_window:
        visible = visible.triu(past - sliding_window + 1)
    scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        lse = lse.logaddexp(sinks.to(scores.dtype)[:, None, None])
    weights = (scores - lse).exp().masked_fill(~visible, 0)
    return torch.einsum("hqn,nhd->qhd", weights, values)
