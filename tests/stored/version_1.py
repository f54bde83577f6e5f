"""A version 1 DotCache calibration file and pages, and what they read as.

PYTHONPATH=CHECKOUT python tests/stored/version_1.py    # Stores them with a released checkout.
"""

from pathlib import Path

import safetensors.torch
import torch

from vllm_overlay.dotcache.calibration.file import Calibration
from vllm_overlay.dotcache.pages import Basis, Page, PageCodec, PageFormat, Rope, Statistics

CALIBRATION = Path(__file__).with_name("model.dotcache")
PAGES = Path(__file__).with_name("pages.safetensors")
LAYER, START, TOKENS = "model.layers.0.self_attn.attn", 250, 12
_ANGLES = torch.arange(512)[:, None] * 1e4 ** (-torch.arange(32) / 32)
ROPE = Rope(_ANGLES.cos(), _ANGLES.sin(), False)


def codec(key_bits):
    statistics = Calibration.load(CALIBRATION).layers[LAYER]
    return PageCodec(PageFormat(64, key_bits), Basis.of(statistics, ROPE, 512))


def read(data, key_bits):
    return torch.stack(codec(key_bits).decode_page(Page(data, TOKENS, START)))


if __name__ == "__main__":
    torch.manual_seed(0)
    keys = ROPE.turn(torch.randn(512, 1, 64) + 3 * torch.randn(64), ROPE.cos, ROPE.sin)
    measured = Statistics.measure(torch.randn(512, 2, 64), keys, torch.arange(512), ROPE)
    Calibration({"layers": 1}, {LAYER: measured}, {LAYER: torch.arange(4.0)}).save(CALIBRATION)
    tensors = {}
    for bits in (4, 8):
        page = codec(bits).encode_page(keys[START:][:TOKENS], torch.randn(TOKENS, 1, 64), START)
        tensors |= {f"page{bits}": page.data.contiguous(), f"read{bits}": read(page.data, bits)}
    safetensors.torch.save_file(tensors, PAGES)
