"""What the kernels share. They hold vectors as four quarters, each [D / 4, vectors].

A quarter is what one mask takes from a run of words, and the Hadamard matrix of size D is that of
size 4 across quarters times that of size D / 4 within each.
"""

import triton
import triton.language as tl

from vllm_overlay.dotcache.ops import format

GROUP_TOKENS = tl.constexpr(format.GROUP_TOKENS)
MEAN_SPAN = tl.constexpr(format.MEAN_SPAN)
SHARE_ZERO = tl.constexpr(format.SHARE_ZERO)
SHARE_STEPS = tl.constexpr(format.SHARE_STEPS)


@triton.jit
def _sign(bits: tl.tensor) -> tl.tensor:
    """-1 for a byte with an odd count of ones, else 1."""
    bits ^= bits >> 4
    bits ^= bits >> 2
    return (1 - 2 * ((bits ^ bits >> 1) & 1)).to(tl.float32)


@triton.jit
def _scramble(x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor) -> tuple[tl.tensor, ...]:
    Q: tl.constexpr = x0.shape[0]
    c0 = tl.arange(0, Q)[:, None]
    c1, c2, c3 = c0 + Q, c0 + 2 * Q, c0 + 3 * Q
    return (
        x0 * _sign(c0 & c0 >> 1),
        x1 * _sign(c1 & c1 >> 1),
        x2 * _sign(c2 & c2 >> 1),
        x3 * _sign(c3 & c3 >> 1),
    )


@triton.jit
def _times(matrix: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The product to fp32's accuracy. Two tf32 terms hold x, and the matrix is exact in one."""
    high = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    low = tl.dot(matrix, x - high, input_precision="tf32")
    return tl.dot(matrix, high, low, input_precision="tf32")


@triton.jit
def _hadamard(x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor) -> tuple[tl.tensor, ...]:
    Q: tl.constexpr = x0.shape[0]
    matrix = _sign(tl.arange(0, Q)[:, None] & tl.arange(0, Q)[None, :])
    a, b, c, d = x0 + x1, x0 - x1, x2 + x3, x2 - x3
    NORM: tl.constexpr = (4 * Q) ** -0.5
    return (
        _times(matrix, a + c) * NORM,
        _times(matrix, b + d) * NORM,
        _times(matrix, a - c) * NORM,
        _times(matrix, b - d) * NORM,
    )


@triton.jit
def rotate(x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor) -> tuple[tl.tensor, ...]:
    x0, x1, x2, x3 = _scramble(x0, x1, x2, x3)
    return _hadamard(x0, x1, x2, x3)


@triton.jit
def rotate_back(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor
) -> tuple[tl.tensor, ...]:
    x0, x1, x2, x3 = _hadamard(x0, x1, x2, x3)
    return _scramble(x0, x1, x2, x3)


@triton.jit
def load(x_ptrs: tl.tensor, mask: tl.tensor, Q: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Load as fp32, from a pointer to each vector."""
    x_ptrs, mask = x_ptrs[None, :] + tl.arange(0, Q)[:, None], mask[None, :]
    return (
        tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32),
        tl.load(x_ptrs + Q, mask=mask, other=0.0).to(tl.float32),
        tl.load(x_ptrs + 2 * Q, mask=mask, other=0.0).to(tl.float32),
        tl.load(x_ptrs + 3 * Q, mask=mask, other=0.0).to(tl.float32),
    )


@triton.jit
def store(
    x_ptrs: tl.tensor, mask: tl.tensor, x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor
) -> None:
    Q: tl.constexpr = x0.shape[0]
    x_ptrs, mask = x_ptrs[None, :] + tl.arange(0, Q)[:, None], mask[None, :]
    tl.store(x_ptrs, x0, mask=mask)
    tl.store(x_ptrs + Q, x1, mask=mask)
    tl.store(x_ptrs + 2 * Q, x2, mask=mask)
    tl.store(x_ptrs + 3 * Q, x3, mask=mask)


@triton.jit
def load_one(x_ptr: tl.tensor, Q: tl.constexpr) -> tuple[tl.tensor, ...]:
    x_ptrs = x_ptr + tl.arange(0, Q)[:, None]
    return tl.load(x_ptrs), tl.load(x_ptrs + Q), tl.load(x_ptrs + 2 * Q), tl.load(x_ptrs + 3 * Q)


@triton.jit
def join(x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor) -> tl.tensor:
    """Join the quarters to [vectors, D]."""
    stacked = tl.permute(tl.join(tl.join(x0, x2), tl.join(x1, x3)), (1, 2, 3, 0))
    return tl.reshape(stacked, (x0.shape[1], 4 * x0.shape[0]))


@triton.jit
def saturate(x: tl.tensor, out_ptr: tl.tensor) -> tl.tensor:
    """Keep the format's error from carrying a number past the largest fp16."""
    if out_ptr.dtype.element_ty == tl.float16:
        x = tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    return x


@triton.constexpr_function
def code_bytes(size: int, key_bits: int) -> int:
    """Of a token's key and value."""
    return size * (key_bits + 4) // 8


@triton.constexpr_function
def token_bytes(size: int, key_bits: int) -> int:
    """With their two headers."""
    return code_bytes(size, key_bits) + 8


@triton.jit
def locate(
    page_ptr: tl.tensor, slot: tl.tensor,
    D: tl.constexpr, KEY_BITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each token's first key word, its first value word, and its key's header."""
    CODE_BYTES: tl.constexpr = code_bytes(D, KEY_BITS)
    group_ptrs = page_ptr + slot // GROUP_TOKENS * (GROUP_TOKENS * token_bytes(D, KEY_BITS))
    key_ptrs = (group_ptrs + slot % GROUP_TOKENS * CODE_BYTES).to(tl.pointer_type(tl.int16))
    headers_ptrs = (group_ptrs + GROUP_TOKENS * CODE_BYTES).to(tl.pointer_type(tl.int32))
    return key_ptrs, key_ptrs + D * KEY_BITS // 16, headers_ptrs + slot % GROUP_TOKENS


@triton.jit
def read_header(header: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A header's scale, zero and share."""
    scale = (header & -0x10000).to(tl.float32, bitcast=True)
    zero = (header >> 8 & 255).to(tl.float32) * ((2**BITS - 1) / 255)
    return scale, zero, ((header & 255) - SHARE_ZERO).to(tl.float32) * (1 / SHARE_STEPS)
