"""A config.json at full size for each of the most used model families, made offline.

What is not given here is the default of Transformers' config class.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def _dense(vocabulary: int, hidden: int, mlp: int, layers: int, *heads: int) -> dict[str, Any]:
    """The heads are those of queries and of keys, and then perhaps their size."""
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp}
    return sizes | {"num_hidden_layers": layers, **dict(zip(names, heads, strict=False))}


_LONG = {"max_position_embeddings": 131072}
_MTP = {"mtp_num_hidden_layers": 1}
_FP8_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_MXFP4 = {"quant_method": "mxfp4"}
_GEMMA3_VISION = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_GEMMA3_VISION |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    settings: dict[str, Any] = field(default_factory=dict)
    gpus: int = 1  # H200s, in tensor parallel.

    def save(self, folder: Path) -> Path:
        from transformers import AutoConfig

        settings = {"architectures": [self.architecture], "dtype": "bfloat16", **self.settings}
        AutoConfig.for_model(self.model_type, **settings).save_pretrained(folder)
        return folder


FAMILIES = {
    "Llama 3 8B": Family(
        "llama", "LlamaForCausalLM", _dense(128256, 4096, 14336, 32, 32, 8) | _LONG
    ),
    "Llama 4 Scout": Family("llama4", "Llama4ForConditionalGeneration", gpus=4),
    "Mistral Small 3": Family(
        "mistral", "MistralForCausalLM",
        _dense(131072, 5120, 32768, 40, 32, 8, 128) | {"sliding_window": None},
    ),
    "Qwen3 8B": Family("qwen3", "Qwen3ForCausalLM", _dense(151936, 4096, 12288, 36, 32, 8, 128)),
    "Qwen3 235B-A22B": Family(
        "qwen3_moe", "Qwen3MoeForCausalLM",
        _dense(151936, 4096, 12288, 94, 64, 4, 128)
        | {"moe_intermediate_size": 1536, "quantization_config": _FP8_BLOCKS}, gpus=4,
    ),
    "Qwen3-Next 80B-A3B": Family("qwen3_next", "Qwen3NextForCausalLM", gpus=2),
    "Qwen3.5 9B": Family(
        "qwen3_5", "Qwen3_5ForConditionalGeneration",
        {"text_config": _MTP, "vision_config": {"out_hidden_size": 4096}},
    ),
    "Qwen3.5 27B": Family(
        "qwen3_5", "Qwen3_5ForConditionalGeneration",
        {
            "text_config": _dense(248320, 5120, 17408, 64, 24, 4) | {"linear_num_value_heads": 48},
            "vision_config": {"out_hidden_size": 5120},
        },
    ),
    "Qwen3.5 35B-A3B": Family(
        "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _MTP, "vision_config": {"out_hidden_size": 2048}},
    ),
    "Gemma 3 27B": Family(
        "gemma3", "Gemma3ForConditionalGeneration",
        {
            "text_config": _dense(262208, 5376, 21504, 62, 32, 16, 128) | {"sliding_window": 1024},
            "vision_config": _GEMMA3_VISION,
        },
    ),
    "Gemma 4 31B": Family(
        "gemma4_text", "Gemma4ForCausalLM",
        _dense(262144, 5376, 21504, 60, 32, 16, 256)
        | {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 4},
    ),
    "gpt-oss 120B": Family("gpt_oss", "GptOssForCausalLM", {"quantization_config": _MXFP4}),
    "DeepSeek V3": Family(
        "deepseek_v3", "DeepseekV3ForCausalLM", {"quantization_config": _FP8_BLOCKS} | _LONG, gpus=8
    ),
    "GLM-4.5 Air": Family("glm4_moe", "Glm4MoeForCausalLM", {"head_dim": 128}, gpus=2),
    "MiniMax M2": Family(
        "minimax_m2", "MiniMaxM2ForCausalLM",
        {"quantization_config": _FP8_BLOCKS, "rotary_dim": 64, "scoring_func": "sigmoid"}, gpus=4,
    ),
    "Phi-4": Family(
        "phi3", "Phi3ForCausalLM",
        _dense(100352, 5120, 17920, 40, 40, 10) | {"max_position_embeddings": 16384},
    ),
    "OLMo 3 7B": Family(
        "olmo3", "Olmo3ForCausalLM", {"vocab_size": 100278, "max_position_embeddings": 65536}
    ),
    "Nemotron-H 8B": Family(
        "nemotron_h", "NemotronHForCausalLM",
        {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
    ),
    "Nemotron 3 Nano 30B-A3B": Family(
        "nemotron_h", "NemotronHForCausalLM",
        {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
        | {"hidden_size": 2688, "num_key_value_heads": 2, "mamba_num_heads": 64}
        | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
        | {"moe_shared_expert_intermediate_size": 3712} | _LONG,
    ),
    "Granite 4 H Micro": Family(
        "granitemoehybrid", "GraniteMoeHybridForCausalLM",
        _dense(100352, 2048, 8192, 40, 32, 8) | _LONG
        | {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4}
        | {"shared_intermediate_size": 8192, "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"mamba_n_heads": 64, "mamba_d_state": 128, "position_embedding_type": "nope"},
    ),
    "LFM2 1.2B": Family(
        "lfm2", "Lfm2ForCausalLM",
        _dense(65536, 2048, 12288, 16, 32, 8)
        | {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "conv_dim": 2048, "block_dim": 2048},
    ),
}  # fmt: skip
