"""One start of the engine, from the flags of `vllm serve` to the size of its cache."""

import argparse
import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from pydantic import ValidationError
from vllm.config import LoadConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import validate_parsed_serve_args
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.parser import serve_parser
from vllm_overlay.cli.isolation import REASONING
from vllm_overlay.cli.plan.dry_run import meta
from vllm_overlay.cli.plan.dry_run.executor import ForkExecutor, RankError, message_of
from vllm_overlay.cli.plan.results import Capacity, DryRun, PlanError


class _SizingCore(EngineCore):
    """Only the step that sizes the cache. A scheduler would open the KV connector."""

    def __init__(self, executor: ForkExecutor) -> None:
        self.vllm_config, self.model_executor = executor.vllm_config, executor
        self.cache: KVCacheConfig = self._initialize_kv_caches(self.vllm_config)


def attempt(model: str, flags: Flags, *, context: int) -> DryRun:
    args = serve_parser().parse_args([model, *flags.without(REASONING).words()])
    environment = os.environ.copy()
    try:
        return _attempt(args, context)
    finally:  # Making a config sets variables for its workers.
        os.environ.clear()
        os.environ.update(environment)


def _attempt(args: argparse.Namespace, context: int) -> DryRun:
    named = args.attention_backend or args.attention_config.backend
    try:
        with _our_log() as records:
            config = _engine_config(args)
    except Exception as error:  # A config.json can be wrong in any way.
        traceback.print_exc()
        return DryRun(refusal=_reason(error))
    if "ROCM_" in (backend := getattr(config.attention_config.backend, "name", "")):
        return DryRun(refusal=f"{backend} is for AMD's GPUs, and this card is NVIDIA's.")
    parallel, model = config.parallel_config, config.model_config
    outcome = DryRun(
        notes=[*dict.fromkeys(record.getMessage() for record in records)],
        architecture=model.architecture,
        gpus=parallel.world_size_across_dp,
        replicas=parallel.data_parallel_size,
        weight_format=model.quantization or str(model.dtype).removeprefix("torch."),
        max_num_seqs=config.scheduler_config.max_num_seqs,
        speculative_method=getattr(config.speculative_config, "method", ""),
        replays=config.cache_config.use_replayssm,
        names_backend=bool(named or args.attention_config.backend_per_kind),
        cache_dtype=config.cache_config.cache_dtype,
    )
    executor = ForkExecutor(config)
    try:
        _start(executor, outcome, context)
    except RankError as error:
        if not error.is_refusal:
            cause = re.split(r"\. |\n", str(error))[0]
            if "CUDA" in cause or "NVIDIA" in cause:
                cause = "its layers call CUDA as they are made, and plan runs without a GPU"
            raise PlanError(
                f"{outcome.architecture} cannot be planned: {cause}. That says nothing of whether "
                "vLLM serves it. VLLM_LOGGING_LEVEL=DEBUG shows where it stopped."
            ) from None
        outcome.refusal = _reason(error)
    finally:
        executor.shutdown()
    return outcome


def _engine_config(args: argparse.Namespace) -> VllmConfig:
    args.chat_template = None  # It is a file of the server's machine.
    validate_parsed_serve_args(args)
    args.model, args.skip_tokenizer_init = args.model_tag, True
    args.device_ids = None  # They are another machine's.
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(
        UsageContext.OPENAI_API_SERVER
    )
    config.load_config = LoadConfig(load_format=meta.LOAD_FORMAT)
    if config.speculative_config is not None:
        config.speculative_config.draft_load_config = None
    config.attention_config.sparse_mla_shard_q = False  # It maps the other ranks' memory.
    return config


def _start(executor: ForkExecutor, outcome: DryRun, context: int) -> None:
    executor.ask_stages("load_model")
    core = None
    try:
        core = _SizingCore(executor)
    except (ValueError, RankError) as error:
        if isinstance(error, RankError) and not error.is_refusal:
            raise
        outcome.refusal = _reason(error)
        outcome.lacks_room = "memory" in outcome.refusal
    outcome.layers = [layer for stage in executor.ask_stages("layers") for layer in stage]
    outcome.memory = memory = min(executor.ask_stages("memory"), key=lambda m: m.cache + m.spare)
    if core is None:
        return
    if (short := -(memory.spare + memory.activations + memory.graphs)) > 0:
        outcome.refusal = f"The weights and the cache need {short / 2**30:.1f} GiB more memory."
        outcome.lacks_room = True
    elif core.cache.kv_cache_groups:
        outcome.capacity = _capacity(executor.vllm_config, core.cache, context)


def _capacity(config: VllmConfig, cache: KVCacheConfig, context: int) -> Capacity:
    model, sizes = config.model_config, config.cache_config
    max_len, (tokens, _) = model.max_model_len, get_kv_cache_capacity(config, cache)
    model.max_model_len = context = min(context, max_len)
    _, requests = get_kv_cache_capacity(config, cache)
    estimated = not (sizes.kv_cache_memory_bytes or sizes.num_gpu_blocks_override)
    max_num_seqs = config.scheduler_config.max_num_seqs
    return Capacity(
        tokens, int(requests), context, cache.num_blocks, max_len, max_num_seqs, estimated
    )


@contextmanager
def _our_log() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("vllm.vllm_overlay"), BufferingHandler(1000)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _reason(error: Exception) -> str:
    """The error on one line, and without pydantic's copy of the whole config."""
    text = message_of(error)
    if isinstance(error, ValidationError):
        problems = ((*problem["loc"], problem["msg"]) for problem in error.errors())
        text = " ".join(": ".join(map(str, parts)) for parts in problems)
    text = re.sub(r"(Value error|Assertion failed), ", "", " ".join(text.split()))
    if invalid := re.fullmatch(r"Selected backend \S+\.(\w+) is not valid .* \[(.*)\]", text):
        text = f"vLLM rules out {invalid[1]}: " + invalid[2].replace("'", "")
    return text if text.endswith((".", "?", "!")) else f"{text}."
