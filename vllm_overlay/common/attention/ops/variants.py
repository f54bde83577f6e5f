"""What a layer may add to plain attention: a soft cap, a sliding window, sinks. All in base 2."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Stands for minus infinity where two of them would be subtracted.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def soft_cap(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(scores / CAP). A cap of 0 is none."""
    if CAP > 0:
        scores = CAP - 2 * CAP / (1 + tl.exp2(scores * (2 * LOG2_E / CAP)))
    return scores


@triton.jit
def window_mask(scores: tl.tensor, positions: tl.tensor, window_starts: tl.tensor) -> tl.tensor:
    """Scores [tokens, query rows] without the tokens before each row's window."""
    return tl.where(positions[:, None] >= window_starts[None, :], scores, float("-inf"))


@triton.jit
def load_sink(
    sinks_ptr: tl.tensor, head: tl.tensor, live: tl.tensor, counts: tl.tensor
) -> tl.tensor:
    """The score of each query row's sink. It `counts` in only one of a request's splits."""
    sink = tl.load(sinks_ptr + head, mask=live, other=0.0).to(tl.float32) * LOG2_E
    return tl.where(counts, sink, LOWEST)


@triton.jit
def add_sink(output: tl.tensor, lse: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, ...]:
    """The output [query rows, D] and its lse, with one more token whose value is zero."""
    m_i = tl.maximum(lse, sink)
    kept = tl.exp2(lse - m_i)
    l_i = kept + tl.exp2(sink - m_i)
    return output * (kept / l_i)[:, None], m_i + tl.log2(l_i)
