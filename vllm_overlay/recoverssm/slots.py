"""Where each request keeps its records: in a ring, or else in room for one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_overlay.recoverssm.config import why_pages_must_be_current
from vllm_overlay.recoverssm.ops import batch, rings

if TYPE_CHECKING:
    from vllm_overlay.recoverssm.gdn_layer import RecoverSSMGatedDeltaNet
    from vllm_overlay.recoverssm.step import Step

logger = init_logger(f"vllm.{__name__}")

BUDGET = 0.07  # Of the KV cache's memory.
# Records come before profiling, so this stands in for the activations and graphs that it will find.
_UNPROFILED_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Pool:
    """The first `rings` of the `requests` slots are rings."""

    requests: int
    rings: int
    window: int

    @classmethod
    def within(cls, budget: float, requests: int, window: int) -> Self:
        """As many rings as a budget of so many records allows."""
        spare = max(0.0, budget - requests * window) / (rings.INTERVAL - 1)
        return cls(requests, int(min(requests, spare)), window)

    @property
    def records(self) -> int:
        return self.requests * self.window + self.rings * (rings.INTERVAL - 1)

    def table(self) -> np.ndarray:
        """Each slot's row for `plan_batch`."""
        is_ring = np.arange(self.requests) < self.rings
        table = np.zeros((self.requests, batch.COLUMNS), dtype=np.int32)
        table[:, batch.SLOT] = np.arange(self.requests)
        table[:, batch.INTERVAL] = np.where(is_ring, rings.INTERVAL, 1)
        table[:, batch.SIZE] = table[:, batch.INTERVAL] - 1 + self.window
        table[:, batch.BASE] = table[:, batch.SIZE].cumsum() - table[:, batch.SIZE]
        return table


