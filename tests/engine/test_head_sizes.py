"""Both attention features on Phi-3 (heads of 96) and MiMo (keys of 192, values of 128).

The answers are scored by Transformers. These run on a GPU, and with -m slow in the CPU engine.
"""

import pytest

from harness.decoding import counter, generate, random_prompts
from support import dotcache_models
from support.dotcache_models import ON_GPU, Checkpoint

pytestmark = pytest.mark.gpu if ON_GPU else pytest.mark.slow

PROMPTS, TOKENS = (random_prompts([5, 70, 700, 1500]), 32) if ON_GPU else (random_prompts([70]), 6)
_WINDOW = 128 if ON_GPU else 32
_MIMO = {"head_dim": 192, "v_head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 1}
_MIMO |= {"sliding_window_size": _WINDOW, "mlp_layer_types": ["dense"] * 2}
# What the published config has, and vLLM reads.
_MIMO |= {"swa_head_dim": 192, "swa_v_head_dim": 128, "swa_num_attention_heads": 16}
_MIMO |= {"swa_num_key_value_heads": 2, "hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 0]}
_MIMO |= {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334}
_MIMO |= {"layernorm_epsilon": 1e-5, "add_swa_attention_sink_bias": True}
_MIMO["attention_chunk_size"] = _WINDOW
FAMILIES = {"phi3": {"head_dim": 96, "hidden_size": 384}, "mimo_v2_flash": _MIMO}
# The flags, the counter that must rise, and the mean logprob gap that rounding explains.
FEATURES = {
    "fish": (
        {"kv_cache_dtype": "auto", "attention_backend": "FISH_KVCACHE"}, "fish_kvcache_hits", 0.02
    ),
    "dotcache": ({}, "dotcache_pool_bytes", 0.06),
}  # fmt: skip
NGRAM = {"method": "ngram", "num_speculative_tokens": 9, "prompt_lookup_min": 1}


class Model(Checkpoint):
    def configure(self, family, fields):
        config = super().configure(family, fields)
        if "sliding_window_size" in fields:  # Transformers gives it one token more than vLLM does.
            config.sliding_window = fields["sliding_window_size"]
        return config


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("family", FAMILIES)
def test_decodes_as_transformers_does(tmp_path, family, feature):
    model = Model(tmp_path, family, **FAMILIES[family])
    flags, metric, limit = FEATURES[feature]
    arguments = {"max_num_batched_tokens": 640 if ON_GPU else 48, "disable_log_stats": False}
    if ON_GPU:  # MiMo then has 160 and 80 query rows a KV head.
        arguments["speculative_config"] = NGRAM | {"prompt_lookup_max": 2}
    required = {"VLLM_OMNI_FISH_KVCACHE_ATTN": "required"} if feature == "fish" else {}
    with dotcache_models.start(
        model.path, tmp_path, environment=required, **flags | arguments
    ) as engine:
        print(gap := model.gap(PROMPTS, engine.call(generate, PROMPTS, TOKENS)))
        assert gap < limit
        assert engine.call(counter, f"vllm:{metric}") > 0
