"""The slots in which requests keep their records: a ring, or else room for one step."""

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_overlay.recoverssm.config import why_pages_must_be_current
from vllm_overlay.recoverssm.ending import Ending
from vllm_overlay.recoverssm.ops import layout
from vllm_overlay.recoverssm.ops.tensors import ENDING_COLUMNS, ConvSpec, Records, RecordSpec

logger = init_logger(f"vllm.{__name__}")

BUDGET = 0.07  # Of the KV cache's memory.
# Records come before profiling, so this stands in for the activations and graphs that it will find.
_UNPROFILED_BYTES = 4 * 2**30


class Slots:
    """A worker's records, by layer name. Made after loading, so that profiling counts them."""

    def __init__(
        self,
        specs: dict[str, RecordSpec],
        convs: dict[str, ConvSpec],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        self._specs, self.max_query_len = specs, vllm_config.num_speculative_tokens + 1
        self._record_bytes = sum(spec.record_bytes for spec in specs.values())
        # A pipeline's earlier ranks commit before they know the sampled tokens.
        has_one_stage = vllm_config.parallel_config.pipeline_parallel_size == 1
        caching = vllm_config.cache_config.enable_prefix_caching
        self._convs = convs if specs and caching and has_one_stage else {}
        self.records: dict[str, Records] = {}
        self.saved_conv_states: dict[str, torch.Tensor] = {}
        self.allocations = 0
        self.keeps_end_states = False  # If so, the rings are for requests with an `Ending`.
        max_num_seqs = vllm_config.scheduler_config.max_num_seqs
        self.folded = torch.empty(max_num_seqs, dtype=torch.int32, device=device)
        self._requests = np.zeros((max_num_seqs, layout.COLUMNS), np.int32)  # By vLLM's index.
        self._endings = np.full((max_num_seqs, ENDING_COLUMNS), -1, np.int32)
        self._endings_on_device: torch.Tensor | None = None
        self._places: dict[str, tuple[int, int]] = {}  # Each request's slot and index.
        self._step: np.ndarray | None = None
        self._budget = float("inf") if specs else 0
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

    def add(
        self,
        request_id: str,
        index: int,
        *,
        may_defer: bool,
        ending: Ending | None = None,
        read_only: bool = False,
    ) -> None:
        """Give the request a slot. A `read_only` one writes no block, and needs none of its own."""
        may_defer &= bool(ending) or not self.keeps_end_states
        if read_only:
            self._place(index, 0, may_defer=False)
            return
        if not (self._free_rings or self._free_others):
            raise RuntimeError(
                f"RecoverSSM has records for {self.pool.requests} requests, and more are running. "
                f"Set --max-num-seqs {self.pool.requests}."
            )
        if ending and not self._free_rings:
            self._vacate_a_ring()
        preferred = (self._free_rings, self._free_others)[:: 1 if may_defer else -1]
        slot = (preferred[0] or preferred[1]).pop()
        self._places[request_id] = slot, index
        self._place(index, slot, may_defer=may_defer)
        if ending:
            self._endings[index], self._endings_on_device = [slot, *ending.columns()], None

    def _place(self, index: int, slot: int, *, may_defer: bool) -> None:
        row = self._requests[index]
        row[:] = self._table[slot]
        row[[layout.INDEX, layout.INTERVAL]] = index, row[layout.INTERVAL] if may_defer else 1

    def _vacate_a_ring(self) -> None:
        """Move a request that folds at every step, and so has no records waiting, off its ring."""
        name, (slot, index) = next(
            (name, place)
            for name, place in self._places.items()
            if place[0] < self.pool.rings and self._requests[place[1], layout.INTERVAL] == 1
        )
        self._places[name] = self._free_others.pop(), index
        self._place(index, self._places[name][0], may_defer=False)
        self._free_rings.append(slot)

    def remove(self, request_id: str) -> None:
        """Free the request's slot. Nothing is folded, since its blocks may have a new owner."""
        if (place := self._places.pop(request_id, None)) is not None:
            (self._free_rings if place[0] < self.pool.rings else self._free_others).append(place[0])

    def endings(self) -> torch.Tensor | None:
        """Return `Progress.endings`, which is read only for requests with a ring."""
        if not self.saved_conv_states:
            return None
        if self._endings_on_device is None:
            self._endings_on_device = async_tensor_h2d(
                self._endings, device=self.folded.device, dtype=torch.int32
            )
        return self._endings_on_device

    def begin_step(self, indices: np.ndarray, is_prefilling: np.ndarray) -> None:
        """Take the batch's rows. One in its prompt folds all: its page may be read next."""
        self._step = self._requests[indices]
        self._step[is_prefilling, layout.INTERVAL] = 1
        self._step[is_prefilling, layout.HAS_PENDING] = 0
        self._step[:, layout.IN_PROMPT] = is_prefilling
        self._requests[indices, layout.HAS_PENDING] = self._step[:, layout.INTERVAL] > 1

    def end_step(self) -> None:
        self._step = None

    @property
    def is_in_a_step(self) -> bool:
        return self._step is not None

    def rows(self, count: int, groups: int) -> np.ndarray:
        """Make the table for `fill_layouts`. A dummy batch has no pending records."""
        table = np.zeros((count, layout.COLUMNS + groups), dtype=np.int32)
        if self._step is None:
            table[:, : layout.COLUMNS] = self._table[np.arange(count) % len(self._table)]
            table[:, [layout.INDEX, layout.INTERVAL]] = -1, 1
        else:
            table[: len(self._step), : layout.COLUMNS] = self._step
            table[len(self._step) :, layout.INDEX] = -1
            table[len(self._step) :, [layout.SIZE, layout.INTERVAL]] = 1
        return table

    def _allocate(self, requests: int) -> None:
        assert not self._places
        conv_bytes = sum(conv.state_bytes for conv in self._convs.values())
        extra = conv_bytes and conv_bytes / self._record_bytes
        pool = layout.RecordPool.within(self._budget, requests, self.max_query_len, extra)
        self.allocations += 1
        self.pool, self._table = pool, pool.table()
        self._free_rings = [*range(pool.rings)][::-1]
        self._free_others = [*range(pool.rings, pool.requests)][::-1]
        for name, spec in self._specs.items():
            self.records[name] = spec.allocate(pool.records, pool.max_query_len, self.folded.device)
        self.saved_conv_states = {
            name: conv.allocate(pool.rings, self.folded.device)
            for name, conv in self._convs.items()
            if pool.rings
        }
        self.bytes = pool.records * self._record_bytes + pool.rings * conv_bytes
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
