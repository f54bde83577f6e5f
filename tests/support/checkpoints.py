"""Small checkpoints with an FP8 KV cache and scales of the test's choice."""

import json
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

from harness import MODELS

TINY_QWEN3 = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}


def kv_quantization(strategy):
    """The config of a checkpoint that has scales for its cache, and plain weights."""
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy}
    plain = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    return plain | {"kv_cache_scheme": scheme}


def write_checkpoint(folder, family, scale, *, seed=0, **overrides):
    """`family` is "mla" or "qwen3". `scale` is K's: a number, or a list with one for each head.

    Unless it is 1, V's is twice that, and each layer's are half as large again as the last one's.
    """
    config = json.loads((MODELS / family / "config.json").read_text()) | overrides
    strategy = "attn_head" if isinstance(scale, list) else "tensor"
    config["quantization_config"] = kv_quantization(strategy)
    weights = {name: _seeded(name, shape, seed) for name, shape in _shapes(config).items()}
    for layer in range(config["num_hidden_layers"]):
        for name, factor in (("k", 1.5**layer), ("v", 2 * 1.5**layer)):
            value = torch.tensor(scale, dtype=torch.float32).reshape(-1)
            name = f"model.layers.{layer}.self_attn.{name}_proj.{name}_scale"
            weights[name] = value if scale == 1 else value * factor

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


def _seeded(name, shape, seed):
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
    spread = 1 if "embed" in name else shape[1] ** -0.5
    return (torch.randn(shape, generator=generator) * spread).bfloat16()


def _shapes(config):
    hidden = config["hidden_size"]
    layer = {f"self_attn.{name}": shape for name, shape in _attention_shapes(config).items()} | {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {
        "model.embed_tokens": (config["vocab_size"], hidden),
        "model.norm": (hidden,),
        "lm_head": (config["vocab_size"], hidden),
    }
    for index in range(config["num_hidden_layers"]):
        parts = layer | _mlp_shapes(config, index)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in parts.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _mlp_shapes(config, layer):
    hidden = config["hidden_size"]
    inner, blocks, shapes = config["intermediate_size"], ["mlp"], {}
    if layer >= config.get("first_k_dense_replace", layer + 1):
        inner, experts = config["moe_intermediate_size"], config["n_routed_experts"]
        blocks = ["mlp.shared_experts", *(f"mlp.experts.{index}" for index in range(experts))]
        shapes["mlp.gate"] = (experts, hidden)
    for block in blocks:
        shapes |= {f"{block}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        shapes[f"{block}.down_proj"] = (hidden, inner)
    return shapes


def _attention_shapes(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" in config:
        rank, value = config["kv_lora_rank"], config["v_head_dim"]
        plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        return {
            "q_proj": (heads * (plain + rotary), hidden),
            "kv_a_proj_with_mqa": (rank + rotary, hidden),
            "kv_a_layernorm": (rank,),
            "kv_b_proj": (heads * (plain + value), rank),
            "o_proj": (hidden, heads * value),
        }
    head, kv_heads = config["head_dim"], config["num_key_value_heads"]
    return {
        "q_proj": (heads * head, hidden),
        "k_proj": (kv_heads * head, hidden),
        "v_proj": (kv_heads * head, hidden),
        "o_proj": (hidden, heads * head),
        "q_norm": (head,),
        "k_norm": (head,),
    }
