"""What Triton's interpreter lacks. This uses private names, so test_interpreter.py watches it."""

import dataclasses
import types
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter, jit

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
    """It rounds narrow floats wrongly and multiplies bf16 as integers. Torch does both instead."""
    dot = interpreter.InterpreterBuilder.create_dot
    binary_op = interpreter.InterpreterBuilder.binary_op

    def widened_op(self, a, b, *rest):
        result = binary_op(self, _widened(a), _widened(b), *rest)
        if a.dtype.scalar != tl.bfloat16 or result.data.dtype != np.float32:
            return result
        data = _convert_float(result.data, tl.float32, tl.bfloat16, None)
        return interpreter.TensorHandle(data, tl.bfloat16)

    interpreter._convert_float = _convert_float
    interpreter.InterpreterBuilder.binary_op = widened_op
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, _widened(a), _widened(b), *rest
    )
    _skip_needless_work()


def _skip_needless_work():
    """This speeds up our kernels, which call many small functions.

    At each such call the interpreter patches `tl` again. It also computes overflow checks whose
    assertions it then drops.
    """
    patch_lang, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None  # Only the launch, which comes first, keeps the result.
        patched.add(function.__module__)
        return patch_lang(function)

    def launch_anew(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


@cache
def _binder(kernel):
    compiled = jit.JITFunction(kernel.fn, **kernel.kwargs)
    hopper = make_backend(GPUTarget("cuda", 90, 32))
    return jit.create_function_from_signature(compiled.signature, compiled.params, hopper)


def report_compilations():
    """Call Triton's hook wherever a GPU would compile: at each new specialization of a kernel."""
    run, seen = interpreter.InterpretedFunction.run, set()

    def watched(kernel, *arguments, grid, warmup, **keywords):
        _, specialization, options = _binder(kernel)(*arguments, **keywords)
        if (key := (kernel, repr(specialization), repr(options))) not in seen:
            seen.add(key)
            if hook := knobs.runtime.jit_post_compile_hook:
                hook(fn=types.SimpleNamespace(name=kernel.__name__))
        return run(kernel, *arguments, grid=grid, warmup=warmup, **keywords)

    interpreter.InterpretedFunction.run = watched
