"""One launch for several layers or cache groups, whose tensors lie at known offsets."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl


class Stack:
    """The offsets of each entry's tensors from the first entry's.

    Offsets count 16 bytes, which tells the compiler that wide loads are safe.
    """

    def __init__(self, entries: Sequence[Sequence[torch.Tensor]]) -> None:
        offsets = []
        for tensors in entries:
            for tensor, first in zip(tensors, entries[0], strict=True):
                distance, misaligned = divmod(tensor.data_ptr() - first.data_ptr(), 16)
                alike = (tensor.dtype, tensor.stride()) == (first.dtype, first.stride())
                if misaligned or not alike:
                    raise ValueError("Stacked tensors must share dtype, strides and alignment.")
                offsets.append(distance)
        self.offsets = torch.tensor(offsets, dtype=torch.int64, device=first.device)
        self.entries = len(entries)


@triton.jit
def in_entry(first_ptr: tl.tensor, offset_ptr: tl.tensor) -> tl.tensor:
    return first_ptr + tl.load(offset_ptr) * (128 // first_ptr.dtype.element_ty.primitive_bitwidth)
