"""The layers that have to stay exact. They join --kv-cache-dtype-skip-layers, from the config."""

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger

from vllm_overlay.dotcache.config import Options, refuse_model
from vllm_overlay.dotcache.ops.format import HEAD_SIZES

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
    # An index would name the target's layer too, so only a drafter's windows are kept.
    drafter = speculation.draft_model_config if speculation else None
    if drafter not in (None, model) and _WINDOW in _needing_exactness(drafter, model.max_model_len):
        skips.add("sliding_window")
        logger.info("DotCache keeps the drafter's layers with %s exact.", _WINDOW)
    if not skips:
        return
    if Options.of(vllm_config).shadow:
        raise ValueError(
            "DotCache's shadow mode cannot keep layers exact, and some here have "
            f"{' or '.join(layers) or _WINDOW}. Turn it off, and compare with a dense server."
        )
    for reason, indices in layers.items():
        logger.info("DotCache keeps layers %s exact: they have %s.", indices, reason)
    cache = vllm_config.cache_config
    cache.kv_cache_dtype_skip_layers = sorted(skips.union(cache.kv_cache_dtype_skip_layers))


def _needing_exactness(model: ModelConfig, longest: int) -> dict[str, list[int]]:
    """By reason. A window or a chunk that no sequence can outgrow is none."""
    text, count = model.hf_text_config, model.get_total_num_hidden_layers()
    types = getattr(text, "layer_types", None) or ["sliding_attention"] * count
    found = {}
    for reason, layer_type, size in (
        (_WINDOW, "sliding_attention", model.get_sliding_window()),
        ("chunked attention", "chunked_attention", getattr(text, "attention_chunk_size", None)),
    ):
        if size and size < longest:
            found[reason] = [index for index, kind in enumerate(types) if kind == layer_type]
    if borrowers := getattr(text, "num_kv_shared_layers", 0):
        # Each of the last layers reads the cache of the last earlier one of its type.
        owners = {kind: index for index, kind in enumerate(types[:-borrowers])}
        found["a shared cache"] = [*sorted(owners.values()), *range(count - borrowers, count)]
    return {reason: indices for reason, indices in found.items() if indices}
