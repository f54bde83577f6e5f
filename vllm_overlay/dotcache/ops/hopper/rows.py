"""A program's query rows outside the loop: their layout, their products and their rotation.

These products are mma.sync's. After a loop full of wgmma, ptxas 12.8 may take another's shared
memory address from a wrong register.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from vllm_overlay.dotcache.ops.half_rotation import is_odd

_RUN = gl.constexpr(32)  # Channels that one product rotates.


@gluon.constexpr_function
def layout(rows: int) -> gl.NVMMADistributedLayout:
    """Of a product [rows, any columns]."""
    return gl.NVMMADistributedLayout([2, 0], [rows // 16, 64 // rows], [16, 8])


@gluon.constexpr_function
def factor(index: int, rows: int, run: int = 2) -> gl.DotOperandLayout:
    """Of that product's first or second factor, in which a thread has runs of so many terms."""
    return gl.DotOperandLayout(index, layout(rows), run)


@gluon.constexpr_function
def with_pairs(rows: int) -> gl.DistributedLinearLayout:
    """Of [rows, 2, 2], where a thread has all of its rows of a product."""
    lanes = [[0, 0, 0], [0, 0, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    warps = [[16, 0, 0], [32, 0, 0]] if rows == 64 else [[0, 0, 0], [16, 0, 0]]
    registers = [[0, 0, 1], [0, 1, 0], [8, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, 2, 2])


@gluon.jit
def columns(COUNT: gl.constexpr, of: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, of))[None, :]


@gluon.jit
def lines(COUNT: gl.constexpr, of: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1, of))[:, None]


@gluon.jit
def times(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    result: gl.constexpr = a.type.layout.parent
    return mma_v2(a, b, gl.zeros([a.shape[0], b.shape[1]], gl.float32, result))


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def log2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.constexpr_function
def rest_of_norm(size: int) -> float:
    """What `hadamard` leaves out. It only divides by a power of two."""
    return 2 ** (size.bit_length() // 2) / size**0.5


@gluon.jit
def hadamard(x: gl.tensor) -> gl.tensor:
    """The transform of a first factor [rows, D] in fp16."""
    N: gl.constexpr = x.shape[0]
    D: gl.constexpr = x.shape[1]
    second: gl.constexpr = factor(1, N, x.type.layout.k_width)
    odd = is_odd(lines(_RUN, second), columns(_RUN, second))
    ENTRY: gl.constexpr = (12 if D == 64 else 11) << 10  # The bits of 1 / 8 or 1 / 16.
    matrix = (odd << 15 | ENTRY).to(gl.int16).to(gl.float16, bitcast=True)
    runs = gl.permute(gl.reshape(x, [N, D // _RUN, _RUN]), (1, 0, 2))
    runs = gl.reshape(runs, [N * D // _RUN, _RUN])
    y = times(gl.convert_layout(runs, x.type.layout, assert_trivial=True), matrix)
    for bit in gl.static_range(3):  # Each thread has the same channels of every run.
        if (_RUN << bit) < D:
            pairs = gl.reshape(y, [D // _RUN >> bit + 1, 2, N * _RUN << bit])
            a, b = gl.split(gl.permute(pairs, (0, 2, 1)))
            y = gl.permute(gl.join(a + b, a - b), (0, 2, 1))
    y = gl.reshape(gl.permute(gl.reshape(y, [D // _RUN, N, _RUN]), (1, 0, 2)), [N, D])
    return gl.convert_layout(y, layout(N), assert_trivial=True)