class Slots:
    """One for a worker's GDN layers. Made once the weights are loaded, so profiling counts it."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self._config, self._layers = vllm_config, _gdn_layers(vllm_config)
        most = vllm_config.scheduler_config.max_num_seqs
        self.folded = torch.empty(most, dtype=torch.int32, device=device)
        self._requests = np.zeros((most, batch.COLUMNS), dtype=np.int32)  # By vLLM's index.
        self._slot_of: dict[str, int] = {}
        self._step: np.ndarray | None = None
        self._leader: Step | None = None
        self._budget = float("inf")
        if (room := _cache_bytes(vllm_config, device)) is not None:
            first = self._layers[0]
            state = prod(first.get_state_shape()[1]) * first.get_state_dtype()[1].itemsize
            given = vllm_config.cache_config.kv_cache_memory_bytes
            likely = given or max(room - _UNPROFILED_BYTES, room / 2)
            self._budget = BUDGET * likely / sum(layer.record_bytes for layer in self._layers)
            # A request takes a page of each layer, and vLLM pads all pages to one size.
            layers = vllm_config.model_config.get_num_layers(vllm_config.parallel_config)
            most = min(most, 1 + int(room) // (layers * state))
        if reason := why_pages_must_be_current(vllm_config):
            logger.info("RecoverSSM folds its records at every step, because %s.", reason)
            self._budget = 0
        self._allocate(most)
        for layer in self._layers:
            layer.slots = self

    @classmethod
    def of(cls, vllm_config: VllmConfig, device: torch.device) -> "Slots":
        return _gdn_layers(vllm_config)[0].slots or cls(vllm_config, device)

    def hold(self, requests: int) -> None:
        """Before graphs are captured: the cache exists, and so many requests can run in it."""
        if (requests := min(requests, len(self._requests))) > self.pool.requests:
            self._allocate(requests)

    def add(self, request_id: str, index: int, *, may_wait: bool, shares: bool = False) -> None:
        """With `shares`, the request writes no block, and needs no slot of its own."""
        if shares:
            self._requests[index] = self._without_waiting(self._table[0])
            return
        preferred = (self._free_rings, self._free_others)[:: 1 if may_wait else -1]
        if not (free := preferred[0] or preferred[1]):
            raise RuntimeError(
                f"RecoverSSM has records for {self.pool.requests} requests, and more are running. "
                f"Set --max-num-seqs {self.pool.requests}."
            )
        row = self._table[self._slot_of.setdefault(request_id, free.pop())]
        self._requests[index] = row if may_wait else self._without_waiting(row)

    def remove(self, request_id: str) -> None:
        """Its waiting records are dropped, never folded: its blocks may have a new owner."""
        if (slot := self._slot_of.pop(request_id, None)) is not None:
            (self._free_rings if slot < self.pool.rings else self._free_others).append(slot)

    def begin_step(self, indices: np.ndarray, in_prompt: np.ndarray) -> None:
        """A row in its prompt folds everything: a prefill or a connector may read its page next."""
        self._step, self._leader = self._requests[indices], None
        self._step[in_prompt, batch.INTERVAL] = 1
        self._step[in_prompt, batch.WAITS] = 0
        self._requests[indices, batch.WAITS] = self._step[:, batch.INTERVAL] > 1

    def end_step(self) -> None:
        self._step = self._leader = None

    def leader_of(self, step: "Step") -> "Step":
        """The first GDN group's part in this step. A dummy batch's groups lead themselves."""
        if self._step is not None:
            self._leader = self._leader or step
        return self._leader or step

    def rows(self, count: int) -> np.ndarray:
        """A new table for `plan_batch`. A dummy batch has no requests, so nothing waits in it."""
        if self._step is None:
            return self._without_waiting(self._table[np.arange(count) % len(self._table)])
        table = np.zeros((count, batch.COLUMNS), dtype=np.int32)
        table[: len(self._step)] = self._step
        return table

    @staticmethod
    def _without_waiting(rows: np.ndarray) -> np.ndarray:
        rows = rows.copy()
        rows[..., batch.INTERVAL] = 1
        return rows

    def _allocate(self, requests: int) -> None:
        assert not self._slot_of
        pool = Pool.within(self._budget, requests, self._config.num_speculative_tokens + 1)
        self.pool, self._table = pool, pool.table()
        self._free_rings = [*range(pool.rings)][::-1]
        self._free_others = [*range(pool.rings, pool.requests)][::-1]
        for layer in self._layers:
            layer.allocate_records(-(-pool.records // pool.window), self.folded.device)
        self.bytes = pool.records * sum(layer.record_bytes for layer in self._layers)
        logger.info(
            "GDN layers verify with RecoverSSM. Records for %d requests, %d of them with a ring, "
            "take %.0f MiB.", pool.requests, pool.rings, self.bytes / 2**20,
        )  # fmt: skip


def _gdn_layers(vllm_config: VllmConfig) -> Sequence["RecoverSSMGatedDeltaNet"]:
    layers = vllm_config.compilation_config.static_forward_context.values()
    if ours := [layer for layer in layers if hasattr(layer, "allocate_records")]:
        return ours
    raise ValueError(
        f"RecoverSSM needs Qwen's GDN layers, and {vllm_config.model_config.architecture} has "
        "none. Leave out --use-replayssm."
    )


def _cache_bytes(vllm_config: VllmConfig, device: torch.device) -> float | None:
    """No less than the KV cache will get. None where its size does not follow from memory."""
    cache = vllm_config.cache_config
    if cache.num_gpu_blocks_override is not None:
        return None
    if cache.kv_cache_memory_bytes:
        return cache.kv_cache_memory_bytes
    if device.type == "cpu":
        return None
    # Through the platform, which under `vllm-graft plan` describes a card.
    free, total = current_platform.mem_get_info(device)
    # Other processes may hold a part of the card.
    ours = free + current_platform.memory_reserved(device)
    allowed = min(cache.resolved_gpu_memory_utilization * total, ours)
    return max(0.0, allowed - current_platform.memory_allocated(device))
