"""Which statistics each layer gets, at start-up and whenever the weights are replaced.

A calibration file holds while the weights fit it, and other weights are measured. But engines that
must agree measure nothing: what they use depends on the file alone.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from vllm_overlay.dotcache.calibration.file import REMAKE, Calibration, LayerStatistics
from vllm_overlay.dotcache.calibration.layers import CodedLayer
from vllm_overlay.dotcache.calibration.measuring import (
    Observation,
    describe_model,
    observe,
    warn_of_unknown_rope,
)
from vllm_overlay.dotcache.calibration.rope import NO_ROPE, RopeCandidate
from vllm_overlay.dotcache.calibration.sample import sample_tokens
from vllm_overlay.dotcache.config import Options, must_agree
from vllm_overlay.dotcache.ops.basis import Basis, Rope

logger = init_logger(f"vllm.{__name__}")


class Calibrator:
    """Gives one worker's layers their statistics. It holds no layer and no GPU memory."""

    def __init__(self, vllm_config: VllmConfig, layers: Sequence[CodedLayer]) -> None:
        self._path = Options.of(vllm_config).calibration
        self._file = Calibration.load(self._path) if self._path else None
        self._must_agree = must_agree(vllm_config)
        self._has_drafter = vllm_config.speculative_config is not None
        self._is_start_up = True
        self._sample: list[int] | None = None
        self._dummy_load = vllm_config.load_config.load_format == "dummy"
        # The target's layers that the file has not been held against, with their dummy weights.
        self._unchecked = {
            layer.name: layer.signature() if self._dummy_load else None
            for layer in layers
            if not layer.drafts
        }

    @torch.inference_mode()
    def calibrate(self, worker: Worker, layers: Sequence[CodedLayer]) -> str:
        """Write each layer's basis, and say where they came from. No page may be alive."""
        # Every rank must run the prefills or none, so only the config has a say in this.
        file_suffices = self._must_agree or (self._is_start_up and not self._has_drafter)
        seen: dict[str, Observation] = {}
        if self._file is None or not file_suffices:
            self._sample = self._sample or _sample_of_first_rank(worker.vllm_config)
            seen = observe(worker, layers, [self._sample])
        self._check_file(worker.vllm_config, layers)

        origins, measured = Counter[str](), {}
        rope_of = lru_cache(4)(RopeCandidate.rope)  # Layers share a few long tables.
        for layer in layers:
            if statistics := self._from_file(layer):
                origin = f"from {self._path}"
            elif statistics := self._measured(layer, seen.pop(layer.name, None)):
                origin, measured[layer.name] = "measured", statistics
            else:
                origin = "left as they were"
            origins[origin] += 1
            if statistics:
                _install(statistics, layer, worker.device, rope_of)
        if not (self._is_start_up and self._dummy_load):
            warn_of_unknown_rope(measured)
        self._is_start_up = False
        return ", ".join(f"{count} layers {origin}" for origin, count in origins.items())

    @torch.inference_mode()
    def check(self, worker: Worker, layers: Sequence[CodedLayer]) -> None:
        """Hold new weights against the file, in an engine that keeps its statistics."""
        self._check_file(worker.vllm_config, layers)
        for layer in layers:
            self._from_file(layer)

    def _check_file(self, vllm_config: VllmConfig, layers: Sequence[CodedLayer]) -> None:
        """Check the file against each layer's first real weights. Training may move later ones."""
        if self._file is None or self._path is None:
            return
        signatures, arrived = {}, []
        for layer in layers:
            if layer.name in self._unchecked:
                signature, dummy = layer.signature(), self._unchecked[layer.name]
                if dummy is None or not torch.equal(signature, dummy):
                    arrived.append(layer.name)
                else:
                    signature = self._file.signatures.get(layer.name, signature)
                signatures[layer.name] = signature
        self._file.check(self._path, describe_model(vllm_config), signatures)
        for name in arrived:
            del self._unchecked[name]

    def _from_file(self, layer: CodedLayer) -> LayerStatistics | None:
        if self._file is None:
            return None
        whole = self._file.layers.get(layer.name)
        if whole is None or not layer.has_shape(*whole.key_mean.shape):
            if not layer.drafts:
                raise ValueError(f"{self._path} has other heads for {layer.name}. {REMAKE}")
            logger.warning_once(
                "%s lacks this drafter's layers, so they are %s. Add your --speculative-config to "
                "vllm-graft dotcache calibrate to include them.",
                self._path,
                "only rotated, and drafts may be worse" if self._must_agree else "measured here",
                scope="process",
            )
            return None
        if layer.name not in self._unchecked and not self._file.fits(layer.name, layer.signature()):
            logger.warning_once(
                "Some weights differ from those that %s was made for. %s",
                self._path,
                "Engines that share pages must agree, so its statistics stay, and may cost "
                "accuracy. Calibrate again, and restart all engines with the new file."
                if self._must_agree
                else "Their layers are measured again.",
            )
            if not self._must_agree:
                return None
        statistics = LayerStatistics.of(whole)
        if statistics.rope is None and not statistics.turns and (whole.key_gain == 1).all():
            logger.warning_once(
                "%s was made without finding the RoPE of some layers, which costs accuracy. %s",
                self._path,
                REMAKE,
            )
        elif statistics.query_moments is None:
            logger.info_once(
                "%s has format version 1. It still holds, but a new file would round 4-bit keys "
                "more accurately. Pages that were stored under this one need this one.",
                self._path,
            )
        return statistics.of_heads(layer.heads(len(whole.key_mean)))

    def _measured(self, layer: CodedLayer, seen: Observation | None) -> LayerStatistics | None:
        try:
            return seen.statistics(layer) if seen else None
        except ValueError:
            # Dummy weights may overflow, and so may a drafter's that a level-2 sleep discarded.
            if self._is_start_up and not self._dummy_load:
                raise
            logger.warning("The keys of %s are not finite, so its statistics stay.", layer.name)
            return None


def _sample_of_first_rank(vllm_config: VllmConfig) -> list[int]:
    """The first rank's sample. The others may be on hosts without the tokenizer's files."""
    tensor, pipeline = get_tp_group(), get_pp_group()
    is_first = tensor.is_first_rank and pipeline.is_first_rank
    tokens = sample_tokens(vllm_config.model_config) if is_first else None
    return list(pipeline.broadcast_object(tensor.broadcast_object(tokens)))


def _install(
    statistics: LayerStatistics,
    layer: CodedLayer,
    device: torch.device,
    rope_of: Callable[[RopeCandidate, int], Rope],
) -> None:
    candidate, length = layer.candidate(statistics.rope), layer.impl.max_model_len
    if statistics.turns and candidate is None:
        raise ValueError(
            f"The calibration file names a RoPE for {layer.name} that this model lacks. {REMAKE}"
        )
    rope = rope_of(candidate, length) if candidate and statistics.turns else None
    layer.impl.basis(device).copy_(Basis.of(statistics, rope, length))
    layer.impl.rope_name = candidate.name if candidate and statistics.turns else NO_ROPE.name
