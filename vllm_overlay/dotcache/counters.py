"""The cached tokens that decode rows did not read again, because they share a prefix.

The GPU counts, so graph replays count too. It counts into pinned host memory, so /metrics needs no
copy. A token counts once for each group of layers that share a block table.
"""

from collections.abc import Iterator
from functools import cache

import torch

from vllm_overlay.common import metrics


class SharedTokens:
    def __init__(self) -> None:
        pinned = torch.cuda.is_available()
        self.count = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._exported = 0

    def samples(self) -> Iterator[metrics.Sample]:
        before, self._exported = self._exported, int(self.count)
        if increase := self._exported - before:
            text = "Cached tokens that DotCache did not read again."
            yield metrics.Sample("vllm:dotcache_shared_tokens", text, "counter", {}, increase)


@cache
def shared_tokens() -> SharedTokens:
    """This process's."""
    counter = SharedTokens()
    metrics.add_source(counter.samples)
    return counter
