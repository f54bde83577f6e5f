"""Mamba2's and LFM2's kernels compile for a GPU, in the variants that a server launches."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from support.aot import SHARED_MEMORY, compile_launches
from support.gdn import Shape, ints
from support.mamba2 import Layer
from vllm_overlay.recoverssm.mamba2.ops.prefill import mamba2_prefill
from vllm_overlay.recoverssm.mamba2.ops.tensors import Tokens
from vllm_overlay.recoverssm.ops import commit
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.layout import BatchLayout
from vllm_overlay.recoverssm.ops.moves import Paging, StateMoves
from vllm_overlay.recoverssm.ops.tensors import ShortConv

MODELS = {
    "nemotron_h_4b": Shape(8, 96, 128, 80),
    "nemotron_h": Shape(8, 64, 128, 64),
    "granite_h": Shape(1, 64, 128, 64, state_dtype=torch.bfloat16),
    "falcon_h1": Shape(1, 24, 256, 128, state_dtype=torch.bfloat16),
}
CONVS = {"_conv_verify_kernel": 2, "_conv_prefill_kernel": 1, "_commit_conv_states_kernel": 1}
SSM = {"_mamba2_verify_kernel": 2, "_mamba2_prepare_kernel": 1, "_mamba2_scan_kernel": 1}
SSM["_commit_ssm_states_kernel"] = 1
CASES = [(90, model, drafts) for model in [*MODELS, "lfm2"] for drafts in (0, 3, 7, 15)]
CASES += [(other, model, 3) for other in (80, 100) for model in ("nemotron_h_4b", "falcon_h1")]
QUICK = (90, "nemotron_h_4b", 3)


def launch_a_servers_kernels(model, drafts):
    layout, moves = BatchLayout.allocate(256, 4096, "cpu"), StateMoves.allocate(256, "cpu")
    # Full graphs and eager steps have a program for each row, and piecewise graphs loop.
    grids, sampled = [layout.first_rows(1, persistent=p) for p in (False, True)], ints([0], "cpu")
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
    paging = Paging(ints([[1] * 16], "cpu"), ints([9], "cpu"), 64) if drafts else None
    stack = commit.LayerStack([commit.conv_tensors(state, moves, grids[0], paging)])
    commit.commit_conv_states(state, conv.state_len, stack, sampled, grids[0], paging, moves)
    if model == "lfm2":
        return

    layer, tokens = Layer(shape, "cpu", blocks=2), Tokens(out, dt)
    for rows in grids:
        layer.verify(tokens, rows)
    mamba2_prefill(tokens, layer.weights, layer.states, layout.prefills, layer.outputs(tokens))
    stack = commit.LayerStack([commit.ssm_tensors(layer.states, layer.records, moves)])
    commit.commit_ssm_states(layer.states, layer.records, stack, moves, 1, grids[0], sampled)


@pytest.mark.parametrize(
    ("capability", "model", "drafts"),
    [pytest.param(*case, marks=() if case == QUICK else pytest.mark.slow) for case in CASES],
)
def test_each_variant_compiles_and_fits_and_no_loop_spills(capability, model, drafts):
    kernels = compile_launches(launch_a_servers_kernels, capability, model, drafts)
    for kernel in kernels:
        print(kernel.name, kernel.registers, kernel.stack_bytes, kernel.shared_bytes)
    assert Counter(kernel.name for kernel in kernels) == CONVS | (SSM if model in MODELS else {})
    spills = {kernel.name: kernel.stack_bytes for kernel in kernels if kernel.spills_in_loops}
    if capability == 100:  # There the conv with a bias spills two registers.
        assert spills.pop("_conv_prefill_kernel", 0) <= 8
    assert spills == {}
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY[capability], kernel.name
        if "verify" in kernel.name:
            assert kernel.programs_per_sm >= 4, kernel.name
