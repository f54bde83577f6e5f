"""What the deployment tests read from each rank, and do to it."""

from dataclasses import asdict

import torch
from torch._dynamo.utils import counters
from vllm.compilation.counter import compilation_counter

from support.weight_updates import Writer


class RankExtension(Writer):
    def backends(self):
        layers = self.get_model().modules()
        cached = (layer for layer in layers if hasattr(layer, "get_attn_backend"))
        return {layer.get_attn_backend().get_name() for layer in cached}

    def compilations(self):
        """vLLM's counts, and those of Inductor's own cache."""
        inductor = {name: counters["inductor"][f"fxgraph_cache_{name}"] for name in ("hit", "miss")}
        return asdict(compilation_counter) | inductor

    def has_kept_tensors(self):
        tensors = self.get_model().state_dict().items()
        return all(torch.equal(tensor, self.kept[name]) for name, tensor in tensors)

    def fish_hits(self):
        from vllm_overlay.fish_kvcache.counters import read_counters

        counts = read_counters()
        return counts.short_hits + counts.long_hits

    def write_scales(self, value):
        for name in ("_k_scale", "_v_scale"):
            self.write_scale(name, value)

    def memory_in_use(self):
        """PyTorch's allocated and reserved bytes, without the cached blocks that it can free."""
        torch.cuda.empty_cache()
        return self.memory()
