"""A listener for any change of any parameter.

It compares checksums, since loaders write through `.data` and transports write from outside the
process: neither moves a tensor's version counter.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from vllm_overlay.common.weights.listener import Listener, UpdateStatus
from vllm_overlay.common.weights.worker import add_listener, digest_of_all_ranks, listeners, models

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_RUN_WORDS = 256


Callback = Callable[["Worker"], None]


def listen(worker: "Worker", callback: Callback) -> None:
    """Have `callback(worker)` run after each change of the target's or the draft's parameters.

    Call this on every rank, during its start-up. All ranks then run the callback together, with
    the KV cache awake and no request in it, so it may run the model and overwrite any block. If it
    raises, the engine refuses requests with that message, and tries again after the next RPC or
    resume.
    """
    _listener(worker).callbacks.append(callback)


def check_with(worker: "Worker", callback: Callback) -> None:
    """Like `listen`, for a callback that only reads the weights. The cache may be asleep."""
    _listener(worker).checks.append(callback)


def start_listening(worker: "Worker", at_start_up: bool) -> str | None:
    """Add the listener, as an RPC. Returns the weights' digest, or None after start-up."""
    _listener(worker, sums_now=at_start_up)
    return digest_of_all_ranks(worker)


def _listener(worker: "Worker", sums_now: bool = True) -> "_Contents":
    for listener in listeners(worker):
        if isinstance(listener, _Contents):
            return listener
    add_listener(worker, new := _Contents(_of_worker(worker) if sums_now else None))
    return new


class _Contents(Listener):
    def __init__(self, sums: list[int] | None) -> None:
        self.callbacks: list[Callback] = []
        self.checks: list[Callback] = []
        self._accepted = self._seen = sums
        self._discarded: list[int] | None = None

    def check(self, worker: "Worker") -> UpdateStatus:
        if (now := _of_worker(worker)) == self._discarded:
            return UpdateStatus(blocked=True)  # The real weights are still to come.
        self._seen, self._discarded = now, None
        if now == self._accepted:
            return UpdateStatus()
        for check in self.checks:
            check(worker)
        return UpdateStatus(stale_weights=bool(self.callbacks))

    def accept(self, worker: "Worker", status: UpdateStatus) -> None:
        self._accepted = self._seen

    def fingerprint(self) -> object:
        return self._seen if self._discarded is None else None

    def rebuild(self, worker: "Worker", status: UpdateStatus) -> None:
        for callback in self.callbacks if status.stale_weights else ():
            callback(worker)

    def after_discard(self, worker: "Worker") -> None:
        now = _of_worker(worker)
        self._discarded = None if now == self._seen else now


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Checksum each storage, in a single pass over its bytes on its own device."""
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
    """Checksum the worker's parameters, less experts that load balancing may move."""
    moves = worker.vllm_config.parallel_config.enable_eplb
    named = (each for model in models(worker) for each in model.named_parameters())
    return checksums(tensor for name, tensor in named if not (moves and ".experts." in name))
