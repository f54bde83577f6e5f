"""What the version 2 calibration file holds: a layer with a RoPE, and one with none.

PYTHONPATH=CHECKOUT python tests/stored/version_2.py    # Stores it with a released checkout.
"""

from pathlib import Path

import torch

FILE = Path(__file__).with_name("version_2.dotcache")
MODEL = {"layers": 2}
_RAMP = torch.arange(1.0, 65.0).view(2, 32) / 16  # [KV heads, D]
LAYERS = {
    "model.layers.0.self_attn.attn": {
        "key_mean": _RAMP - 2,
        "key_gain": _RAMP,
        "turns": True,
        "rope": "rotary_emb.cos_sin_cache",
        "query_moments": _RAMP.diag_embed() + 0.25,
    },
    "model.layers.1.self_attn.attn": {
        "key_mean": -_RAMP,
        "key_gain": torch.ones(2, 32),
        "turns": False,
        "rope": None,
        "query_moments": None,
    },
}
SIGNATURES = {name: torch.arange(4.0) + index for index, name in enumerate(LAYERS)}

if __name__ == "__main__":
    from vllm_overlay.dotcache.calibration.file import Calibration, LayerStatistics

    layers = {name: LayerStatistics(**fields) for name, fields in LAYERS.items()}
    Calibration(MODEL, layers, SIGNATURES).save(FILE)
