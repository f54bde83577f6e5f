"""The one kernel timer: CUDA graphs and a cold L2 cache."""

import statistics
from collections.abc import Callable, Sequence

import torch

# Cycling through this much data leaves none of a call's input in L2.
COLD_BYTES = 400 * 2**20


def copies_for_cold_cache(bytes_per_call: int, device: torch.device, most: int = 256) -> int:
    """Nothing is timed in Triton's interpreter, so one is enough there."""
    return max(2, min(most, -(-COLD_BYTES // bytes_per_call))) if device.type == "cuda" else 1


def time_us(calls: Sequence[Callable[[], object]], repeats: int = 9) -> float:
    """The median time of one call, from a graph of them all. Give each call its own data."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    # A replay that is queued behind another starts with no launch gap.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [events[i].elapsed_time(events[i + 1]) for i in range(repeats)]
    return statistics.median(times) * 1e3 / len(calls)


def copy_rate_tb_s() -> float:
    """Bytes read plus bytes written by an elementwise kernel. A captured copy_ is slower."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_us([lambda: torch.neg(source, out=target)] * 4) / 1e6
