"""What the deployment tests read from each rank, and do to it."""

from dataclasses import asdict

from vllm.compilation.counter import compilation_counter

from harness.weights import WorkerExtension


class RankExtension(WorkerExtension):
    def backends(self):
        layers = self.get_model().modules()
        cached = (layer for layer in layers if hasattr(layer, "get_attn_backend"))
        return {layer.get_attn_backend().get_name() for layer in cached}

    def compilations(self):
        return asdict(compilation_counter)

    def fish_hits(self):
        from vllm_overlay.fish_kvcache.counters import read_counters

        counts = read_counters()
        return counts.short_hits + counts.long_hits

    def keep_parameters(self):
        self.kept = [parameter.data.cpu() for parameter in self.get_model().parameters()]

    def restore_parameters(self):
        for parameter, kept in zip(self.get_model().parameters(), self.kept, strict=True):
            parameter.data.copy_(kept)

    def write_scales(self, value):
        for name, buffer in self.get_model().named_buffers():
            if name.endswith(("._k_scale", "._v_scale")):
                buffer.fill_(value)
