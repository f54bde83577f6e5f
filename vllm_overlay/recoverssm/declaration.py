"""RecoverSSM's flags, and the layers that it takes."""

from vllm_overlay.common.feature import Feature
from vllm_overlay.recoverssm.hooks import layer_class

FEATURE = Feature(
    "RecoverSSM",
    "recurrent",
    {"RecoverSSM": ["--use-replayssm"]},
    backends=(
        "GDN_RECOVERSSM",
        "PLE_SHORT_CONV_RECOVERSSM",
        "MAMBA2_RECOVERSSM",
        "SHORT_CONV_RECOVERSSM",
    ),
    upstream_switch="recoverssm",
    layer_class=layer_class,
)
