"""Mamba2's and LFM2's kernels compile for a GPU, in the variants that a server launches."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from support.aot import SHARED_MEMORY, compile_launches
from support.gdn import Shape, commit, commit_convs
from support.mamba2 import Layer
from vllm_overlay.recoverssm.mamba2.ops.prefill import mamba2_prefill
from vllm_overlay.recoverssm.mamba2.ops.tensors import Tokens
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.layout import BatchLayout
from vllm_overlay.recoverssm.ops.tensors import ShortConv

MODELS = {
    "nemotron_h_4b": Shape(8, 96, 128, 80),
    "nemotron_h": Shape(8, 64, 128, 64),
    "granite_h": Shape(1, 64, 128, 64, state_dtype=torch.bfloat16),
    "falcon_h1": Shape(1, 24, 256, 128, state_dtype=torch.bfloat16),
}
CONVS = {"_conv_verify_kernel": 2, "_conv_prefill_kernel": 1, "_commit_conv_states_kernel": 1}
SSM = {"_mamba2_prepare_kernel": 1, "_mamba2_scan_kernel": 1, "_commit_ssm_states_kernel": 1}
CASES = [(90, model, drafts) for model in [*MODELS, "lfm2"] for drafts in (0, 3, 7, 15)]
CASES += [(other, model, 3) for other in (80, 100) for model in ("nemotron_h_4b", "falcon_h1")]
QUICK = (90, "nemotron_h_4b", 3)


def launch_a_servers_kernels(model, drafts):
    layout = BatchLayout.allocate(256, 4096, "cpu")
    # Full graphs and eager steps have a program for each row, and piecewise graphs loop.
    grids = [layout.first_rows(1, persistent=p) for p in (False, True)]
    if model == "lfm2":
        x, taps, options = torch.empty(4, 2048, dtype=torch.bfloat16), 3, {"silu": False}
    else:
        shape = replace(MODELS[model], max_query_len=1 + drafts)
        inner = shape.value_heads * shape.value_size
        sizes = [inner, inner + 2 * shape.key_heads * shape.key_size, shape.value_heads]
        _, x, dt = torch.empty(4, sum(sizes), dtype=shape.dtype).split(sizes, dim=1)
        taps, options = 4, {"bias": x.new_empty(sizes[1])}

    state = x.new_empty(2, taps - 1 + drafts, x.shape[1]).mT
    conv, out = ShortConv(x.new_empty(x.shape[1], taps), state, **options), x.new_empty(x.shape)
    for rows in grids:
        conv_verify(x, conv, rows, out)
    conv_prefill(x, conv, layout.prefills, out)
    commit_convs([state], layout.moves, conv.state_len, [x.new_empty(2, taps - 1, x.shape[1])])
    if model == "lfm2":
        return

    layer, tokens = Layer(shape, "cpu", blocks=2), Tokens(out, dt)
    for rows in grids:
        layer.verify(tokens, rows)
    mamba2_prefill(tokens, layer.weights, layer.states, layout.prefills, layer.outputs(tokens))
    commit([layer], layout.moves)


@pytest.mark.parametrize(
    ("capability", "model", "drafts"),
    [pytest.param(*case, marks=() if case == QUICK else pytest.mark.slow) for case in CASES],
)
def test_each_variant_compiles_and_fits_and_no_loop_spills(capability, model, drafts):
    kernels = compile_launches(launch_a_servers_kernels, capability, model, drafts)
    for kernel in kernels:
        print(kernel.name, kernel.registers, kernel.stack_bytes, kernel.shared_bytes)
    ssm = SSM | {"_mamba2_verify_kernel" if drafts else "_mamba2_decode_kernel": 2}
    assert Counter(kernel.name for kernel in kernels) == CONVS | (ssm if model in MODELS else {})
    spills = {kernel.name: kernel.stack_bytes for kernel in kernels if kernel.spills_in_loops}
    if capability == 100:  # There the conv with a bias spills two registers.
        assert spills.pop("_conv_prefill_kernel", 0) <= 8
    assert spills == {}
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY[capability], kernel.name
        if "verify" in kernel.name:
            assert kernel.programs_per_sm >= 4, kernel.name
