"""One step of a softmax in base 2, for kernels with many query rows."""

import triton
import triton.language as tl

from vllm_overlay.common.attention.ops import variants


@triton.jit
def _visible(column: tl.tensor, seen: tl.tensor, unseen: tl.tensor | None) -> tl.tensor:
    visible = column < seen
    if unseen is not None:
        visible = visible & (column >= unseen)
    return visible


@triton.jit
def add_tile(
    dots: tl.tensor, scale: tl.tensor, seen: tl.tensor, masked: tl.tensor, values: tl.tensor,
    m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor,
    SOFT_CAP: tl.constexpr, ONLINE: tl.constexpr, unseen: tl.tensor | None = None,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Add dots [query rows, tokens] to the running maximum, sum and output.

    If `masked`, the rows see only the first `seen` tokens, less the first `unseen`. Unless ONLINE,
    the maximum stays.
    """
    if SOFT_CAP > 0:
        dots, scale = variants.soft_cap(dots * scale, SOFT_CAP), 1.0
    column = tl.arange(0, dots.shape[1])[None, :]
    if ONLINE:
        if masked:
            dots = tl.where(_visible(column, seen, unseen), dots, float("-inf"))
        earlier, m_i = m_i, tl.maximum(m_i, tl.max(dots, axis=1) * scale)
        alpha = tl.exp2(earlier - m_i)
        l_i, acc = l_i * alpha, acc * alpha[:, None]
    weights = tl.exp2(dots * scale - m_i[:, None])
    sums = tl.sum(weights, axis=1)
    if not ONLINE:  # noqa: SIM102 (decided at compile time)
        # A branch here keeps the sums among the exponentials, where they cost no time.
        if masked:
            weights = tl.where(_visible(column, seen, unseen), weights, 0.0)
            sums = tl.sum(weights, axis=1)
    return m_i, l_i + sums, tl.dot(weights.to(values.dtype), values, acc)
