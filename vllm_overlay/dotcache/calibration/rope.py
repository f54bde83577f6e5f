"""Finding a layer's RoPE, by what the model's tensors hold and by how its keys behave.

Any tensor that looks like rotary frequencies, or like a table of their cosines and sines, gives
candidates. A prompt of one repeated token then picks among them: every position has the same key
but for its turn, so the right candidate carries each key onto the later ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile

import torch
from torch import nn
from vllm.model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope import (
    Phi3LongRoPEScaledRotaryEmbedding,
)

from vllm_overlay.dotcache.ops.basis import Rope

PROBE_TOKENS = 512
# Distances between the keys that are compared. The long ones tell the slow frequencies apart.
_LAGS = (1, 3, 16, 64, 256)
# A channel's squared error over its square. A wrong turn gives 1 to 4, and rounding under 0.01.
_MISFIT = 0.5


@dataclass(frozen=True, eq=False)
class RopeCandidate:
    name: str  # Calibration files store it.
    source: torch.Tensor  # Frequencies [pairs], or a table [positions, cosines and sines].
    interleaved: bool
    backward: bool

    @property
    def channels(self) -> int:
        return self.source.shape[-1] * (2 if self.source.dim() == 1 else 1)

    def rope(self, length: int) -> Rope:
        """The tables on the CPU, where every engine derives the same bits."""
        if self.source.dim() == 1:
            angles = torch.arange(length, device="cpu")[:, None] * self.source.float().cpu()
            cos, sin = angles.cos(), angles.sin()
        else:
            halves = self.source[:length].cpu().chunk(2, dim=1)
            cos, sin = halves if halves[0][0].any() else halves[::-1]
        return Rope(cos, -sin if self.backward else sin, self.interleaved)


# For keys that do not turn.
NO_ROPE = RopeCandidate("none", torch.zeros(0, device="cpu"), interleaved=False, backward=False)


class RopeCandidates:
    """All the candidates of a model, with the paths of the modules that hold them."""

    def __init__(self, model: nn.Module) -> None:
        by_module = {module: list(_candidates_in(module)) for module in model.modules()}
        named: dict[tuple[RopeCandidate, str], RopeCandidate] = {}
        self._found: list[tuple[list[str], RopeCandidate]] = []
        for path, module in model.named_modules(remove_duplicate=False):
            parts = path.split(".")
            for found in by_module[module]:
                renamed = replace(found, name=f"{parts[-1]}.{found.name}")
                self._found.append((parts, named.setdefault((found, parts[-1]), renamed)))

    def near(self, path: str, head_size: int) -> tuple[RopeCandidate, ...]:
        """The candidates for the layer at that path: the nearest of each name, nearest first."""
        parts = path.split(".")

        def distance(found: tuple[list[str], RopeCandidate]) -> int:
            return -sum(takewhile(bool, map(str.__eq__, found[0], parts)))

        nearest: dict[str, RopeCandidate] = {}
        for _, candidate in sorted(self._found, key=distance):
            if candidate.channels <= head_size:
                nearest.setdefault(candidate.name, candidate)
        return tuple(nearest.values())


def identify(keys: torch.Tensor, candidates: Sequence[RopeCandidate]) -> RopeCandidate | None:
    """The RoPE that explains one token's keys [positions, KV heads, D], if any does."""
    lags = [lag for lag in _LAGS if 2 * lag <= len(keys)]
    if len(lags) < 2:
        return None
    # The last keys, since a recurrent layer or a sink makes the first ones drift.
    keys, count = keys.float(), min(32, len(keys) // 4)
    late = keys[-count:]
    size = late.square().mean((0, 1))
    size = size + 0.05 * size.median() + 1e-6 * size.max()
    if not (keys[-count - lags[-1] :].isfinite().all() and size.all()):
        return None

    def misfits(candidate: RopeCandidate) -> torch.Tensor:
        """The error of each channel at each lag: [lags, D]."""
        rope, errors = candidate.rope(lags[-1] + 1), []
        for lag in lags:
            step = min(lag, len(rope.cos) - 1)
            cos, sin = (t[step].float().expand(count, -1) for t in (rope.cos, rope.sin))
            length = cos.hypot(sin)  # Not 1 under YaRN.
            turned = rope.turn(keys[-count - lag : -lag], cos / length, sin / length)
            errors.append((late - turned).square().mean((0, 1)) / size)
        return torch.stack(errors)

    errors = {candidate: misfits(candidate) for candidate in (NO_ROPE, *candidates)}
    least = min(error.mean() for error in errors.values())
    best = next(c for c, error in errors.items() if error.mean() <= 1.02 * least)
    # Learned positions move the keys too, but slowly.
    reach = 3 if best is NO_ROPE else max(3, len(keys) // 32)
    return best if errors[best][: sum(lag <= reach for lag in lags)].max() < _MISFIT else None


def _candidates_in(module: nn.Module) -> Iterator[RopeCandidate]:
    """A module's candidates. The pairing that vLLM's modules declare comes first."""
    declared = not getattr(module, "is_neox_style", True)
    for attribute, tensor in (dict(module.named_buffers(recurse=False)) | vars(module)).items():
        if not isinstance(tensor, torch.Tensor) or not (
            tensor.is_floating_point() and not tensor.is_meta and _looks_rotary(tensor)
        ):
            continue
        if isinstance(module, Phi3LongRoPEScaledRotaryEmbedding) and module.use_long_rope:
            tensor = tensor[module.original_max_position_embeddings :]  # Past the short table.
        for backward, interleaved in product((False, True), (declared, not declared)):
            name = attribute + " interleaved" * interleaved + " backward" * backward
            yield RopeCandidate(name, tensor, interleaved, backward)


def _looks_rotary(tensor: torch.Tensor) -> bool:
    if tensor.dim() == 1 and 4 <= len(tensor) <= 256:
        values = tensor.float().cpu()
        return bool(0 <= values.min() < values[0] / 50 and values[0] == values.max() <= 1.01)
    if tensor.dim() == 2 and len(tensor) > 1 and tensor.shape[1] in range(8, 513, 2):
        # At position 0 the sines are zero and the cosines alike.
        sines, cosines = sorted(tensor[0].float().cpu().chunk(2), key=lambda half: bool(half.any()))
        return bool(not sines.any() and cosines[0] > 0 and (cosines == cosines[0]).all())
    return False
