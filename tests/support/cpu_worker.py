"""A worker that runs vLLM's real engine on the CPU, with Triton's attention in the interpreter.

It takes seconds a token and has no CUDA graphs. Use it through `harness.engine.Engine`: vLLM's CPU
worker alters PyTorch for its whole process.
"""

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.ops import triton_reshape_and_cache_flash
from vllm.v1.worker.cpu_worker import CPUWorker

from support import interpreter


class InterpretedWorker(CPUWorker):
    def __init__(self, *arguments, **keywords):
        interpreter.mend()
        # The CUDA wheel has neither the CPU's attention nor its NUMA binding.
        register_backend(AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.TRITON_ATTN.get_path())
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        # Triton's cache write asks for the GPU's generation.
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
        triton_reshape_and_cache_flash._is_supported_kv_cache_dtype = lambda dtype: True
        super().__init__(*arguments, **keywords)
