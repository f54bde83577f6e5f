"""DotCache's options, which layers it takes, and what it refuses at start-up."""

import hashlib
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Self

from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType, max_decode_query_len
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_overlay.common import connectors
from vllm_overlay.dotcache.dtypes import is_on
from vllm_overlay.dotcache.ops.format import DEFAULT_TAIL, FORMATS, LAYER_HEAD_SIZES

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.selector import AttentionSelectorConfig

KEEP_EXACT = (
    "Keep such layers exact by giving their numbers to --kv-cache-dtype-skip-layers, or use "
    "another cache type."
)
# These write their caches themselves and attend in both directions, so their layers stay exact.
EXACT_DRAFTERS = ("dflash", "dspark")
_METHODS = (
    "mtp",
    "ngram",
    "ngram_gpu",
    "suffix",
    "eagle",
    "eagle3",
    "draft_model",
    *EXACT_DRAFTERS,
)
_MAX_DRAFTS = 15
_MAX_TAIL = 128


@dataclass(frozen=True)
class Options:
    """The options in --additional-config '{"dotcache": {...}}'."""

    calibration: Path | None = None
    shadow: bool = False
    calibration_sha256: str | None = None
    tail: int = DEFAULT_TAIL  # A request's newest tokens that decodes read exactly.

    @classmethod
    def of(cls, vllm_config: "VllmConfig") -> Self:
        extra = getattr(vllm_config, "additional_config", {})  # Upstream's tests may leave it out.
        given = extra.get("dotcache", {}) if isinstance(extra, dict) else {}
        types = {"calibration": str, "shadow": bool, "calibration_sha256": str, "tail": int}
        if not (isinstance(given, dict) and all(type(v) is types.get(k) for k, v in given.items())):
            raise ValueError(
                f'--additional-config gives "dotcache" the value {given!r}. It takes an object '
                'with "calibration" (a path), "calibration_sha256", "shadow" (true or false) and '
                '"tail" (tokens), all optional.'
            )
        if not 0 <= (tail := given.get("tail", DEFAULT_TAIL)) <= _MAX_TAIL:
            raise ValueError(f'DotCache\'s "tail" is {tail}. Give 0 to {_MAX_TAIL} tokens.')
        path = given.get("calibration")
        file = None if path is None else Path(path).expanduser()
        return cls(file, given.get("shadow", False), given.get("calibration_sha256"), tail)

    def file_digest(self) -> str:
        assert self.calibration is not None
        return hashlib.sha256(self.calibration.read_bytes()).hexdigest()

    def page_format(self) -> str:
        """The options' part of `page_format`."""
        return f"{self.file_digest()} shadow={self.shadow}"


def page_format(vllm_config: "VllmConfig") -> str:
    """A name that engines must share to read each other's blocks."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    windows = has_window(model) and "sliding_window" not in cache.kv_cache_dtype_skip_layers
    changes = " windows=coded" * windows + " chunks=fp8" * chunks_take_fp8(vllm_config)
    return Options.of(vllm_config).page_format() + changes


def has_window(model: "ModelConfig") -> bool:
    """Whether it has a sliding window that a sequence can outgrow."""
    return 0 < (model.get_sliding_window() or 0) < model.max_model_len


def has_chunks(model: "ModelConfig") -> bool:
    """The same for chunked attention."""
    size = getattr(model.hf_text_config, "attention_chunk_size", None)
    return 0 < (size or 0) < model.max_model_len


def chunks_take_fp8(vllm_config: "VllmConfig") -> bool:
    """They cannot be coded. In shadow mode, the answers are to be those of a dense cache."""
    wanted = has_chunks(vllm_config.model_config) and not Options.of(vllm_config).shadow
    return wanted and current_platform.supports_fp8()


def must_agree(vllm_config: "VllmConfig") -> bool:
    """Whether the statistics must be those of workers that this engine cannot measure with."""
    return connectors.shares_blocks(vllm_config) or vllm_config.parallel_config.enable_elastic_ep


def max_decode_len(vllm_config: "VllmConfig") -> int:
    """The most tokens that a request has in a decode step of the model that is being built."""
    speculation = vllm_config.speculative_config
    is_target = vllm_config.model_config.runner_type != "draft"
    if (
        is_target
        and speculation is not None
        and speculation.method in ("draft_model", *EXACT_DRAFTERS)
    ):
        return 1 + speculation.num_speculative_tokens  # Only the drafter takes more.
    return max_decode_query_len(vllm_config)


def images_only_in_windows(vllm_config: "VllmConfig") -> bool:
    """Whether only the layers with a window attend both ways in an image, as in Gemma 4."""
    text = vllm_config.model_config.hf_text_config
    return getattr(text, "use_bidirectional_attention", None) == "vision"


def images_are_two_way(vllm_config: "VllmConfig") -> bool:
    """Whether any of DotCache's layers masks images."""
    exact_windows = "sliding_window" in vllm_config.cache_config.kv_cache_dtype_skip_layers
    only_exact = exact_windows and images_only_in_windows(vllm_config)
    return vllm_config.model_config.is_mm_prefix_lm and not only_exact


def shifts_means(vllm_config: "VllmConfig") -> bool:
    """Whether a page may follow an image under M-RoPE: here, or at a connector's other end.

    Not with a window, which may have freed the token whose shift a reader takes.
    """
    model = vllm_config.model_config
    if not model.uses_mrope or has_window(model):
        return False
    return model.supports_multimodal_inputs or vllm_config.kv_transfer_config is not None


def is_gemma4(vllm_config: "VllmConfig") -> bool:
    return getattr(vllm_config.model_config.hf_text_config, "model_type", "").startswith("gemma4")


