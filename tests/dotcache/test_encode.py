"""The encoder with measured statistics, so with feedback, against the reference."""

import pytest
import torch

from support.aot import SHARED_MEMORY, compile_launches
from vllm_overlay.dotcache.ops import reference
from vllm_overlay.dotcache.ops.basis import Basis, Rope, Statistics
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.format import HEAD_SIZES, PageFormat

TOKENS, HEADS = 256, 2


def measured(head_size, device, bias=150):
    """A basis, keys and values. By default, with biases as large as Qwen2.5's."""
    keys, values = torch.randn(2, TOKENS, HEADS, head_size)
    # Many, or the statistics would not trust their correlations.
    queries = torch.randn(TOKENS, 8 * HEADS, head_size)
    queries[..., -8:] += 30 * torch.randn(8 * HEADS, 8)
    keys[..., -8:] += bias * torch.randn(HEADS, 8)
    still = Rope(torch.ones(TOKENS, 0), torch.zeros(TOKENS, 0))
    basis = Basis.of(Statistics.measure(queries, keys, torch.arange(TOKENS), still), still, TOKENS)
    return basis.to(device), keys.to(device, torch.bfloat16), values.to(device, torch.bfloat16)


def written(basis, keys, values, chunks=1, key_bits=4):
    form = PageFormat(keys.shape[-1], key_bits)
    cache = keys.new_zeros(1, HEADS, TOKENS, form.token_bytes, dtype=torch.uint8)
    for slots in torch.arange(TOKENS, device=keys.device).chunk(chunks):
        encode(keys[slots], values[slots], CodedCache(cache, basis, form), slots, slots.int())
    return cache[0]


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_the_encoder_feeds_errors_on_as_the_reference_does(device, head_size):
    basis, keys, values = measured(head_size, device, bias=3)
    form, page = PageFormat(head_size), written(basis, keys, values)
    stored, wanted = (
        reference.unpack(page, form, TOKENS),
        reference.encode(keys, values, basis, form),
    )
    for ours, theirs in zip(stored, wanted, strict=True):
        # The two sum in different orders. A tie may fall either way, and feedback passes it on.
        for field in ("codes", "scale", "zero_byte", "share_byte"):
            assert (getattr(ours, field) != getattr(theirs, field)).float().mean() < 0.01, field
    without = reference.encode(keys, values, Basis(basis.key_gain, basis.key_means), form)
    assert (stored[0].codes != without[0].codes).float().mean() > 0.04


@pytest.mark.parametrize("head_size", [128, 512])
def test_huge_biases_leave_the_references_error(device, head_size):
    # Their rounding in fp32 makes ties common, so the codes themselves may differ.
    basis, keys, values = measured(head_size, device)
    form, page = PageFormat(head_size), written(basis, keys, values)
    ours, theirs = (
        (reference.decode(*codes, basis)[0] - keys).square().mean().item()
        for codes in (
            reference.unpack(page, form, TOKENS),
            reference.encode(keys, values, basis, form),
        )
    )
    assert ours == pytest.approx(theirs, rel=0.01) and ours < 0.025


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, from numpy.
def test_a_token_depends_on_no_other_and_on_no_chunk(device):
    basis, keys, values = measured(64, device)
    keys[1], keys[2], values[1], values[2] = 0, 1e30, 0, 1e30
    whole = written(basis, keys, values)
    keys[0, :, 3], values[0, :, 3] = torch.inf, torch.nan
    chunked = written(basis, keys, values, chunks=3)
    before, after = (
        torch.stack(reference.decode(*reference.unpack(page, PageFormat(64), TOKENS), basis))
        for page in (whole, chunked)
    )
    assert torch.equal(before[:, 1:], after[:, 1:]) and after[:, 0].isnan().all()
    assert before.isfinite().all() and before[:, 1].abs().max() < 1e-10


def launch(head_size):
    written(*measured(head_size, "cpu"))


@pytest.mark.parametrize(
    "head_size", [pytest.param(n, marks=[] if n == 128 else pytest.mark.slow) for n in HEAD_SIZES]
)
def test_it_compiles_with_few_spills(head_size):
    (kernel,) = compile_launches(launch, 90, head_size)
    assert kernel.stack_bytes <= 32 and kernel.shared_bytes <= min(SHARED_MEMORY.values())
