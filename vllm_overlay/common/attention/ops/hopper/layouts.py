"""The layouts of wgmma's operands, and what else the Gluon kernels all need."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Among the warps of one partition. Triton 3.8 renamed it.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int, dtype: gl.dtype) -> gl.DotOperandLayout:
    """Of the first factor, in registers, of a product with so many columns."""
    width = 32 // dtype.primitive_bitwidth
    parent = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 8 * width])
    return gl.DotOperandLayout(0, parent, width)


@gluon.constexpr_function
def shared_layout(columns: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits)


@gluon.constexpr_function
def plain_layout(rank: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(range(rank))[::-1])


@gluon.jit
def lane() -> gl.tensor:
    """To Triton this is a scalar, but it differs from thread to thread."""
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)
