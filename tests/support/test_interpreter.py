import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def _cast(source, target, N: tl.constexpr):
    offsets = tl.arange(0, N)
    tl.store(target + offsets, tl.load(source + offsets).to(target.dtype.element_ty))


@triton.jit
def _square(source, target, N: tl.constexpr):
    offsets = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    matrix = tl.load(source + offsets)
    tl.store(target + offsets, tl.dot(matrix, matrix))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrowing_rounds_as_torch_does(device, dtype):
    values = 3 * torch.randn(4096, generator=torch.Generator().manual_seed(0)).to(device)
    narrow = torch.empty_like(values, dtype=dtype)
    _cast[(1,)](values, narrow, 4096)
    assert torch.equal(narrow.float(), values.to(dtype).float())


def test_bf16_dot(device):
    matrix = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()
    product = torch.empty(32, 32, device=device)
    _square[(1,)](matrix, product, 32)
    torch.testing.assert_close(product, matrix.float() @ matrix.float(), atol=1e-4, rtol=1e-4)


@triton.jit
def _multiply(left, right, target, N: tl.constexpr):
    offsets = tl.arange(0, N)
    tl.store(target + offsets, tl.load(left + offsets) * tl.load(right + offsets))


def test_bf16_product(device):
    left, right = (
        torch.randn(2, 64, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    )
    _multiply[(1,)](left, right, product := torch.empty_like(left), 64)
    assert torch.equal(product, left * right)
