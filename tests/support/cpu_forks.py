"""Engines on the CPU that start in a second, as forks of a process that has imported this module.

Importing it alters vLLM for the whole process.
"""

import gc
import importlib

from vllm import LLM, _custom_ops
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends import fa_utils, flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from harness.engine import DEFAULT_ARGUMENTS
from support import cpu_kernels, cpu_plugin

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
    "support.families",
    "vllm.model_executor.models.transformers",
    "vllm.v1.worker.gpu.model_runner",
)


def start(model, **arguments):
    return LLM(str(model), **_ARGUMENTS | arguments)


def _backend_on_hopper(_, named, layer, *__, **___):
    """A named backend must take the layer, as on an NVIDIA GPU."""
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
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
cpu_moe.cpu_fused_moe = cpu_kernels.fused_moe
_custom_ops.mla_decode_kvcache_cpu = cpu_kernels.mla_decode
for _name in _SHARED_IMPORTS:
    importlib.import_module(_name)
gc.freeze()  # vLLM collects garbage several times as it starts.
