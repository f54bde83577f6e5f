"""The rotation of queries and outputs, through one fp16 product for each quarter.

Decode rotates in each work item, and rounds queries and weights to fp16 anyway. This takes half
the instructions of `quarters.rotate`, which keeps fp32's accuracy.
"""

import triton
import triton.language as tl

from vllm_overlay.dotcache.ops import quarters

# Queries are divided by this on their way to fp16, which then holds them up to a million.
SHRINK = tl.constexpr(16.0)


@triton.jit
def is_odd(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """1 where two numbers have an odd count of ones in common in their low byte, else 0.

    Bit by bit, since the compiler knows most bits of an index and shares the terms of the rest.
    """
    odd = left & right & 1
    for bit in tl.static_range(1, 8):
        odd ^= (left >> bit & 1) & (right >> bit & 1)
    return odd


@triton.jit
def _signs(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return (is_odd(left, right) << 15 | 0x3C00).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def scrambling(channel: tl.tensor) -> tl.tensor:
    """The signs of `basis.hadamard`."""
    return (is_odd(channel, channel >> 1) << 31 | 0x3F800000).to(tl.float32, bitcast=True)


@triton.jit
def _inverse(x: tl.tensor, ON_GPU: tl.constexpr) -> tl.tensor:
    if ON_GPU:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        return 1 / x


@triton.jit
def load_queries(
    query_ptrs: tl.tensor, live: tl.tensor, gain_ptr: tl.tensor,
    Q: tl.constexpr, ODD: tl.constexpr, ON_GPU: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """rotate(query / gain) / SHRINK, as fp16 quarters. The odd ones are also divided by ODD."""
    x0, x1, x2, x3 = quarters.load(query_ptrs, live, Q)
    g0, g1, g2, g3 = quarters.load_one(gain_ptr, Q)
    channel = tl.arange(0, Q)[:, None]
    BEFORE: tl.constexpr = 1 / (4 * SHRINK)
    x0 *= _inverse(g0, ON_GPU) * (scrambling(channel) * BEFORE)
    x1 *= _inverse(g1, ON_GPU) * (scrambling(channel + Q) * BEFORE)
    x2 *= _inverse(g2, ON_GPU) * (scrambling(channel + 2 * Q) * BEFORE)
    x3 *= _inverse(g3, ON_GPU) * (scrambling(channel + 3 * Q) * BEFORE)
    a, b, c, d = x0 + x1, x0 - x1, x2 + x3, x2 - x3
    matrix = _signs(channel, tl.arange(0, Q)[None, :])
    AFTER: tl.constexpr = 4 * (4 * Q) ** -0.5
    return (
        (tl.dot(matrix, (a + c).to(tl.float16)) * AFTER).to(tl.float16),
        (tl.dot(matrix, (b + d).to(tl.float16)) * (AFTER / ODD)).to(tl.float16),
        (tl.dot(matrix, (a - c).to(tl.float16)) * AFTER).to(tl.float16),
        (tl.dot(matrix, (b - d).to(tl.float16)) * (AFTER / ODD)).to(tl.float16),
    )


@triton.jit
def _transposed_times(x: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """This way round, the product has too few rows for wgmma. That is wanted: after a loop full of
    wgmma, ptxas 12.8 may take another's shared memory address from a wrong register."""
    return tl.dot(tl.trans(x.to(tl.float16)), matrix)


@triton.jit
def rotate_back(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, factor: tl.tensor,
    offset: tl.tensor, nought: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """rotate_back(x * factor - offset) as [vectors, D], with the odd quarters divided by 16.

    The factor must bring the sum of any four channels within fp16's range. `nought` is a zero that
    the compiler does not know, or it would keep the queries' matrix in registers until here.
    """
    Q: tl.constexpr = x0.shape[0]
    a, b = x0 + x1 * (1 / 16), x0 - x1 * (1 / 16)
    c, d = x2 + x3 * (1 / 16), x2 - x3 * (1 / 16)
    matrix = _signs(tl.arange(0, Q)[:, None], tl.arange(0, Q)[None, :] | nought)
    x0 = _transposed_times((a + c) * factor - 4 * offset[None, :], matrix)
    x1 = _transposed_times((b + d) * factor, matrix)
    x2 = _transposed_times((a - c) * factor, matrix)
    x3 = _transposed_times((b - d) * factor, matrix)
    x = tl.permute(tl.join(tl.join(x0, x2), tl.join(x1, x3)), (0, 2, 3, 1))
    x = tl.reshape(x, (x0.shape[0], 4 * Q))
    return x * (scrambling(tl.arange(0, 4 * Q)) * (4 * Q) ** -0.5)[None, :]
