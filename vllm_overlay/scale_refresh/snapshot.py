"""The scales of a model at one moment, to tell later what has changed.

A refresh's report cannot tell: a reload has already written the host copies, and the maximum of
per-head scales can stay while a head's scale moves.
"""

import re
from dataclasses import dataclass
from itertools import chain
from typing import Self

from torch import nn

from vllm_overlay.scale_refresh.survey import Key, read_values, survey

_OF_PAGES = re.compile(r"(^|_)(k|v|kv)_scale$")
# By their exact classes: another's subclass may read the floats.
_READ_THE_DEVICE = {
    "FlashAttentionImpl",
    "TritonAttentionImpl",
    "FishKVCacheImpl",
    "FishTritonImpl",
}
# Other models may read the floats in their own code.
PLAIN_MODELS = ("vllm.model_executor.models.", "vllm.models.qwen3_5.")


@dataclass(frozen=True)
class Snapshot:
    in_graphs: dict[Key, object]  # The values that a CUDA graph bakes in.
    on_device: dict[Key, list[float]]

    @property
    def of_pages(self) -> dict[Key, list[float]]:
        """The scales that the bytes in the KV cache are read with."""
        return {key: values for key, values in self.on_device.items() if _OF_PAGES.search(key[1])}

    @classmethod
    def take(cls, model: nn.Module, *, fused_output_quant: bool) -> Self:
        """Read the scales without checking them: dummy weights have a snapshot too."""
        found = survey(model)
        held = _in_graphs if type(model).__module__.startswith(PLAIN_MODELS) else getattr
        in_graphs: dict[Key, object] = {
            key: held(owner, key[1]) for key, owner, _, _ in found.floats
        }
        # A trainer may put a new tensor in a scale's place.
        in_graphs |= {key: s.data_ptr() for key, s in zip(found.keys, found.scales, strict=True)}
        if fused_output_quant:
            # The compiler hands attention the next layer's input scale, as `_o_scale_float`.
            inputs = {
                (module, leaf): tensor
                for name, tensor in chain(model.named_parameters(), model.named_buffers())
                for module, _, leaf in [name.rpartition(".")]
                if leaf.startswith("input_") and "scale" in leaf and not tensor.is_meta
            }
            in_graphs |= zip(inputs, read_values(list(inputs.values())), strict=True)
        return cls(in_graphs, dict(zip(found.keys, read_values(found.scales), strict=True)))


def _in_graphs(owner: nn.Module, name: str) -> object:
    """What a graph holds of one of this module's floats."""
    value, impl = getattr(owner, name), getattr(owner, "impl", None)
    if type(impl).__name__ not in _READ_THE_DEVICE:
        return value
    # FlashAttention 4 gets no tensor for a scale of 1.
    return value == 1 if getattr(impl, "vllm_flash_attn_version", None) == 4 else None
