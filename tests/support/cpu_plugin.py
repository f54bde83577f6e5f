"""A vLLM plugin with which the CPU takes the paths of an NVIDIA GPU, so that features can run.

The server, scheduler, runner, models and our kernels are the real ones. FlashAttention and GDN's
chunked prefill are plain PyTorch, and there are neither CUDA graphs nor async scheduling.
"""

import types

import torch
import triton.language as tl

ENGINE_ARGUMENTS = {
    "worker_cls": "support.cpu_worker.WarmingWorker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}
ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
ENVIRONMENT["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # A server's worker then needs no process.


def install(folder):
    """For the processes that have this folder on their path."""
    info = folder / "cpu_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: cpu-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\ncpu = {__name__}:adapt\n")


def adapt():
    from vllm import ModelRegistry, SamplingParams
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
    from vllm.model_executor.layers.mamba.ops import causal_conv1d, ssu_dispatch
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent
    from vllm.v1.attention.backends import fa_utils, flash_attn, flash_attn_diffkv
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.worker.gpu import model_runner

    from support import cpu_kernels
    from vllm_overlay.common import gpu
    from vllm_overlay.dotcache import config as dotcache
    from vllm_overlay.recoverssm import config as recoverssm

    gpu.H100 = gpu.GpuLimits(2, gpu.H100.shared_bytes)  # The time goes by the program.
    dotcache.current_platform = types.SimpleNamespace(
        is_cuda=lambda: True, supports_fp8=lambda: True
    )
    recoverssm.current_platform = dotcache.current_platform
    CpuPlatform.get_attn_backend_cls = classmethod(
        lambda _, named, *__, **___: (named or AttentionBackendEnum.FLASH_ATTN).get_path()
    )
    for module in (fa_utils, flash_attn, flash_attn_diffkv):
        module.flash_attn_varlen_func = cpu_kernels.flash_attn_varlen_func
        module.reshape_and_cache_flash = cpu_kernels.reshape_and_cache_flash
    flash_attn.get_flash_attn_version = lambda *_, **__: 2
    flash_attn_diffkv.get_flash_attn_version = lambda *_, **__: 3
    flash_attn_diffkv.is_flash_attn_varlen_func_available = lambda: True
    flash_attn.flash_attn_supports_sinks = lambda: True
    flash_attn.flash_attn_supports_kv_cache_dtype = lambda *_, **__: True

    torch.Tensor.is_xpu = True  # Two of GDN's launchers assert that it is some accelerator.
    # vLLM's own CPU kernel would need none.
    gdn.QwenGatedDeltaNetAttention._checkpoint_exporter = gdn.MambaPrefillCheckpointExporter(3)
    fused_recurrent.exp = lambda x: tl.exp(x)  # The interpreter does not see through an alias.
    gdn.fla_chunk_gated_delta_rule = cpu_kernels.chunk_gated_delta_rule
    gdn.causal_conv1d_update = causal_conv1d.causal_conv1d_update = cpu_kernels.triton_conv()
    # It would pick the CPU's decode kernel for Mamba2, and then refuse --use-replayssm.
    model_runner.initialize_mamba_ssu_backend = cpu_kernels.as_on_a_gpu(
        ssu_dispatch.initialize_mamba_ssu_backend
    )
    for name in ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration", "Qwen3_5MTP"):
        module = "mtp" if name.endswith("MTP") else "model"
        ModelRegistry.register_model(name, f"vllm.models.qwen3_5.nvidia.{module}:{name}")
    SamplingParams.for_sampler_warmup = SamplingParams  # The interpreter cannot run top-k.
    registry._run_in_subprocess = lambda inspect: inspect()  # Saves importing vLLM once more.
