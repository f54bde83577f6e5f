"""A worker's DotCache layers, with what calibration needs from the modules around them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention

from vllm_overlay.dotcache.backend import DotCacheImpl
from vllm_overlay.dotcache.ops.basis import Rope


@dataclass(frozen=True)
class Layer:
    attention: Attention
    parent: torch.nn.Module  # The model's attention module.
    block: torch.nn.Module  # The decoder layer around that.

    @property
    def name(self) -> str:
        return self.attention.layer_name

    @property
    def impl(self) -> DotCacheImpl:
        return self.attention.impl

    def rope(self) -> Rope | None:
        """On the CPU, where every engine derives the same bits from it."""
        for module in self.parent.children():
            table = getattr(module, "cos_sin_cache", None)
            if (
                isinstance(table, torch.Tensor)
                and table.dim() == 2
                and table.shape[1] <= self.impl.head_size
            ):
                cos, sin = table[: self.impl.longest].cpu().chunk(2, dim=1)
                return Rope(cos, sin, interleaved=not getattr(module, "is_neox_style", True))
        return None

    def signature(self) -> torch.Tensor:
        """The start of the decoder layer's own norms, which no rank shards and none quantises."""
        norms = [
            m for name, m in self.block.named_children() if "norm" in name or name.startswith("ln")
        ]
        parts = [
            p.detach().flatten()[:32].float().cpu() for norm in norms for p in norm.parameters()
        ]
        return torch.cat([torch.zeros(0, device="cpu"), *parts])

    def heads(self, total: int) -> slice:
        """This rank's KV heads among the layer's. With more ranks than heads, ranks share one."""
        first = get_tensor_model_parallel_rank() * total // get_tensor_model_parallel_world_size()
        return slice(first, first + self.impl.num_kv_heads)


def find_layers(*models: torch.nn.Module | None) -> list[Layer]:
    def below(block: torch.nn.Module, parent: torch.nn.Module) -> Iterator[Layer]:
        for child in parent.children():
            if isinstance(getattr(child, "impl", None), DotCacheImpl):
                yield Layer(child, parent, block)
            else:
                yield from below(parent, child)

    found = {
        layer.name: layer for model in models if model is not None for layer in below(model, model)
    }
    return list(found.values())
