"""How many batches took the fast path, why the others did not, and what sharing saved.

A batch counts once for each group of layers that share a block table. The GPU does the counting,
so graph replays count too, and it counts into pinned host memory, so /metrics needs no copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from vllm_overlay.common import metrics
from vllm_overlay.fish_kvcache.fallbacks import Reason

_PATHS = ("short", "long")
# PREFILL follows the paths: there the schedule counts a batch that has nothing to decode.
_REASONS = tuple(Reason)
_LABELS = (*_PATHS, *_REASONS, None)


@dataclass(frozen=True)
class Counts:
    short_hits: int  # Every sequence of the batch took one pass.
    long_hits: int  # At least one was split.
    fallbacks: dict[str, int]  # By reason; only those that occurred.
    shared_tokens: int = 0  # Cached tokens that a row did not read again.


@triton.jit(do_not_specialize=["index"])
def _count_kernel(tally_ptr: tl.tensor, index: tl.tensor) -> None:
    tl.store(tally_ptr + index, tl.load(tally_ptr + index) + 1)


class Tally:
    def __init__(self) -> None:
        size = len(_LABELS)
        pinned = torch.cuda.is_available()
        self.totals = torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self.shared_tokens = self.totals[-1:]
        self._at_reset = self._exported = [0] * size

    def count(self, reason: Reason) -> None:
        _count_kernel[(1,)](self.totals, len(_PATHS) + _REASONS.index(reason), num_warps=1)

    def read(self, reset: bool) -> Counts:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        totals = self.totals.tolist()
        short, long, *misses, shared = (
            now - then for now, then in zip(totals, self._at_reset, strict=True)
        )
        if reset:
            self._at_reset = totals
        pairs = zip(_REASONS, misses, strict=True)
        fallbacks = {reason.name.lower(): count for reason, count in pairs if count}
        return Counts(short, long, fallbacks, shared)

    def samples(self) -> Iterator[metrics.Sample]:
        before, self._exported = self._exported, self.totals.tolist()
        for label, now, then in zip(_LABELS, self._exported, before, strict=True):
            if now == then:
                continue
            if label is None:
                name, text = "shared_tokens", "Cached tokens that FISH_KVCACHE did not read again."
                labels = {}
            elif isinstance(label, Reason):
                name, text = "fallbacks", "Batches that FISH_KVCACHE left to the prefill kernel."
                labels = {"reason": label.name.lower()}
            else:
                name, text = "hits", "Batches on FISH_KVCACHE's fast path."
                labels = {"path": str(label)}
            yield metrics.Sample(f"vllm:fish_kvcache_{name}", text, "counter", labels, now - then)


@cache
def process_tally() -> Tally:
    tally = Tally()
    metrics.add_source(tally.samples)
    return tally


def read_counters(worker: object = None, reset: bool = False) -> Counts:
    """This worker's counts since the last reset, which /metrics ignores. Waits for the GPU.

    From outside a worker: `llm.collective_rpc(read_counters, kwargs={"reset": True})`.
    """
    return process_tally().read(reset)
