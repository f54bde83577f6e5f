"""MLA decode in plain PyTorch."""

import torch


def attend(query: torch.Tensor, tokens: torch.Tensor, latent: int, scale: float) -> torch.Tensor:
    """One request's output [queries, heads, latent], in float32.

    `query` is [queries, heads, latent + rope] and `tokens` is [length, latent + rope]. A token is
    the key of every head, and its latent is their value. The queries are the last tokens.
    """
    query, tokens = query.float(), tokens.float()
    position = torch.arange(len(tokens), device=tokens.device)
    hidden = position > position[-len(query) :, None, None]
    scores = (query @ tokens.T * scale).masked_fill(hidden, -torch.inf)
    return scores.softmax(dim=-1) @ tokens[:, :latent]
