"""A listener for any change of any parameter.

It compares checksums, since loaders write through `.data` and transports write from outside the
process: neither moves a tensor's version counter.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from vllm_overlay.common.weights.listener import Listener, Verdict
from vllm_overlay.common.weights.worker import add_listener, models

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_RUN_WORDS = 256


def listen(worker: "Worker", callback: Callable[["Worker"], None]) -> None:
    """Have `callback(worker)` run after each change of the target's or the draft's parameters.

    Call this on every rank, during its start-up. All ranks then run the callback together, with
    the KV cache awake and empty, so it may run the model. If it raises, the engine refuses
    requests with that message, and tries again after the next RPC or resume.
    """
    add_listener(worker, _Contents(worker, callback))


class _Contents(Listener):
    def __init__(self, worker: "Worker", callback: Callable[["Worker"], None]) -> None:
        self._callback = callback
        self._accepted = self._seen = _of_worker(worker)
        self._discarded: list[int] | None = None

    def look(self, worker: "Worker") -> Verdict:
        if (now := _of_worker(worker)) == self._discarded:
            return Verdict(blocked=True)  # The real weights are still to come.
        self._seen, self._discarded = now, None
        return Verdict(stale_weights=now != self._accepted)

    def accept(self, worker: "Worker", verdict: Verdict) -> None:
        self._accepted = self._seen

    def rebuild(self, worker: "Worker", verdict: Verdict) -> None:
        if verdict.stale_weights:
            self._callback(worker)

    def after_discard(self, worker: "Worker") -> None:
        now = _of_worker(worker)
        self._discarded = None if now == self._seen else now


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """One for each storage, from a single pass over its bytes on its own device."""
    storages = {(s.device, s.data_ptr()): s for s in _storages(tensors)}
    sums = []
    for storage in storages.values():
        words = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if len(words) % 8 == 0:
            words = words.view(torch.int64)
        runs = words.view(-1, math.gcd(len(words), _RUN_WORDS)).sum(1)
        sums.append(runs.cumsum(0).sum())  # As in Fletcher's checksum, so that order counts.
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def _storages(tensors: Iterable[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor):  # Such as torchao's, which own no bytes.
            yield from _storages(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif not tensor.is_meta and tensor.untyped_storage().nbytes():
            yield tensor.untyped_storage()


def _of_worker(worker: "Worker") -> list[int]:
    return checksums(tensor for model in models(worker) for tensor in model.parameters())
