"""What the latest release stored reads the same."""

import pytest
import safetensors.torch
import torch

from released import stored
from vllm_overlay.dotcache.calibration.file import Calibration


def test_a_calibration_file_is_accepted():
    file = Calibration.load(stored.CALIBRATION)
    file.check(stored.CALIBRATION, {"layers": 1}, {stored.LAYER: torch.arange(4.0)})
    assert file.layers[stored.LAYER].turns


@pytest.mark.parametrize("key_bits", [4, 8])
def test_a_page_reads_the_same_under_its_calibration(key_bits):
    tensors = safetensors.torch.load_file(stored.PAGES)
    read = stored.read(tensors[f"page{key_bits}"], key_bits)
    torch.testing.assert_close(read, tensors[f"read{key_bits}"])