def choose_backend(
    named: AttentionBackendEnum | None, vllm_config: "VllmConfig", layer: "AttentionSelectorConfig"
) -> AttentionBackendEnum | None:
    """A layer's backend, by its cache type. One that the user names serves the exact layers."""
    ours = (AttentionBackendEnum.DOTCACHE, AttentionBackendEnum.DOTCACHE_SHADOW)
    if not is_on(vllm_config):
        # A drafter with a cache type of its own sees that as the engine's.
        drafters = getattr(vllm_config.speculative_config, "kv_cache_dtype", None)
        if Options.of(vllm_config) != Options() and drafters != layer.kv_cache_dtype:
            raise ValueError(
                f'The "dotcache" options need --kv-cache-dtype {" or ".join(FORMATS)}.'
            )
        return named
    named = None if named in ours else named
    if layer.kv_cache_dtype not in FORMATS:
        return named
    _check_spelling(vllm_config)
    options = Options.of(vllm_config)
    _check_engine(vllm_config, options, named)
    lacks = {
        "MLA or sparse attention": layer.use_mla or layer.use_sparse,
        f"head size {layer.head_size} (only {LAYER_HEAD_SIZES})": layer.head_size
        not in LAYER_HEAD_SIZES,
        "non-causal attention": layer.attn_type != AttentionType.DECODER or layer.use_non_causal,
    }
    refuse_model({"a sliding window with a reference prefix": layer.use_rswa})
    refuse_layer(lacks)
    # The decode kernel is causal, and with drafts it may get several of an image's tokens.
    two_way = layer.use_mm_prefix and images_are_two_way(vllm_config)
    if two_way and (options.shadow or max_decode_len(vllm_config) > 1):
        raise ValueError(
            "DotCache does not support two-way attention in images together with speculation or "
            "shadow mode. Turn that off, or add --language-model-only."
        )
    return ours[options.shadow]


def refuse_layer(lacks: dict[str, object], advice: str = KEEP_EXACT) -> None:
    if found := [what for what, applies in lacks.items() if applies]:
        raise ValueError(f"DotCache does not support {' or '.join(found)}. {advice}")


def refuse_model(lacks: dict[str, object]) -> None:
    """Refuse what keeping layers exact cannot mend."""
    refuse_layer(lacks, "Use another cache type.")


def refuse_regrouping(layer: "Attention", vllm_config: "VllmConfig") -> None:
    """Refuse a layer that cuts the requests up for our builder, and so changes the positions."""
    if getattr(layer, "attention_chunk_size", 0) < vllm_config.model_config.max_model_len:
        refuse_layer({f"{type(layer).__name__} ({layer.layer_name})": True})


def _check_spelling(vllm_config: "VllmConfig") -> None:
    """Refuse the keys of --additional-config that were meant for us, and no other."""
    extra = vllm_config.additional_config
    for key in extra.keys() - {"dotcache"} if isinstance(extra, dict) else ():
        word = str(key).lower()
        ours = ("dotcache", "shadow", "shadow_mode", "calibration", "calibration_file")
        if "dotcache" in word or get_close_matches(word, ours, cutoff=0.8):
            raise ValueError(
                f"DotCache does not read the key {key!r} of --additional-config. Its options go "
                """under "dotcache": {"dotcache": {"shadow": true, "calibration": "FILE"}}."""
            )


def _check_engine(
    vllm_config: "VllmConfig", options: Options, named: AttentionBackendEnum | None
) -> None:
    parallel, speculation = vllm_config.parallel_config, vllm_config.speculative_config
    skips = vllm_config.cache_config.kv_cache_dtype_skip_layers
    # Where FlashAttention 4 does not run, vLLM itself names a backend for Gemma 4.
    may_name = bool(skips) or is_gemma4(vllm_config) or has_chunks(vllm_config.model_config)
    needs = {
        "an NVIDIA GPU": current_platform.is_cuda(),
        "a model that generates text": vllm_config.model_config.runner_type != "pooling",
        "no --attention-backend, unless layers stay exact": named is None or may_name,
        "context parallelism off": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size == 1
        ),
        f"at most {_MAX_DRAFTS} speculative tokens": vllm_config.num_speculative_tokens
        <= _MAX_DRAFTS,
        f"a speculative method among {', '.join(_METHODS)}": (
            speculation is None or speculation.method in _METHODS
        ),
        "a calibration file, the same for all engines that exchange KV blocks or use elastic EP": (
            options.calibration is not None or not must_agree(vllm_config)
        ),
        "real weights at start-up under elastic EP": not (
            parallel.enable_elastic_ep and vllm_config.load_config.load_format == "dummy"
        ),
        f"its calibration file, {options.calibration}, to exist": (
            options.calibration is None or options.calibration.is_file()
        ),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ValueError(
            f"DotCache needs {'; '.join(unmet)}. Change that, or use another cache type."
        )
    _check_pinned_file(vllm_config, options)


def _check_pinned_file(vllm_config: "VllmConfig", options: Options) -> None:
    """Have the user pin the file, where a connector cannot tell its pages from another's."""
    blind = [
        name
        for name, extra in connectors.configured(vllm_config)
        if name not in (*connectors.NIXL, *connectors.LOCAL)
        and not connectors.is_keyed_by_block_hash(name, extra)
    ]
    if options.calibration is None or not (blind or options.calibration_sha256):
        return
    if (found := options.file_digest()) != options.calibration_sha256:
        raise ValueError(
            f"DotCache needs a pin of its calibration file, {options.calibration}. "
            f"{blind[0] if blind else 'A connector'} can serve pages that were written with "
            "another, which give wrong answers. Give every engine on it this file, and a store "
            f'that holds no older pages. Then add "calibration_sha256": "{found}" to DotCache\'s '
            "options."
        )
