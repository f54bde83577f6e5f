"""Each kernel compiles for a GPU, in the variants that a server launches."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch

from support.aot import CAPABILITIES, SHARED_MEMORY, compile_launches
from support.batches import Batch, verifying
from support.gdn import Layer, Shape, commit, commit_convs, ints
from vllm_overlay.recoverssm.gdn.ops.prefill import gdn_prefill
from vllm_overlay.recoverssm.gdn.ops.tensors import GatedNorm
from vllm_overlay.recoverssm.gdn.ops.verify import gdn_verify
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.layout import BatchLayout
from vllm_overlay.recoverssm.ops.tensors import ShortConv

CHANNELS = 8192
PLE_SPILLS = pytest.mark.xfail(reason="with channels first, PLE's verify conv spills", strict=True)


def short_conv(dilation, conv_layout, drafts):
    state = torch.empty(2, 3 * dilation + drafts, CHANNELS, dtype=torch.bfloat16).mT
    state = state.contiguous() if conv_layout == "DS" else state
    return ShortConv(state.new_empty(CHANNELS, 4), state, dilation)


def launch_a_servers_kernels(conv_layout, drafts):
    layer = Layer(Shape(16, 32, 128, 128, 1 + drafts), "cpu", blocks=2)
    projected, gate = layer.tokens(4)
    x, out = projected.qkv, gate.contiguous()
    tokens = replace(projected, qkv=x.contiguous())
    layout = BatchLayout.allocate(256, 4096, "cpu")
    # Full graphs and eager steps have a program for each row, and piecewise graphs loop.
    rows, looping = layout.first_rows(1), layout.first_rows(1, persistent=True)

    for block_size in (None, 64):
        batch = Batch("cpu", [4], [9], [[1] * 16], [verifying(0)], block_size)
        for known in (None, True, False):  # The last two are a pipeline's.
            moves = batch.moves([1], known=known)
    batch.moves([1], torch.zeros(1, 1 + drafts, dtype=torch.int64), ints([[0] * 16], "cpu"))
    gdn, ple = short_conv(1, conv_layout, drafts), short_conv(3, conv_layout, drafts)
    # PLE adds its residuals in the conv, except under sequence parallelism.
    for conv, residual, heads in ((gdn, None, 32), (ple, tokens.qkv, 0), (ple, None, 0)):
        for grid in (rows, looping):
            conv_verify(x, conv, grid, tokens.qkv, residual)
        conv_prefill(x, conv, layout.prefills, tokens.qkv, residual, l2norm_heads=heads)
        for saved in (None, [x.new_empty(2, conv.state_len, CHANNELS)]):
            commit_convs([conv.conv_state], moves, conv.state_len, saved)
    for sigmoid in (False, True):
        norm = GatedNorm(gate, x.new_ones(128), 1e-6, sigmoid)
        for grid in (rows, looping):
            gdn_verify(tokens, layer.gates, layer.states, grid, layer.records, out, norm)
        gdn_prefill(tokens, layer.gates, layer.states, layout.prefills, out, norm)
    commit([layer], moves)


@cache
def compiled(capability, conv_layout, drafts):
    return compile_launches(launch_a_servers_kernels, capability, conv_layout, drafts)


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(("conv_layout", "drafts"), [("SD", 3), ("DS", 3), ("SD", 0)])
def test_each_variant_compiles_and_fits(capability, conv_layout, drafts):
    kernels = compiled(capability, conv_layout, drafts)
    assert Counter(kernel.name for kernel in kernels) == {
        "_fill_layouts_kernel": 2,
        "_find_moves_kernel": 7,
        "_conv_verify_kernel": 6,
        "_conv_prefill_kernel": 3,
        "_commit_conv_states_kernel": 4,
        "_gdn_verify_kernel": 4,
        "_prepare_chunks_kernel": 1,
        "_scan_chunks_kernel": 1,
        "_norm_chunks_kernel": 2,
        "_commit_ssm_states_kernel": 1,
    }
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY[capability], kernel.name
        if "verify" in kernel.name:
            # Room for four programs on a Hopper SM, and none for a second copy of a tile.
            assert kernel.shared_bytes <= SHARED_MEMORY[90] // 4
            assert "wgmma" not in kernel.ptx and "tcgen05" not in kernel.ptx


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(
    ("conv_layout", "drafts"), [("SD", 3), ("SD", 0), pytest.param("DS", 3, marks=PLE_SPILLS)]
)
def test_few_registers_spill(request, capability, conv_layout, drafts):
    if capability == 100 and conv_layout == "SD":
        request.applymarker(pytest.mark.xfail(reason="PLE's prefill conv spills", strict=True))
    kernels = compiled(capability, conv_layout, drafts)
    assert [kernel.name for kernel in kernels if kernel.stack_bytes > 16] == []
