"""A worker's DotCache layers, with what calibration needs from the modules around them."""

from dataclasses import dataclass, replace

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.gpu_worker import Worker

from vllm_overlay.dotcache.backend import DotCacheImpl
from vllm_overlay.dotcache.calibration.rope import RopeCandidate, RopeCandidates
from vllm_overlay.dotcache.ops.basis import Rope


@dataclass(frozen=True)
class CodedLayer:
    attention: Attention
    parent: torch.nn.Module  # The model's attention module.
    block: torch.nn.Module  # The decoder layer around that.
    candidates: tuple[RopeCandidate, ...] = ()  # For its RoPE, the nearest first.
    drafts: bool = False

    @property
    def name(self) -> str:
        return self.attention.layer_name

    @property
    def impl(self) -> DotCacheImpl:
        return self.attention.impl

    def candidate(self, name: str | None) -> RopeCandidate | None:
        """The RoPE of that name, or the nearest: files that name none were made with that one."""
        candidates = self.candidates or RopeCandidates(self.parent).near("", self.impl.head_size)
        return next((c for c in candidates if name in (None, c.name)), None)

    def rope(self) -> Rope | None:
        """The RoPE used for this layer's key statistics. Until it has any, the nearest."""
        candidate = self.candidate(self.impl.rope_name)
        return candidate.rope(self.impl.max_model_len) if candidate else None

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

    def has_shape(self, kv_heads: int, head_size: int) -> bool:
        """Whether this can be a rank's share of such a layer."""
        share = max(1, kv_heads // get_tensor_model_parallel_world_size())
        return (share, head_size) == (self.impl.num_kv_heads, self.impl.head_size)


def find_layers(*models: torch.nn.Module | None) -> list[CodedLayer]:
    found: dict[str, CodedLayer] = {}
    for model in (model for model in models if model is not None):
        candidates = RopeCandidates(model)
        for path, module in model.named_modules():
            if isinstance(getattr(module, "impl", None), DotCacheImpl):
                parts = path.split(".")
                parent, block = (model.get_submodule(".".join(parts[:-up])) for up in (1, 2))
                near = candidates.near(path, module.impl.head_size)
                found.setdefault(module.layer_name, CodedLayer(module, parent, block, near))
    return list(found.values())


def layers_of(worker: Worker) -> list[CodedLayer]:
    """The target's layers, then the drafter's."""
    found = {layer.name: layer for layer in find_layers(worker.get_model())}
    for layer in find_layers(worker.get_draft_model()):
        found.setdefault(layer.name, replace(layer, drafts=True))
    return list(found.values())
