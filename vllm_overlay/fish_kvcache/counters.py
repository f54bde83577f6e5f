"""How many batches took the fast path, why the others did not, and what sharing saved.

A batch counts once for each group of layers that share a block table.
"""

from dataclasses import dataclass
from functools import cache

import torch

from vllm_overlay.common.attention.ops.split_kv import ScheduleCounts
from vllm_overlay.common.device_counter import DeviceCounter
from vllm_overlay.fish_kvcache.fallbacks import Reason


@dataclass(frozen=True)
class Counts:
    short_hits: int  # Every sequence of the batch took one pass.
    long_hits: int  # At least one was split.
    fallbacks: dict[str, int]  # By reason; only those that occurred.
    shared_tokens: int = 0  # Cached tokens that a request did not read again.


class Counters:
    def __init__(self) -> None:
        prefix, reasons = "vllm:fish_kvcache_", [reason.name.lower() for reason in Reason]
        text = "Batches on FISH_KVCACHE's fast path."
        hits = DeviceCounter(f"{prefix}hits", text, "path", ["short", "long"])
        text = "Batches that FISH_KVCACHE left to the prefill kernel."
        self.fallbacks = DeviceCounter(f"{prefix}fallbacks", text, "reason", reasons)
        text = "Cached tokens that FISH_KVCACHE did not read again."
        shared = DeviceCounter(f"{prefix}shared_tokens", text)
        self._cells = cells = hits.cells | self.fallbacks.cells | shared.cells
        self.for_scheduler = ScheduleCounts(
            unsplit_batches=cells["short"], split_batches=cells["long"],
            idle_batches=cells["prefill"], shared_tokens=cells[""],
        )  # fmt: skip
        self._at_reset = dict.fromkeys(cells, 0)

    def read(self, reset: bool) -> Counts:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        totals = {label: int(cell) for label, cell in self._cells.items()}
        since = {label: total - self._at_reset[label] for label, total in totals.items()}
        if reset:
            self._at_reset = totals
        fallbacks = {reason: since[reason] for reason in self.fallbacks.cells if since[reason]}
        return Counts(since["short"], since["long"], fallbacks, since[""])


counters = cache(Counters)


def read_counters(worker: object = None, reset: bool = False) -> Counts:
    """This worker's counts since the last reset, which /metrics ignores. Waits for the GPU.

    From outside a worker: `llm.collective_rpc(read_counters, kwargs={"reset": True})`.
    """
    return counters().read(reset)
