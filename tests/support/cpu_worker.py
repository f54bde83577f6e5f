"""A worker that runs vLLM's real engine on the CPU, with Triton's attention in the interpreter.

It takes seconds a token and has no CUDA graphs. Use it through `harness.engine.Engine`: vLLM's CPU
worker alters PyTorch for its whole process.
"""

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.ops import triton_reshape_and_cache_flash
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.workspace import init_workspace_manager

from support import interpreter


class InterpretedWorker(CPUWorker):
    def __init__(self, *arguments, **keywords):
        interpreter.mend()
        # The CUDA wheel has neither the CPU's attention nor its NUMA binding.
        register_backend(AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.TRITON_ATTN.get_path())
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        # Nor has it the kernels for which vLLM repacks weights on these processors.
        torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
        # Triton's cache write asks for the GPU's generation.
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
        triton_reshape_and_cache_flash._is_supported_kv_cache_dtype = lambda dtype: True
        super().__init__(*arguments, **keywords)
        init_workspace_manager(torch.device("cpu"))


class WarmingWorker(InterpretedWorker):
    """With the GPU worker's own warm-up, and then vLLM's monitor of late compilations."""

    def compile_or_warm_up_model(self):
        self.vllm_config.kernel_config.enable_jit_warmup = True  # enforce_eager has turned it off.
        self.model_runner.jit_warmup_registry.warmup = lambda: None  # It needs a real compiler.
        for module in (sampler, rejection_sampler):
            module.get_num_nans = lambda logits: logits.isnan().sum(-1).int()
        interpreter.report_compilations()
        self.model_runner.profile_run()
        return Worker.compile_or_warm_up_model(self)
