"""The softplus from which a layer gets its decay."""

import triton
import triton.language as tl


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + y) loses a small y to rounding; its series does not.
    y = tl.exp(-tl.abs(x))
    series = y * (1 - y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y * (1 / 5 - y / 6)))))
    return tl.maximum(x, 0.0) + tl.where(y < 0.1, series, tl.log(1 + y))
