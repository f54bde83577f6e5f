"""Qwen3.5 with several features on: at its real layer shapes on a GPU, and tiny on the CPU."""

import torch

from harness import model_folder
from support import cpu_plugin

ON_GPU = torch.cuda.is_available()
# With so few tokens, drafts from untrained weights are sometimes right.
VOCABULARY = 16
DOTCACHE = {"use_replayssm": True, "kv_cache_dtype": "dotcache_k4v4"}
FISH = {"use_replayssm": True, "kv_cache_dtype": "fp8", "attention_backend": "FISH_KVCACHE"}
# Mean logprob gap from a dense cache that the cache's rounding explains.
ROUNDING = {"dotcache_k4v4": 0.06, "fp8": 0.03}

_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_TINY |= {"layer_types": ["linear_attention", "full_attention"]}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
_TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
_TINY |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_ON_CPU = cpu_plugin.ENGINE_ARGUMENTS | {
    "max_model_len": 112,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 48,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**19,
    "distributed_executor_backend": "uni",
}
_ON_GPU = {
    "max_model_len": 16384,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 4608,
    "kv_cache_memory_bytes": 2**30,
}


def prepare(folder):
    """The model and the arguments for `Engine` or `Server`. Put the folder on sys.path."""
    if not ON_GPU:
        cpu_plugin.install(folder)
    model = model_folder(folder, "qwen3_5", vocab_size=VOCABULARY, **{} if ON_GPU else _TINY)
    return model, (_ON_GPU if ON_GPU else _ON_CPU) | {
        "environment": {} if ON_GPU else cpu_plugin.ENVIRONMENT,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3 if ON_GPU else 1},
        "worker_extension_cls": "support.rank_extension.RankExtension",
        "disable_log_stats": False,
        "kernel_config": {"enable_jit_warmup": True},  # Also starts vLLM's monitor.
        "jit_monitor_verbose": True,
    }
