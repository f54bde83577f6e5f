"""A counter that the GPU adds to, so that graph replays count too."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from vllm_overlay.common import metrics


@triton.jit(do_not_specialize_on_alignment=["count_ptr"])
def _increment_kernel(count_ptr: tl.tensor) -> None:
    tl.store(count_ptr, tl.load(count_ptr) + 1)


class DeviceCounter(metrics.Counter):
    """Its `cells` lie in pinned memory, so /metrics needs no copy. It has at most one label."""

    def __init__(
        self, name: str, description: str, label_name: str = "", labels: Sequence[str] = ("",)
    ) -> None:
        super().__init__(name, description, *filter(None, [label_name]))
        self._labels = [(label,) if label_name else () for label in labels]
        size, pinned = len(self._labels), torch.cuda.is_available()
        self._memory = torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self.cells = dict(zip(labels, self._memory.split(1), strict=True))
        metrics.add_source(self._samples)

    def increment(self, label: str) -> None:
        _increment_kernel[(1,)](self.cells[label], num_warps=1)

    def totals(self) -> dict[tuple[str, ...], int]:
        return dict(zip(self._labels, self._memory.tolist(), strict=True))
