"""Real vLLM configs, layers and batches on the CPU."""

import contextlib
import tempfile
import types

import torch

from harness import MODELS


def vllm_config(model, **arguments):
    from vllm.engine.arg_utils import EngineArgs

    defaults = {"skip_tokenizer_init": True, "max_model_len": 256, "max_num_seqs": 8}
    return EngineArgs(str(MODELS / model), **defaults | arguments).create_engine_config()


def select_as_on_cuda(monkeypatch):
    """Selection as on an NVIDIA GPU, whose platform takes the backend that it is asked for."""
    from vllm.platforms import current_platform
    from vllm.v1.attention import selector
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    cuda = types.SimpleNamespace(is_cuda=lambda: True, supports_fp8=lambda: True)
    monkeypatch.setattr("vllm_overlay.dotcache.config.current_platform", cuda)
    monkeypatch.setattr(current_platform, "opaque_attention_op", lambda: False)
    monkeypatch.setattr("vllm_overlay.common.metrics._sources", [])
    supported = "vllm.v1.attention.backends.flash_attn.flash_attn_supports_kv_cache_dtype"
    monkeypatch.setattr(supported, lambda *_, **__: True)
    flash = AttentionBackendEnum.FLASH_ATTN
    monkeypatch.setattr(
        selector, "_cached_get_attn_backend", lambda backend, **_: (backend or flash).get_class()
    )


@contextlib.contextmanager
def one_rank(config):
    """What a layer needs around it: the current config, and process groups of one."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not distributed.model_parallel_is_initialized():
            store = f"file://{tempfile.mkdtemp()}/store"
            distributed.init_distributed_environment(1, 0, store, 0, backend="gloo")
            distributed.initialize_model_parallel(1, 1)
        yield


def batch_of(query_lens, seq_lens, block_table, **fields):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    offsets = torch.tensor([0, *query_lens]).cumsum(0).int()
    lengths = torch.tensor(seq_lens, dtype=torch.int32)
    defaults = {
        "query_start_loc": offsets.to(block_table.device),
        "query_start_loc_cpu": offsets,
        "seq_lens": lengths.to(block_table.device),
        "seq_lens_cpu_upper_bound": lengths,
        "num_reqs": len(query_lens),
        "num_actual_tokens": sum(query_lens),
        "max_query_len": max(query_lens),
        "max_seq_len": max(seq_lens),
        "block_table_tensor": block_table,
        "slot_mapping": torch.zeros(sum(query_lens), dtype=torch.int64, device=block_table.device),
    }
    return CommonAttentionMetadata(**defaults | fields)
