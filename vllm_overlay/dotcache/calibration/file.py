"""Statistics on disk: a safetensors file with every layer's and every KV head's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch

from vllm_overlay.dotcache.ops.basis import Statistics

FORMAT, VERSION = "graft-dotcache-calibration", 2
REMAKE = (
    "Make it again with vllm-graft dotcache calibrate, adding any flags with which you change the "
    "model or keep layers exact."
)


@dataclass(frozen=True)
class LayerStatistics(Statistics):
    rope: str | None = None  # The name of the candidate that the keys turn by, if one is known.
    kv_heads: int | None = None  # On all ranks together, if these are one rank's.

    @classmethod
    def of(cls, statistics: Statistics) -> Self:
        return cls(**vars(statistics))

    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors by name. Each has the KV heads as its first axis."""
        return {name: t for name, t in vars(self).items() if isinstance(t, torch.Tensor)}

    def of_heads(self, heads: slice) -> Self:
        changes: dict[str, Any] = {name: t[heads] for name, t in self.tensors().items()}
        return replace(self, **changes)

    def is_sound(self) -> bool:
        if not (
            all(t.isfinite().all() for t in self.tensors().values()) and self.key_gain.min() > 0
        ):
            return False
        if self.query_moments is None:
            return True
        if self.query_moments.shape != (*self.key_gain.shape, self.key_gain.shape[-1]):
            return False
        moments = self.query_moments.to(torch.float64, copy=True)
        moments.diagonal(0, 1, 2).mul_(1.0001).add_(1e-30)  # Room for their rounding.
        return not torch.linalg.cholesky_ex(moments).info.any()


@dataclass(frozen=True)
class Calibration:
    model: dict[str, Any]  # What the config says about the model's shape.
    layers: Mapping[str, Statistics]
    # A few weights beside each layer, which tell apart models of one shape.
    signatures: Mapping[str, torch.Tensor]

    def save(self, path: Path) -> None:
        tensors: dict[str, torch.Tensor] = {}
        for name, layer in self.layers.items():
            tensors |= {f"{name}/{f}": t for f, t in LayerStatistics.of(layer).tensors().items()}
            tensors[f"{name}/turns"] = torch.tensor(layer.turns)
            tensors[f"{name}/signature"] = self.signatures[name]
        ropes = {name: LayerStatistics.of(layer).rope for name, layer in self.layers.items()}
        header = json.dumps(
            {"version": VERSION, "model": self.model, "ropes": ropes}, sort_keys=True
        )
        copies = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
        partial = path.with_name(f"{path.name}.partial")
        partial.write_bytes(safetensors.torch.save(copies, {FORMAT: header}))
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[FORMAT])
                if header["version"] not in (1, VERSION):  # The first had no query moments.
                    raise ValueError(
                        f"it has format version {header['version']}, not 1 or {VERSION}"
                    )
                # Copies: the file is mapped, and may be overwritten while a worker lives.
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
                layers, signatures = {}, {}
                for name in sorted({key.rpartition("/")[0] for key in tensors}):
                    fields = ("key_mean", "key_gain", "turns", "signature")
                    mean, gain, turns, signatures[name] = (tensors[f"{name}/{f}"] for f in fields)
                    rope = header.get("ropes", {}).get(name)
                    moments = tensors.get(f"{name}/query_moments")
                    layers[name] = LayerStatistics(
                        mean, gain, bool(turns), rope, query_moments=moments
                    )
                    if not layers[name].is_sound():
                        raise ValueError(f"the statistics of {name} are not finite and positive")
                return cls(header["model"], layers, signatures)
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(
                f"{path} is not a usable DotCache calibration: {error}. {REMAKE}"
            ) from None

    @staticmethod
    def layer_names(path: Path) -> set[str]:
        """From the header alone. A file that `load` would refuse may have none."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                return {key.removesuffix("/turns") for key in file.keys() if "/turns" in key}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError):
            return set()

    def fits(self, name: str, signature: torch.Tensor) -> bool:
        """Whether the weights match, with room for a load in another precision."""
        ours = self.signatures[name]
        return ours.shape == signature.shape and ours.allclose(signature, rtol=0.01, atol=1e-4)

    def check(
        self, path: Path, model: dict[str, Any], signatures: Mapping[str, torch.Tensor]
    ) -> None:
        """Refuse a file that was made for another model."""
        faults = [
            f"its {key} is {self.model.get(key)!r}, not {value!r}"
            for key, value in model.items()
            if self.model.get(key) != value
        ]
        for name, signature in signatures.items():
            if name not in self.signatures:
                faults.append(f"it has no layer {name}")
            elif not self.fits(name, signature):
                faults.append(f"the weights beside {name} differ")
        if faults:
            raise ValueError(
                f"{path} was made for another model: {'; '.join(faults[:3])}. {REMAKE}"
            )
