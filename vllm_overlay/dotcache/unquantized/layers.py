"""The layers that have to stay exact. They join --kv-cache-dtype-skip-layers, from the config."""

import sys

from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_overlay.dotcache.config import EXACT_DRAFTERS, refuse_model
from vllm_overlay.dotcache.ops.format import FORMATS, HEAD_SIZES, PageFormat

logger = init_logger(f"vllm.{__name__}")

_WINDOW = "a sliding window"


def keep_exact(vllm_config: VllmConfig) -> None:
    model, speculation = vllm_config.model_config, vllm_config.speculative_config
    refuse_model({"MLA": model.use_mla})
    size = model.get_head_size()  # The largest, by which vLLM sizes every page.
    refuse_model({f"head size {size} (only {HEAD_SIZES})": size and size not in HEAD_SIZES})
    layers = _needing_exactness(model, model.max_model_len)
    kept = {index for indices in layers.values() for index in indices}
    if len(kept) == model.get_total_num_hidden_layers():
        window = model.get_sliding_window() if _WINDOW in layers else None
        advice = f"Set --max-model-len to {window} or less, or use" if window else "Use"
        raise ValueError(
            f"No layer of this model can use DotCache: each has {' or '.join(layers)}. "
            f"{advice} another cache type."
        )
    skips = {str(i) for reason, indices in layers.items() if reason != _WINDOW for i in indices}
    if _WINDOW in layers:
        skips.add("sliding_window")
    if speculation is not None and speculation.method in EXACT_DRAFTERS:
        _keep_drafter_exact(speculation)
    if drafter_is_exact(vllm_config):
        _make_room_for_drafter(vllm_config)
    # An index would name the target's layer too, so only a drafter's windows are kept.
    drafter = speculation.draft_model_config if speculation else None
    if drafter not in (None, model) and _WINDOW in _needing_exactness(drafter, model.max_model_len):
        skips.add("sliding_window")
        logger.info("DotCache keeps the drafter's layers with %s exact.", _WINDOW)
    for reason, indices in layers.items():
        logger.info("DotCache keeps layers %s exact: they have %s.", indices, reason)
    cache = vllm_config.cache_config
    if skips:
        cache.kv_cache_dtype_skip_layers = sorted(skips.union(cache.kv_cache_dtype_skip_layers))


def drafter_is_exact(vllm_config: VllmConfig) -> bool:
    dtype = getattr(vllm_config.speculative_config, "kv_cache_dtype", None)
    return dtype is not None and dtype not in FORMATS


def _make_room_for_drafter(vllm_config: VllmConfig) -> None:
    """Set the step in which a hybrid model's block grows, so that the drafter's divides it."""
    cache, model = vllm_config.cache_config, vllm_config.model_config
    drafter, parallel = (
        vllm_config.speculative_config.draft_model_config,
        vllm_config.parallel_config,
    )
    if model.is_hybrid and drafter is not None and not cache.user_specified_block_size:
        form = PageFormat(model.get_head_size(), FORMATS[cache.cache_dtype].key_bits)
        ours = model.get_num_kv_heads(parallel) * form.token_bytes
        theirs = drafter.get_num_kv_heads(parallel) * drafter.get_head_size() * 4
        cache.block_size = max(cache.block_size, 16 * next_power_of_2(cdiv(theirs, ours)))
        cache.user_specified_block_size = True


def _keep_drafter_exact(speculation: SpeculativeConfig) -> None:
    if speculation.kv_cache_dtype in FORMATS:
        raise ValueError(
            f"A {speculation.method} drafter's own layers cannot use DotCache. Take "
            '"kv_cache_dtype" out of --speculative-config, and they stay exact.'
        )
    if speculation.kv_cache_dtype is None:
        speculation.kv_cache_dtype = "auto"
        logger.info("DotCache keeps the %s drafter's layers exact.", speculation.method)


def _needing_exactness(model: ModelConfig, max_model_len: int) -> dict[str, list[int]]:
    """The layers, by reason. A window or a chunk that no sequence can outgrow is none."""
    text, count = model.hf_text_config, model.get_total_num_hidden_layers()
    types = getattr(text, "layer_types", None) or ["sliding_attention"] * count
    found = {}
    if getattr(text, "model_type", "").startswith("gemma4"):
        max_model_len = (
            sys.maxsize
        )  # Its windows alone mask images, and vLLM may name their backend.
    for reason, layer_type, size in (
        (_WINDOW, "sliding_attention", model.get_sliding_window()),
        ("chunked attention", "chunked_attention", getattr(text, "attention_chunk_size", None)),
    ):
        if size and size < max_model_len:
            found[reason] = [index for index, kind in enumerate(types) if kind == layer_type]
    if borrowers := getattr(text, "num_kv_shared_layers", 0):
        # Each of the last layers reads the cache of the last earlier one of its type.
        owners = {kind: index for index, kind in enumerate(types[:-borrowers])}
        found["a shared cache"] = [*sorted(owners.values()), *range(count - borrowers, count)]
    return {reason: indices for reason, indices in found.items() if indices}
