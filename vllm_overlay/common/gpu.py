"""What the kernels' settings depend on."""

from dataclasses import dataclass
from functools import cache

import torch
import triton


@dataclass(frozen=True)
class GpuLimits:
    sms: int  # Streaming multiprocessors.
    shared_bytes: int  # For one block.
    hopper: bool = True


H100 = GpuLimits(132, 227 * 1024)


@cache
def gpu_limits(device: torch.device) -> GpuLimits:
    """On the CPU, where Triton's interpreter runs the kernels, an H100's."""
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return GpuLimits(properties.multi_processor_count, shared_bytes, properties.major == 9)


def runs_on_hopper() -> bool:
    """Whether kernels run on such a GPU, and not in the interpreter."""
    if triton.knobs.runtime.interpret or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability()[0] == 9


@cache
def capability() -> int:
    """Triton's target: 90 for Hopper, and 0 in the interpreter."""
    if triton.knobs.runtime.interpret:
        return 0
    return triton.runtime.driver.active.get_current_target().arch
