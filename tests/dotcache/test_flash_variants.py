"""Start-up compiles each kernel that FlashAttention 4 picks for a prefill.

Its own code chooses, on fake tensors, and names the kernels in place of compiling them.
"""

import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import ModuleType
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from vllm.v1.attention.backends import fa_utils

from support.configs import batch_of
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.dotcache import flash, prefill

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a fork cannot use CUDA")

ROWS, TOKENS = 256, 8192


def record_kernels(capability, sms):
    """From now on, FlashAttention's calls only add their kernels to the set that is returned."""
    os.environ.update(FLASH_ATTENTION_ARCH=f"sm_{capability}", FLASH_ATTENTION_NUM_SMS=str(sms))
    for name in [name for name in sys.modules if name.startswith("vllm.vllm_flash_attn")]:
        del sys.modules[name]  # An earlier import may have failed halfway.
    for name in ("_vllm_fa2_C", "_vllm_fa3_C"):  # These need NVIDIA's driver.
        sys.modules[f"vllm.vllm_flash_attn.{name}"] = ModuleType(name)
    from vllm.vllm_flash_attn import flash_attn_varlen_func
    from vllm.vllm_flash_attn.cute import interface

    def faked(x):
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

    def call(**arguments):
        with mode:
            _, sums = flash_attn_varlen_func(**{k: faked(x) for k, x in arguments.items()})
        return None, torch.empty(sums.shape, device="meta")

    mode, fa_utils.flash_attn_varlen_func = FakeTensorMode(), call
    interface._compile_misses.set(kernels := set())
    return kernels


def prefills(draw, window):
    """Of a random step: inside a graph, and outside."""
    rows = round(ROWS ** draw.random())
    widest = max(2, round((TOKENS // rows) ** draw.random()))
    widths = [widest, *(draw.randint(1, widest) for _ in range(rows - 1))]
    if draw.random() < 0.3:  # A chunk among decodes.
        widths = [1] * (rows - 1) + [max(2, round((TOKENS - rows) ** draw.random()))]
    lengths = [width + draw.choice([0, round(30000 ** draw.random())]) for width in widths]
    batch = batch_of(widths, lengths, torch.zeros(rows, 1, dtype=torch.int32))
    view = Mock(query_start_loc=batch.query_start_loc)
    in_a_graph = prefill.Prefill.for_graph(batch, view, Mock(window=window))
    return sum(widths), [in_a_graph, prefill.Prefill.of(batch, 1, Mock(window=window))]


def kernels_of_start_up_and_of_steps(capability, sms, geometry):
    kernels, meta = record_kernels(capability, sms), torch.device("meta")
    for launch in ("dequantize", "dequantize_ends", "add_context", "merge_attn_states"):
        setattr(prefill, launch, Mock())
    flash.compile_variants(geometry, ROWS, TOKENS, 0.0, torch.bfloat16, meta)
    start_up, draw, size = set(map(repr, kernels)), random.Random(0), geometry.head_size
    kernels.clear()
    heads = [geometry.heads, geometry.kv_heads, geometry.kv_heads]
    for _ in range(150):
        tokens, both = prefills(draw, geometry.sliding_window)
        qkv = torch.empty(tokens, sum(heads), size, dtype=torch.bfloat16, device=meta).split(
            heads, 1
        )
        out = qkv[0].new_empty(qkv[0].shape)
        for each in both:
            each.attend(qkv, None, out, flash.Options(0.1, 0.0, 4, geometry.sliding_window))
    return start_up, set(map(repr, kernels))


@pytest.mark.parametrize(
    ("capability", "sms", "shape"),
    [
        (90, 132, (32, 4, 512, 1)),
        pytest.param(90, 132, (32, 16, 256, 1, 1024), marks=pytest.mark.slow),
        pytest.param(100, 148, (32, 8, 128, 1), marks=pytest.mark.slow),
        pytest.param(100, 148, (16, 2, 256, 1), marks=pytest.mark.slow),
        pytest.param(100, 148, (64, 8, 64, 1), marks=pytest.mark.slow),
    ],
)
def test_no_step_needs_another_kernel(capability, sms, shape):
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        work = child.submit(kernels_of_start_up_and_of_steps, capability, sms, Geometry(*shape))
        start_up, steps = work.result()
    assert len(steps) >= (1 if shape[4:] else 2)  # A causal one, and one for the cached context.
    assert steps <= start_up
