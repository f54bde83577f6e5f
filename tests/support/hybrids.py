"""Checkpoints with Mamba2 layers or short convs. On a GPU the layers have their real sizes."""

import json

import safetensors.torch
import torch
from transformers import AutoConfig

from support.dotcache_models import ON_GPU, Checkpoint

# With so few tokens, n-gram drafts are found at almost every step.
VOCABULARY = 16


def _sized(on_gpu, on_cpu):
    return on_gpu if ON_GPU else on_cpu


_WIDTH = _sized(1024, 128)
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": _WIDTH, "intermediate_size": 64}
_COMMON |= {"num_attention_heads": _WIDTH // 64, "num_key_value_heads": _WIDTH // 64}
_STATE = _sized(128, 16)
# By Transformers' model type. Two recurrent layers beside one of attention make two cache groups.
HYBRIDS = {
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention", "linear_attention", "mlp"],
        "num_hidden_layers": 4,
        "mamba_num_heads": _sized(24, 2),
        "mamba_head_dim": _sized(80, 24),
        "n_groups": 2,
        "ssm_state_size": _STATE,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_expand": _sized(2, 1),
        "mamba_n_heads": _sized(32, 2),
        "mamba_d_head": 64,
        "mamba_d_state": _STATE,
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        "attention_multiplier": 1 / 8,
    },
    "falcon_h1": {
        "num_hidden_layers": _sized(2, 1),
        "mamba_d_ssm": _sized(1024, 32),
        "mamba_n_heads": _sized(8, 2),
        "mamba_d_head": _sized(128, 16),
        "mamba_d_state": 2 * _STATE,
        "ssm_multipliers": [0.7, 1.5, 0.6, 1.3, 0.5],
        "ssm_in_multiplier": 1.25,
        "ssm_out_multiplier": 2.0,
    },
    "lfm2": {
        "layer_types": ["conv", "full_attention", "conv"],
        "num_hidden_layers": 3,
        "conv_dim": _WIDTH,
        "block_dim": _WIDTH,
        "conv_bias": True,
        "tie_word_embeddings": True,  # vLLM ties them in any case.
        "block_auto_adjust_ff_dim": False,
    },
}
# Others that are built on the same layers.
RELATIVES = {
    "mamba2": {
        "expand": _sized(2, 1),
        "num_heads": _sized(32, 2),
        "intermediate_size": _sized(2048, 128),  # vLLM reads this one.
        "n_groups": 1,
        "state_size": _STATE,
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"],
        "head_dim": 128,
        "mamba_expand": 1,
        "n_mamba_heads": _WIDTH // 64,
        "mamba_d_state": _STATE,
        "tie_word_embeddings": True,
    },
}


class Hybrid(Checkpoint):
    def configure(self, family, fields):
        return AutoConfig.for_model(family, **fields | _COMMON | (HYBRIDS | RELATIVES)[family])

    def adjust(self, name, weight):
        """So that each part of a recurrent layer moves the logprobs."""
        if "conv" in name.split(".")[-2] or name.endswith(".D"):
            torch.nn.init.normal_(weight, std=0.5)
        if "embed_tokens" in name and self.model.config.tie_word_embeddings:
            weight /= _WIDTH**0.5

    @torch.no_grad()
    def add_adapter(self, folder, modules, rank=8):
        """Write a LoRA adapter, and merge it into Transformers' model."""
        folder.mkdir()
        weights = {}
        for name, layer in self.model.named_modules():
            if name.endswith(modules):
                a, b = (torch.randn(rank, n) / 8 for n in (layer.in_features, layer.out_features))
                layer.weight += b.T @ a
                weights[f"base_model.model.{name}.lora_A.weight"] = a
                weights[f"base_model.model.{name}.lora_B.weight"] = b.T.contiguous()
        safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
        config = {"r": rank, "lora_alpha": rank, "target_modules": modules}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return str(folder)

    def logits(self, tokens):
        return self.model(torch.tensor([tokens]), use_cache=False).logits
