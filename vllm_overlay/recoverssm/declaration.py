"""RecoverSSM's flags, and the layers that it takes."""

from vllm_overlay.common.feature import Feature, Measured

_UPSTREAMS = ("GDN_ATTN", "PLE_SHORT_CONV_ATTN", "MAMBA2_ATTN", "SHORT_CONV_ATTN")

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
    upstream_title="ReplaySSM",
    measured=[Measured(("H100", "H200"), _UPSTREAMS, speculative_methods=("no", "mtp"))],
)
