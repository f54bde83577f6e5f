"""GDN's gates and its gated norm, for the kernels that verify and that prefill."""

import triton
import triton.language as tl

from vllm_overlay.recoverssm.ops.softplus import softplus


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """Return g = -exp(a_log) * softplus(a + dt_bias)."""
    step = softplus(a.to(tl.float32) + dt_bias.to(tl.float32))
    return -tl.exp(a_log.to(tl.float32)) * step


@triton.jit
def gated_norm(
    output: tl.tensor, gate: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    AXIS: tl.constexpr, SIGMOID: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    output, gate = output.to(tl.float32), gate.to(tl.float32)
    output *= tl.rsqrt(
        tl.sum(output * output, axis=AXIS, keep_dims=True) / output.shape[AXIS] + eps
    )
    output *= weight.to(tl.float32)
    return output * (tl.sigmoid(gate) if SIGMOID else gate * tl.sigmoid(gate))
