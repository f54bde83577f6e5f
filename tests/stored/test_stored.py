"""What a release stored reads the same."""

import pytest
import safetensors.torch
import torch

from stored import version_1, version_2
from vllm_overlay.dotcache.calibration.file import Calibration


def test_a_version_1_calibration_file_is_accepted():
    file = Calibration.load(version_1.CALIBRATION)
    file.check(version_1.CALIBRATION, {"layers": 1}, {version_1.LAYER: torch.arange(4.0)})
    assert file.layers[version_1.LAYER].turns


def test_a_version_2_calibration_file_opens_whole():
    file = Calibration.load(version_2.FILE)
    file.check(version_2.FILE, version_2.MODEL, version_2.SIGNATURES)
    assert (file.model, file.layers.keys()) == (version_2.MODEL, version_2.LAYERS.keys())
    for name, fields in version_2.LAYERS.items():
        assert torch.equal(file.signatures[name], version_2.SIGNATURES[name])
        for field, written in fields.items():
            read = getattr(file.layers[name], field)
            assert torch.equal(read, written) if torch.is_tensor(written) else read == written


@pytest.mark.parametrize("key_bits", [4, 8])
def test_a_page_reads_the_same_under_its_calibration(key_bits):
    tensors = safetensors.torch.load_file(version_1.PAGES)
    read = version_1.read(tensors[f"page{key_bits}"], key_bits)
    torch.testing.assert_close(read, tensors[f"read{key_bits}"])
