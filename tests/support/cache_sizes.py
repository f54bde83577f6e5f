"""The tokens that fit in a model's cache, by vLLM's own layers and cache manager on the CPU."""

from types import SimpleNamespace

from vllm import SamplingParams
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.platforms.interface import Platform
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from support.configs import one_rank, vllm_config


def cache_of(model, dtype, length, *, chunk=None, skips=(), size=2**33, **flags):
    """By vLLM's own sizing of the model's attention layers. Windows may become chunks."""
    arguments = {"max_model_len": length, "max_num_batched_tokens": 2048, "block_size": 64}
    config = vllm_config(model, kv_cache_dtype=dtype, **arguments | flags)
    text, scheduler = config.model_config.hf_text_config, config.scheduler_config
    scheduler.disable_hybrid_kv_cache_manager, scheduler.async_scheduling = False, True  # A GPU's.
    if chunk:
        text.attention_chunk_size = chunk
    if dtype != "auto":
        config.cache_config.kv_cache_dtype_skip_layers += map(str, skips)
    with one_rank(config):
        for index, kind in enumerate(text.layer_types):
            local, shape = kind == "sliding_attention", config.model_config.model_arch_config[index]
            heads = text.num_attention_heads, shape.head_size, 1.0
            options = {"cache_config": config.cache_config, "prefix": f"layers.{index}.attn"}
            options["num_kv_heads"] = shape.total_num_kv_heads
            if local and chunk:
                ChunkedLocalAttention(*heads, chunk, **options)
            else:
                window = text.sliding_window if local else None
                Attention(*heads, per_layer_sliding_window=window, **options)
        Platform.update_block_size_for_backend(config)
        runner = SimpleNamespace(vllm_config=config, speculator=None)
        layers = [GPUModelRunner.get_kv_cache_layer_configs(runner)]
        config.cache_config.kv_cache_layout = "LBHNC"
        groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
        _, (cache,) = kv_cache_planning.plan_kv_cache(config, layers, [size], groups)
    return config, cache


def tokens_that_fit(*arguments, **options):
    """As vLLM logs it. That charges each request's windows for all the tokens in flight."""
    return kv_cache_utils.get_kv_cache_capacity(*cache_of(*arguments, **options))[0]


def tokens_held(model, dtype, length, longest=None, **options):
    """By requests of that length, which vLLM's cache manager takes a chunk at a time until full."""
    config, cache = cache_of(model, dtype, longest or length, **options)
    sizes = [group.block_size for group in cache.kv_cache_groups]
    manager = KVCacheManager(
        cache, longest or length, scheduler_block_size=max(sizes), hash_block_size=min(sizes),
        enable_caching=False, max_in_flight_tokens=config.max_in_flight_tokens,
    )  # fmt: skip
    held, chunk = 0, config.scheduler_config.max_num_batched_tokens
    while True:
        request = Request(str(held), [0] * length, SamplingParams(), None)
        for tokens in [*[chunk] * (length // chunk - 1), chunk - 1, 1]:  # The last as a decode.
            if manager.allocate_slots(request, tokens) is None:
                return held
            request.num_computed_tokens += tokens
            held += tokens
