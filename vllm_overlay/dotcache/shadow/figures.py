"""The metrics of shadow mode, which its backend exports and its report reads."""

PREFIX = "vllm:dotcache_shadow_"
FIGURES = {
    "steps": "Decode steps measured.",
    "max_absolute_error": "Largest error in an element of the layer's attention output.",
    "max_relative_error": "Largest error in a token's attention output, over that output's norm.",
    "rms_relative_error": "Norm of all errors over the norm of all outputs.",
    "encode_seconds": "GPU time to encode, in the median recent step.",
    "decode_seconds": "GPU time to attend, in the median recent step.",
    "resident_bytes": "What the blocks in use would take as DotCache pages.",
    "peak_resident_bytes": "The most that they have taken.",
}
