"""Triton's interpreter rounds narrow floats wrongly and multiplies bf16 as integers.

This routes both through torch. It uses private names, so test_interpreter.py watches it.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TORCH_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


def _convert_float(values, source, target, rounding_mode):
    raw = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8))
    converted = raw.view(_TORCH_TYPES[source]).float().to(_TORCH_TYPES[target])
    bits = converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}")
    return bits.reshape(np.shape(values))


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    data = _convert_float(handle.data, tl.bfloat16, tl.float32, None).view(np.float32)
    return interpreter.TensorHandle(data, tl.float32)


def mend():
    dot = interpreter.InterpreterBuilder.create_dot
    interpreter._convert_float = _convert_float
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, _widened(a), _widened(b), *rest
    )
