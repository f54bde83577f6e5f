"""Compiling for a GPU without one, with exactly the arguments that a launcher passes.

    kernels = compile_launches(launch, 90)

`launch` is a module-level function that calls real launchers on CPU tensors. It runs in a child
process, where the interpreter is off and each launch compiles its kernel instead of running it.
"""

import importlib.util
import inspect
import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest

from support.sass import wgmma_addresses

# Bytes of shared memory that one block may use.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
CAPABILITIES = [90, *(pytest.param(other, marks=pytest.mark.slow) for other in (80, 100))]
UNDER_SANITIZER = "GRAFT_UNDER_SANITIZER"  # A variable of the environment.


@dataclass(frozen=True)
class Compiled:
    name: str
    registers: int
    stack_bytes: int
    shared_bytes: int
    ptx: str
    spills_in_loops: int  # Loads and stores of local memory.
    sass: str  # Only of a kernel that has a wgmma.

    @property
    def programs_per_sm(self):
        """As far as Hopper's shared memory goes. The driver keeps 1 KiB of it for each."""
        return (SHARED_MEMORY[90] + 1024) // (self.shared_bytes + 1024)


def compile_launches(launch, capability, *arguments):
    if UNDER_SANITIZER in os.environ:
        pytest.skip("it launches nothing that the sanitizer could check")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    job = (inspect.getfile(launch), launch.__name__, capability, arguments)
    with tempfile.NamedTemporaryFile() as result:
        command = [sys.executable, "-P", "-m", "support.aot", result.name]
        subprocess.run(command, input=pickle.dumps(job), env=environment, check=True)
        return [Compiled(*fields) for fields in pickle.load(result)]


def check_warp_specialized(kernels):
    """What can be seen of Fish's kernel for many rows without running it."""
    kernels = [kernel for kernel in kernels if "many_rows" in kernel.name]
    assert kernels
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY[90]
        # It waits for one wgmma while another runs. ptxas may undo that.
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in kernel.sass
        # One thread arrives for its warp group, so all must have finished with the stage.
        uses = r"bar\.sync|cp\.async\.[cm]|[ls][dt]\.shared|wgmma\.wait|\smbarrier\.arrive"
        order = [use.strip() for use in re.findall(uses, kernel.ptx)]
        assert {a for a, b in pairwise(order) if b == "mbarrier.arrive"} == {"bar.sync"}


def check_transposed(kernels, programs_per_sm):
    """The same for DotCache's."""
    kernels = [kernel for kernel in kernels if "many_rows" in kernel.name]
    assert kernels
    for kernel in kernels:
        assert kernel.programs_per_sm >= programs_per_sm
        # Where ptxas cannot follow the registers, it waits after each wgmma.
        assert kernel.sass.count("WARPGROUP.DEPBAR") == kernel.ptx.count("wgmma.wait_group")
        # A loop has 4 products for its sums, and 2 with the rows' terms. Only their stage varies.
        addresses, loops = wgmma_addresses(kernel.sass), kernel.sass.count("64x8x") // 4
        assert loops and addresses.count(None) <= 6 * loops
        assert max(filter(None, addresses)) < kernel.shared_bytes + 1024


def compile_instead_of_running(capability):
    """From now on each launch in this process compiles; returns the list that they join."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device=None):
            return 0

    kernels = []
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel not in kernels:
            kernels.append(kernel)

    # As vLLM's JIT monitor has one. Triton then writes each launch's constants as JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    return kernels


def describe(kernel):
    import triton

    tools, ptx = triton.knobs.nvidia, kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:

        def dump(tool, option):
            return subprocess.check_output([tool.path, option, cubin.name], text=True)

        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = dump(tools.cuobjdump, "--dump-resource-usage")
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        spills = _spills_in_loops(dump(tools.nvdisasm, "-c")) if stack else 0
        sass = dump(tools.cuobjdump, "-sass") if "wgmma" in ptx else ""
    return kernel.name, registers, stack, kernel.metadata.shared, ptx, spills, sass


def _spills_in_loops(code):
    """A loop runs from a label to a later branch back to it."""
    loops = re.findall(r"(?ms)^(\.L_x_\d+):(?=(.*)BRA[^\n]*\(\1\))", code)
    return sum(len(re.findall(r"\b(?:LDL|STL)\b", body)) for _, body in loops)


def _main():
    from vllm_overlay.common import gpu

    path, name, capability, arguments = pickle.load(sys.stdin.buffer)
    kernels = compile_instead_of_running(capability)
    gpu.runs_on_hopper = lambda: False  # A launch names its kernel, whatever GPU this host has.
    spec = importlib.util.spec_from_file_location("launches", path)
    module = sys.modules["launches"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    getattr(module, name)(*arguments)
    Path(sys.argv[1]).write_bytes(pickle.dumps([describe(kernel) for kernel in kernels]))


if __name__ == "__main__":
    _main()
