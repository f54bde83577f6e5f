"""A draft layer that reads the target's KV cache needs the target's K and V scales."""

import torch
from torch import nn


@torch.no_grad()
def follow_target_scales(draft: nn.Module, target: nn.Module) -> bool:
    """Copy the scales in place, since the drafter's graphs hold the tensors' addresses.

    Returns whether any layer of the draft shares the target's cache.
    """
    owners = {getattr(layer, "layer_name", None): layer for layer in target.modules()}
    shares = False
    for layer in draft.modules():
        name = getattr(layer, "kv_sharing_target_layer_name", None)
        if name is not None and name in owners and hasattr(layer, "_k_scale"):
            for scale in ("_k_scale", "_v_scale"):
                getattr(layer, scale).copy_(getattr(owners[name], scale))
            shares = True
    return shares
