"""Real engines that start from a `vllm serve` line, only to say how large their cache is.

Only a fork server and its forks may import this: without a GPU it alters vLLM.
"""

import gc
import os
import traceback

import torch
from vllm import EngineArgs, LLMEngine
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.gpu import model_runner  # noqa: F401  # The forks share it.
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

_pipe = None

if current_platform.is_cpu():
    from vllm.model_executor.layers.mamba.short_conv import ShortConv
    from vllm.platforms.cpu import CpuPlatform
    from vllm.third_party.flash_linear_attention.ops.utils import FLA_CHUNK_SIZE

    from support import cpu_forks  # noqa: F401
    from support.cpu_worker import InterpretedWorker

    del CpuPlatform.update_block_size_for_backend  # A GPU's also aligns pages of two types.

    class ColdWorker(InterpretedWorker):
        """It runs no step, so its weights take no memory and no time."""

        def load_model(self, **options):
            super().load_model(**options)
            for layer in self.get_model().modules():
                if hasattr(layer, "_checkpoint_alignment"):  # GDN's, as on a GPU.
                    layer._checkpoint_alignment = FLA_CHUNK_SIZE
                if isinstance(layer, ShortConv):
                    layer.get_cache_checkpoint_alignment = lambda: 1

        def _should_warm_up_model(self):
            return False

        def compile_or_warm_up_model(self):
            return CompilationTimes(0.0, 0.0)


@register_model_loader("unfilled")
class UnfilledLoader(DummyModelLoader):
    def load_weights(self, model, model_config):
        pass


class SharingWorker(Worker):
    """Warms up beside other engines, and measures the free memory once all have done so."""

    def extend_kv_cache(self, num_blocks):
        """The others measure the same memory."""

    def determine_available_memory(self):
        """Others may free memory meanwhile. The result only bounds the later measurement."""
        self.init_snapshot.free_memory = self.init_snapshot.total_memory
        super().determine_available_memory()
        return self.init_snapshot.total_memory

    def _maybe_activate_jit_monitor(self):
        """The last step before that measurement."""
        gc.collect()
        torch.cuda.empty_cache()
        cache = self.model_runner.extensible_kv_cache
        peak = max(cache.reserved_headroom_bytes, cache.torch_reserve_growth_bytes)
        sizes = {"weights": self.model_runner.model_memory_usage, "activations": peak}
        sizes |= {"allocated": torch.cuda.memory_allocated()}
        sizes |= {"reserved": torch.cuda.memory_reserved(), "peak": cache.reserved_headroom_bytes}
        _pipe.send({name: round(size / 2**30, 2) for name, size in sizes.items()})
        _pipe.recv()


def _block_bytes(worker):
    """An extensible cache's tensors span all the addresses that it has reserved."""
    config = worker.model_runner.kv_cache_config
    if cache := getattr(worker.model_runner, "extensible_kv_cache", None):
        return cache.bytes_per_block
    return max(tensor.size for tensor in config.kv_cache_tensors) // config.num_blocks


def run(words, pipe):
    """Imports, waits for a word on the pipe, starts the engine and sends its cache's size."""
    global _pipe
    _pipe = pipe
    os.setsid()  # So that its ranks end with it.
    try:
        assert words[:2] == ["vllm", "serve"]
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(words[2:])
        args.model = args.model_tag
        EngineArgs.from_cli_args(args).create_model_config()
        pipe.send("imported")
        pipe.recv()
        engine = LLMEngine.from_engine_args(
            EngineArgs.from_cli_args(args), UsageContext.OPENAI_API_SERVER
        )
        core = engine.engine_core.engine_core
        block_bytes, *_ = engine.collective_rpc(_block_bytes)
        sizes = core.vllm_config.cache_config
        cache = {"tokens": sizes.kv_cache_size_tokens, "blocks": sizes.num_gpu_blocks}
        pipe.send(cache | {"bytes": block_bytes * sizes.num_gpu_blocks})
        pipe.recv()
    except BaseException:
        pipe.send(RuntimeError(traceback.format_exc()))
