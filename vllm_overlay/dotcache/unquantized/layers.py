"""The layers that cannot be coded. They take FP8, or join --kv-cache-dtype-skip-layers."""

from copy import copy
from itertools import chain

from vllm.config import (
    CacheConfig,
    ModelConfig,
    SpeculativeConfig,
    VllmConfig,
    get_current_vllm_config,
)
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_overlay.common.attention.ops.geometry import padded
from vllm_overlay.dotcache.config import (
    EXACT_DRAFTERS,
    Options,
    chunks_take_fp8,
    has_chunks,
    images_only_in_windows,
    is_gemma4,
    refuse_model,
)
from vllm_overlay.dotcache.ops.format import FORMATS, LAYER_HEAD_SIZES, PageFormat

logger = init_logger(f"vllm.{__name__}")

_CHUNKS = "chunked attention"


def keep_exact(vllm_config: VllmConfig) -> None:
    model, speculation = vllm_config.model_config, vllm_config.speculative_config
    refuse_model({"MLA": model.use_mla})
    size = model.get_head_size()  # The largest, by which vLLM sizes every page.
    refuse_model(
        {f"head size {size} (only {LAYER_HEAD_SIZES})": size and size not in LAYER_HEAD_SIZES}
    )
    layers = _needing_exactness(model)
    fp8 = layers.get(_CHUNKS, []) if chunks_take_fp8(vllm_config) else []
    skips = {str(index) for indices in layers.values() for index in indices if index not in fp8}
    if windows := _exact_windows(vllm_config):
        layers |= windows
        skips.add("sliding_window")
    if len(set().union(*layers.values())) == model.get_total_num_hidden_layers():
        raise ValueError(
            f"No layer of this model can use DotCache: each has {' or '.join(layers)}. "
            "Use another cache type."
        )
    if speculation is not None and speculation.method in EXACT_DRAFTERS:
        _keep_drafter_exact(speculation)
    if drafter_is_exact(vllm_config):
        _make_room_for_drafter(vllm_config)
    for reason, indices in layers.items():
        kind = "in FP8" if indices == fp8 else "exact"
        logger.info("DotCache keeps layers %s %s: they have %s.", indices, kind, reason)
    cache = vllm_config.cache_config
    if skips:
        cache.kv_cache_dtype_skip_layers = sorted(skips.union(cache.kv_cache_dtype_skip_layers))


def for_chunks(cache_config: CacheConfig) -> CacheConfig:
    """The config for a layer with chunks. vLLM has no setting for the type of those alone."""
    if chunks_take_fp8(get_current_vllm_config()):
        cache_config = copy(cache_config)
        cache_config.cache_dtype = "fp8"
    return cache_config


def _exact_windows(vllm_config: VllmConfig) -> dict[str, list[int]]:
    """The layers with a sliding window, by the reason, if they cannot be coded in this engine."""
    model, options = vllm_config.model_config, Options.of(vllm_config)
    skips, speculation = (
        vllm_config.cache_config.kv_cache_dtype_skip_layers,
        vllm_config.speculative_config,
    )
    windows = _of_type(model, "sliding_attention") if model.get_sliding_window() else []
    if not windows or "sliding_window" in skips:
        return {}
    images = model.is_mm_prefix_lm and images_only_in_windows(vllm_config)
    if images and (options.shadow or speculation is not None):
        return {"a window with two-way images, beside speculation or shadow mode": windows}
    if is_gemma4(vllm_config) and speculation is not None and speculation.method == "mtp":
        return {"a window that the drafter reads": windows}
    if options.calibration is not None and options.calibration.is_file():
        from vllm.model_executor.models.utils import extract_layer_index

        from vllm_overlay.dotcache.calibration.file import Calibration

        # Keeping them exact also keeps the pages that were stored under that file.
        known = set(map(extract_layer_index, Calibration.layer_names(options.calibration)))
        exact = set(chain(*_needing_exactness(model).values()))
        if known and any(i not in known | exact and str(i) not in skips for i in windows):
            return {f"a window that {options.calibration} lacks; a new file codes them": windows}
    return {}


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
        form = PageFormat(padded(model.get_head_size()), FORMATS[cache.cache_dtype].key_bits)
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


def _of_type(model: ModelConfig, layer_type: str) -> list[int]:
    return [index for index, kind in enumerate(_types(model)) if kind == layer_type]


def _types(model: ModelConfig) -> list[str]:
    types = getattr(model.hf_text_config, "layer_types", None)
    return types or ["sliding_attention"] * model.get_total_num_hidden_layers()


def _needing_exactness(model: ModelConfig) -> dict[str, list[int]]:
    """The layers, by reason. A chunk that no sequence can outgrow is none."""
    text, types, found = model.hf_text_config, _types(model), {}
    if has_chunks(model):
        found[_CHUNKS] = _of_type(model, "chunked_attention")
    if borrowers := getattr(text, "num_kv_shared_layers", 0):
        # Each of the last layers reads the cache of the last earlier one of its type.
        owners = {kind: index for index, kind in enumerate(types[:-borrowers])}
        last = range(len(types) - borrowers, len(types))
        found["a shared cache"] = [*sorted(owners.values()), *last]
    return {reason: indices for reason, indices in found.items() if indices}
