"""The slots in which requests keep their records: a ring, or else room for one step."""

from typing import Any, TypeVar

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_overlay.recoverssm.config import why_pages_must_be_current
from vllm_overlay.recoverssm.ops import layout
from vllm_overlay.recoverssm.ops.tensors import Records, RecordSpec

logger = init_logger(f"vllm.{__name__}")

BUDGET = 0.07  # Of the KV cache's memory.
# Records come before profiling, so this stands in for the activations and graphs that it will find.
_UNPROFILED_BYTES = 4 * 2**30
_Commit = TypeVar("_Commit")


class Slots:
    """A worker's records, by layer name. Made after loading, so that profiling counts them."""

    def __init__(
        self, specs: dict[str, RecordSpec], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        self._specs, self.max_query_len = specs, vllm_config.num_speculative_tokens + 1
        self._record_bytes = sum(spec.record_bytes for spec in specs.values())
        self.records: dict[str, Records] = {}
        max_num_seqs = vllm_config.scheduler_config.max_num_seqs
        self.folded = torch.empty(max_num_seqs, dtype=torch.int32, device=device)
        self._requests = np.zeros((max_num_seqs, layout.COLUMNS), np.int32)  # By vLLM's index.
        self._slot_of: dict[str, int] = {}
        self._step: np.ndarray | None = None
        self._leader: Any = None
        self._budget = float("inf")
        if specs and (room := _cache_bytes(vllm_config, device)) is not None:
            given = vllm_config.cache_config.kv_cache_memory_bytes
            likely = given or max(room - _UNPROFILED_BYTES, room / 2)
            self._budget = BUDGET * likely / self._record_bytes
            # A request takes a page of each layer, and vLLM pads all pages to one size.
            layers = vllm_config.model_config.get_num_layers(vllm_config.parallel_config)
            page = max(spec.state_bytes for spec in specs.values())
            max_num_seqs = min(max_num_seqs, 1 + int(room) // (layers * page))
        if reason := why_pages_must_be_current(vllm_config):
            logger.info("RecoverSSM folds its records at every step, because %s.", reason)
            self._budget = 0
        self._allocate(max_num_seqs)

    def reserve(self, requests: int) -> None:
        """Grow to as many requests as the cache can hold. Call it before graphs are captured."""
        if (requests := min(requests, len(self._requests))) > self.pool.requests:
            self._allocate(requests)

    def add(self, request_id: str, index: int, *, may_defer: bool, read_only: bool = False) -> None:
        """Give the request a slot. A `read_only` one writes no block, and needs none of its own."""
        if read_only:
            self._requests[index] = self._folding_every_step(self._table[0])
            return
        preferred = (self._free_rings, self._free_others)[:: 1 if may_defer else -1]
        if not (free := preferred[0] or preferred[1]):
            raise RuntimeError(
                f"RecoverSSM has records for {self.pool.requests} requests, and more are running. "
                f"Set --max-num-seqs {self.pool.requests}."
            )
        row = self._table[self._slot_of.setdefault(request_id, free.pop())]
        self._requests[index] = row if may_defer else self._folding_every_step(row)

    def remove(self, request_id: str) -> None:
        """Free the request's slot. Nothing is folded, since its blocks may have a new owner."""
        if (slot := self._slot_of.pop(request_id, None)) is not None:
            (self._free_rings if slot < self.pool.rings else self._free_others).append(slot)

    def begin_step(self, indices: np.ndarray, is_prefilling: np.ndarray) -> None:
        """Take the batch's rows. One in its prompt folds all: its page may be read next."""
        self._step, self._leader = self._requests[indices], None
        self._step[is_prefilling, layout.INTERVAL] = 1
        self._step[is_prefilling, layout.HAS_PENDING] = 0
        self._requests[indices, layout.HAS_PENDING] = self._step[:, layout.INTERVAL] > 1

    def end_step(self) -> None:
        self._step = self._leader = None

    def leader_of(self, commit: _Commit) -> _Commit:
        """Return the step's first commit. In a dummy batch, each one leads itself."""
        if self._step is not None:
            self._leader = self._leader or commit
        return self._leader or commit

    def rows(self, count: int) -> np.ndarray:
        """Make the table for `fill_layout`. A dummy batch has no pending records."""
        if self._step is None:
            return self._folding_every_step(self._table[np.arange(count) % len(self._table)])
        table = np.zeros((count, layout.COLUMNS), dtype=np.int32)
        table[: len(self._step)] = self._step
        return table

    @staticmethod
    def _folding_every_step(rows: np.ndarray) -> np.ndarray:
        rows = rows.copy()
        rows[..., layout.INTERVAL] = 1
        return rows

    def _allocate(self, requests: int) -> None:
        assert not self._slot_of
        pool = layout.RecordPool.within(self._budget, requests, self.max_query_len)
        self.pool, self._table = pool, pool.table()
        self._free_rings = [*range(pool.rings)][::-1]
        self._free_others = [*range(pool.rings, pool.requests)][::-1]
        for name, spec in self._specs.items():
            self.records[name] = spec.allocate(pool.records, pool.max_query_len, self.folded.device)
        self.bytes = pool.records * self._record_bytes
        logger.info(
            "Recurrent layers verify with RecoverSSM. Records for %d requests, %d of them with a "
            "ring, take %.0f MiB.", pool.requests, pool.rings, self.bytes / 2**20,
        )  # fmt: skip


def _cache_bytes(vllm_config: VllmConfig, device: torch.device) -> float | None:
    """An upper bound on the KV cache's size. None where that does not follow from memory."""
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
