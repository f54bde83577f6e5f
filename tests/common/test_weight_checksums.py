import pytest
import torch

from vllm_overlay.common.weights.contents import checksums


@pytest.mark.parametrize("size", [1, 7, 8, 1001, 4096 * 3])
def test_any_bit_counts(size, device):
    data = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    before = checksums([data])
    for place in {0, size // 2, size - 1}:
        for bit in (1, 64):
            data[place] ^= bit
            assert checksums([data]) != before
            data[place] ^= bit
    assert checksums([data.clone()]) == before


def test_the_order_of_rows_counts(device):
    weight = torch.randn(8, 1024, dtype=torch.bfloat16, device=device)
    assert checksums([weight]) != checksums([weight.roll(1, 0)])


def test_each_storage_is_read_once_whatever_its_type_and_layout(device):
    weight = torch.randn(8, 16, device=device).to(torch.float8_e4m3fn)
    nothing = [torch.empty(0, device=device), torch.empty(3, device="meta")]
    assert checksums([weight.t(), weight[2:], *nothing]) == checksums([weight])
    assert len(checksums([weight, torch.tensor(-1.0)])) == 2
