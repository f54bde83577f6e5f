"""Tiny checkpoints of the most used model families, made and judged by Transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.decoding import Answer

VOCABULARY, WINDOW = 64, 16
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 2, "tie_word_embeddings": False}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_TIED = {"tie_word_embeddings": True}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 64}
_MIXED = _GROUPED | {"sliding_window": WINDOW}
_MIXED["layer_types"] = ["sliding_attention", "full_attention"]
# Every token takes every expert, so that rounding changes no route.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GDN = _GROUPED | {"layer_types": ["linear_attention", "full_attention"]}
_GDN |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_GDN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_SHARED = {"num_experts": 2, "shared_expert_intermediate_size": 64}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_CHUNKED = {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "intermediate_size_mlp": 64}
_CHUNKED |= {"num_local_experts": 1, "num_experts_per_tok": 1}
_LATENT = {"num_key_value_heads": 2, "intermediate_size": 64, "first_k_dense_replace": 2}

# By Transformers' model type.
FAMILIES = {
    "llama": _GROUPED | {"rope_parameters": _LLAMA3},
    "llama4_text": _GROUPED | _CHUNKED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 2},
    "qwen3_next": _GDN | _EXPERTS | _SHARED,
    "qwen3_5_text": _GDN,
    "mistral": _GROUPED | {"sliding_window": 56},
    "mixtral": _GROUPED | {"num_experts_per_tok": 2, "num_local_experts": 2},
    "gemma2": _MIXED | _TIED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 64},
    "gemma4_text": _MIXED | {"global_head_dim": 512, "vocab_size_per_layer_input": VOCABULARY},
    "gpt_oss": _MIXED | {"num_experts_per_tok": 2, "num_local_experts": 2},
    "deepseek_v3": _LATENT | {"q_lora_rank": 64},
    "glm4": _GROUPED,
    "phi3": _GROUPED | {"hidden_size": 192, "head_dim": 96},
    "granite": _GROUPED | {"attention_multiplier": 1 / 8},
    "olmo3": _MIXED,
    "cohere2": _MIXED | {"logit_scale": 1.0} | _TIED,
    "smollm3": _GROUPED | {"no_rope_layers": [1, 0]},
    "gpt2": _TIED | {"activation_function": "gelu"},
    "bloom": _TIED,
}


def save(family, folder):
    """Returns the model in float32, with the values of the bf16 checkpoint."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 or name.endswith(("bias", "sinks")):
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            parameter.data.normal_(mean=-2)
        elif family == "gemma4_text" and "q_norm" in name:
            parameter.data.fill_(len(parameter) ** -0.5)  # It does not scale its scores.
    model.bfloat16().save_pretrained(folder)
    # vLLM gives this family's window one token more than Transformers does.
    changes = {"sliding_window": WINDOW + 1} if family == "cohere2" else {}
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **changes
    )


@torch.no_grad()
def rescore(model, prompts, answers):
    rescored = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer.tokens]), use_cache=False).logits[0]
        rows = logits[len(prompt) - 1 : -1].log_softmax(-1).tolist()
        rescored.append(Answer(answer.tokens, [dict(enumerate(row)) for row in rows]))
    return rescored


def decode_in_fork(*arguments):
    """Only the forks may import that module."""
    from support import cpu_forks

    return cpu_forks.decode(*arguments)
