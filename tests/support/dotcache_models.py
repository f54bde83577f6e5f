"""Engines for DotCache's tests on either device, and checkpoints that Transformers can score."""

import copy
import os
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.decoding import Answer, distance
from harness.engine import Engine
from support import cpu_plugin

ON_GPU = torch.cuda.is_available()
_SMALL = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SMALL |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0, "tie_word_embeddings": False}
_ON_GPU = {"max_model_len": 2048, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**28}
_ON_CPU = cpu_plugin.ENGINE_ARGUMENTS | {
    "worker_cls": "support.dotcache_worker.QuickWorker",
    "max_model_len": 400,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 2**22,
    "distributed_executor_backend": "uni",
}


def start(model, folder, **arguments):
    """Loads the model's own weights. `folder` takes the CPU's plugin."""
    defaults = {"kv_cache_dtype": "dotcache_k4v4", "load_format": "auto"}
    if ON_GPU:
        return Engine(model, **defaults | _ON_GPU | arguments)
    if not any(folder.glob("cpu_plugin*")):
        cpu_plugin.install(folder)
    path = os.pathsep.join([str(folder), *sys.path])
    environment = cpu_plugin.ENVIRONMENT | {"PYTHONPATH": path}
    return Engine(model, environment=environment, **defaults | _ON_CPU | arguments)


class Checkpoint:
    """Seeded weights. Any key bias is near 100 in the slowest RoPE pairs, as in Qwen2.5."""

    @torch.no_grad()
    def __init__(self, folder, family, seed=0, **changes):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(family, **_SMALL | changes)
        self.model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for name, weight in self.model.named_parameters():
            if name.endswith("k_proj.bias"):
                weight.view(-1, 2, config.head_dim // 2)[..., -4:].normal_(std=100)
            elif name.endswith("sinks"):
                weight.normal_(mean=4)
            elif "norm" in name:
                weight.add_(0.1 * torch.randn_like(weight))
            elif weight.dim() > 1:
                tokens = "embed" in name and "gemma" not in family
                weight.normal_(std=1 if tokens else weight.shape[-1] ** -0.5)
        for name, weight in self.model.named_parameters():
            if name.endswith("q_proj.weight") and family == "qwen2":
                weight.view(-1, 2, config.head_dim // 2, weight.shape[1])[:, :, -4:] *= 0.1
            weight.copy_(weight.bfloat16())
        self.path = str(folder / f"{family}-{seed}")
        copy.deepcopy(self.model).bfloat16().save_pretrained(self.path)

    @torch.no_grad()
    def gap(self, prompts, answers):
        """The mean distance of an engine's logprobs from those of float32 and an exact cache."""
        exact = []
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = self.model(torch.tensor([prompt + answer.tokens[:-1]])).logits
            rows = logits[0, len(prompt) - 1 :].log_softmax(-1).tolist()
            exact.append(Answer(answer.tokens, [dict(enumerate(row)) for row in rows]))
        return distance(exact, answers).mean
