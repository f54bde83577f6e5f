"""The trial for `vllm-graft verify`. The refresh has no kernel, so nothing is timed."""

import torch
from torch import nn

from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.scale_refresh.refresh import refresh_host_scales

_LAYERS = 128


class Overwrite(Trial):
    """Layers with vLLM's own scales, whose device copies are then overwritten."""

    def __init__(self, device: torch.device) -> None:
        from vllm.model_executor.layers.attention.attention import set_default_quant_scales

        self.layers = nn.ModuleList(nn.Module() for _ in range(_LAYERS))
        with device:
            for layer in self.layers:
                set_default_quant_scales(layer, register_buffer=True)

    def compare(self) -> list[Gap]:
        places = [(layer, f"_{kind}_scale") for layer in self.layers for kind in "qkv"]
        wanted = torch.rand(len(places), 1) + 0.01
        for (layer, name), value in zip(places, wanted, strict=True):
            getattr(layer, name).fill_(value.item())
        refresh_host_scales(self.layers)
        floats = [[getattr(layer, f"{name}_float")] for layer, name in places]
        tensors = [[vars(layer)["_k_scale_cpu"].item()] for layer in self.layers]
        return [
            Gap.between("host floats", torch.tensor(floats), wanted, 1e-9),
            Gap.between("host tensors", torch.tensor(tensors), wanted[1::3], 1e-9),
        ]


CHECKS = [Check(f"{_LAYERS} overwritten layers", Overwrite)]
