"""Engines on the CPU that start in a second, as forks of a process that has imported this module.

Importing it alters vLLM for the whole process.
"""

import gc
import importlib
import signal

from vllm import LLM, _cpu_ops
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends import fa_utils, flash_attn
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from harness.decoding import counter, distance, generate, random_prompts
from harness.engine import DEFAULT_ARGUMENTS, TIMEOUT_S
from support import cpu_kernels, cpu_plugin, families

_ARGUMENTS = DEFAULT_ARGUMENTS | cpu_plugin.ENGINE_ARGUMENTS
_ARGUMENTS |= {
    "load_format": "auto",
    "moe_backend": "auto",
    "worker_cls": "support.cpu_worker.InterpretedWorker",
    "worker_extension_cls": "support.rank_extension.RankExtension",
    "distributed_executor_backend": "uni",
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**21,
    "disable_log_stats": False,
}
_SHARED_IMPORTS = (
    "support.cpu_worker",
    "vllm.model_executor.models.transformers",
    "vllm.models.qwen3_5.nvidia.model",
    "vllm.v1.worker.gpu.model_runner",
)


def decode(family, folder, arguments, new_scales):
    """How far the engine's answers are from Transformers', or its reason not to start."""
    signal.alarm(int(TIMEOUT_S))
    model = families.save(family, folder)
    if hasattr(model.config, "kv_lora_rank"):  # MLA has no chunked prefill on the CPU.
        arguments = arguments | {"max_num_batched_tokens": _ARGUMENTS["max_model_len"] + 8}
        arguments |= {"block_size": None} if arguments.get("attention_backend") else {}
    try:
        llm = LLM(str(folder), **_ARGUMENTS | arguments)
    except ValueError as refusal:
        return {"refusal": str(refusal)}
    # The second is longer than a chunk, a block and a sliding window.
    prompts, others = (random_prompts([9, 45], seed, families.VOCABULARY) for seed in (0, 1))
    if new_scales:
        generate(llm, prompts, 1)
        llm.collective_rpc("write_scales", args=(1 / 16,))
        llm.collective_rpc("refresh_host_scales")
    answers = generate(llm, prompts, 4)
    controls = [other[:-3] + prompt[-3:] for other, prompt in zip(others, prompts, strict=True)]
    gap, control = (
        distance(families.rescore(model, given, answers), answers).mean
        for given in (prompts, controls)
    )
    uses = ("fish_kvcache_hits", "dotcache_pool_bytes", "recoverssm_commits", "scale_refreshes")
    used = {name for name in uses if counter(llm, f"vllm:{name}")}
    return {"gap": gap, "control": control, "used": used}


def _backend_on_hopper(_, named, attn_selector_config, **__):
    """A named backend must take the layer, as on an NVIDIA GPU."""
    layer = attn_selector_config
    if named is None:
        return AttentionBackendEnum["CPU_MLA" if layer.use_mla else "FLASH_ATTN"].get_path()
    hopper = DeviceCapability(9, 0)
    if reasons := named.get_class().validate_configuration(
        device_capability=hopper, **layer._asdict()
    ):
        raise ValueError(f"{named.name} is not valid here: {reasons}")
    return named.get_path()


cpu_plugin.adapt()
CpuPlatform.get_attn_backend_cls = classmethod(_backend_on_hopper)
for _module in (fa_utils, flash_attn):
    _module.flash_attn_supports_sinks = _module.is_flash_attn_varlen_func_available = lambda: True
    _module.is_fa_version_supported = lambda version: True
QwenGatedDeltaNetAttention.forward_cpu = QwenGatedDeltaNetAttention.forward_cuda
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
cpu_moe.cpu_fused_moe = cpu_kernels.fused_moe
_cpu_ops.mla_decode_kvcache_cpu = cpu_kernels.mla_decode
MLAAttentionImpl.do_kv_cache_update = CPUMLAImpl.do_kv_cache_update
for _name in _SHARED_IMPORTS:
    importlib.import_module(_name)
gc.freeze()  # vLLM collects garbage several times as it starts.
