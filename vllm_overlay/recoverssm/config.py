"""When RecoverSSM is on, and when --use-replayssm is left to upstream's own ReplaySSM."""

from typing import TYPE_CHECKING

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_overlay.common import connectors
from vllm_overlay.recoverssm.kinds import ANY_KIND, Kind, kind_of
from vllm_overlay.recoverssm.ops.tensors import MAX_QUERY_LEN

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig

logger = init_logger(f"vllm.{__name__}")

SWITCH = """--additional-config '{"recoverssm": false}'"""
METHODS = (
    *("mtp", "ngram", "ngram_gpu", "suffix"),
    *("eagle", "eagle3", "dflash", "dspark", "draft_model"),
)
# These read a request's state only at a block boundary or at the end of its prompt.
_BOUNDARY_CONNECTORS = (*connectors.OFFLOADING, *connectors.NIXL)


def is_on(vllm_config: "VllmConfig") -> bool:
    """Whether a validated config uses RecoverSSM. Upstream's own, for Kimi, sets the same field."""
    return kind_in_use(vllm_config) is not None


def kind_in_use(vllm_config: "VllmConfig") -> Kind | None:
    # Upstream's tests pass stand-ins that lack fields.
    field = getattr(getattr(vllm_config, "cache_config", None), "use_kda_recoverssm", False)
    return kind_of(_target(vllm_config)) if field is True else None


def will_be_on(vllm_config: "VllmConfig") -> bool:
    """Whether a config that is still being made will use RecoverSSM."""
    flag = getattr(vllm_config.cache_config, "use_replayssm", False) is True
    return flag and not _is_switched_off(vllm_config) and not _unmet_needs(vllm_config)


def select_recoverssm(vllm_config: "VllmConfig") -> bool:
    """Whether --use-replayssm means RecoverSSM. If not, upstream's checks follow."""
    if (model := _target(vllm_config)) is None:
        return False
    if _is_switched_off(vllm_config):
        logger.info_once("Upstream's ReplaySSM takes --use-replayssm, as %s asks.", SWITCH)
        return False
    if not (needs := "; ".join(_unmet_needs(vllm_config))):
        return True
    if model.supports_replayssm:
        logger.info_once("Upstream's ReplaySSM takes --use-replayssm: RecoverSSM needs %s.", needs)
    elif kind_of(model):
        raise ValueError(
            f"RecoverSSM for {model.architecture} needs {needs}, and upstream's ReplaySSM does not "
            "take this model. Change that, or leave out --use-replayssm."
        )
    return False


def max_capture_tokens(vllm_config: "VllmConfig") -> int:
    """The size of the largest mixed graph. GDN's prefills in larger steps go to stock's kernels."""
    compilation = vllm_config.compilation_config
    if not compilation.cudagraph_mode.mixed_mode():
        return 0
    return max(compilation.prefill_cudagraph_capture_token_sizes or [0])


def why_pages_must_be_current(vllm_config: "VllmConfig") -> str | None:
    """The reason, if something may read a request's running state between two folds."""
    for name, options in connectors.configured(vllm_config):
        if name not in _BOUNDARY_CONNECTORS or options.get("bidirectional_kv_xfer"):
            return f"{name} may send a request's running state"
    return None


def _target(vllm_config: "VllmConfig") -> "ModelConfig | None":
    """The target's model config. A drafter shares its cache config, so both must decide alike."""
    speculation = vllm_config.speculative_config
    return (speculation and speculation.target_model_config) or vllm_config.model_config


def _is_switched_off(vllm_config: "VllmConfig") -> bool:
    extra = vllm_config.additional_config
    value = extra.get("recoverssm", True) if isinstance(extra, dict) else True
    if not isinstance(value, bool):
        raise ValueError(
            f'--additional-config gives "recoverssm" the value {value!r}. It takes true or false.'
        )
    return not value


def _unmet_needs(vllm_config: "VllmConfig") -> list[str]:
    speculation, model = vllm_config.speculative_config, _target(vllm_config)
    if model is None or (kind := kind_of(model)) is None:
        return [ANY_KIND]
    mamba = vllm_config.mamba_config
    parallel = (speculation and speculation.target_parallel_config) or vllm_config.parallel_config
    needs = {
        "an NVIDIA GPU": current_platform.is_cuda(),
        "a model that generates text": model.runner_type == "generate",
        f"--dtype bfloat16 or float16, not {model.dtype}": (
            model.dtype in (torch.bfloat16, torch.float16)
        ),
        **kind.needs(model, vllm_config),
        "--mamba-backend triton": mamba.backend.name == "TRITON",
        "stochastic rounding of the state off": not mamba.enable_stochastic_rounding,
        # Both rearrange the batch, so that its rows no longer match the sampler's.
        "microbatching (--enable-dbo, --ubatch-size) off": not parallel.use_ubatching,
        "--prefill-context-parallel-size 1": parallel.prefill_context_parallel_size == 1,
    }
    if speculation is not None:
        needs |= _needs_of_drafts(speculation, vllm_config.num_speculative_tokens)
        # Such a state would be cached before the earlier ranks have committed it.
        cache = vllm_config.cache_config
        is_dense = cache.enable_prefix_caching and cache.prefix_cache_retention_interval != 0
        needs["--prefix-cache-retention-interval 0 for drafts on pipeline ranks"] = not (
            is_dense and parallel.pipeline_parallel_size > 1
        )
    return [need for need, met in needs.items() if not met]


def _needs_of_drafts(speculation: "SpeculativeConfig", drafts: int) -> dict[str, bool]:
    max_drafts, method = MAX_QUERY_LEN - 1, speculation.method
    drafter = speculation.draft_model_config
    return {
        f"a speculative method that it is tested with ({', '.join(METHODS)}), not {method}": (
            method in METHODS
        ),
        "a draft model with no recurrent layers, as it commits only the target's": not (
            method == "draft_model" and (drafter.is_hybrid or drafter.is_attention_free)
        ),
        f"num_speculative_tokens of at most {max_drafts}, not {drafts}": drafts <= max_drafts,
    }
